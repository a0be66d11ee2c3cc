"""The rules, against positions worked by hand and against the `diplomacy` package."""

import collections

import numpy as np
import pytest

from tests import marks
from tests.diplomacy import oracle
from tests.diplomacy.plain_rules import PlainBattle
from trainer.diplomacy import board, orders, position, records

BOARD = board.load("standard")

# Each power's orders, then the units that move, and each dislodged unit with its retreats.
BY_HAND = {
  "a ring of three rotates": (
    {"turkey": "F ANK - CON, A CON - SMY, A SMY - ANK"},
    {"F CON", "A SMY", "A ANK"},
    {},
  ),
  "a supporter that is dislodged from where it aims gives no support": (
    {
      "germany": "A BER - PRU, A SIL S A BER - PRU",
      "russia": "A PRU - SIL, A WAR S A PRU - SIL, F BAL - PRU",
    },
    {"A SIL"},
    {"A SIL": "BOH GAL MUN"},
  ),
  "a convoy in a paradox fails, and cuts nothing": (
    {
      "england": "F LON S F WAL - ENG, F WAL - ENG",
      "france": "A BRE - LON VIA, F ENG C A BRE - LON",
    },
    {"F ENG"},
    {"F ENG": "BEL IRI MAO NTH PIC"},
  ),
  "nobody helps a convoyed army to dislodge their own": (
    {
      "germany": "A PRU - KIE VIA, F BAL C A PRU - KIE",
      "turkey": "A KIE H, A HOL S A PRU - KIE",
    },
    set(),
    {},
  ),
  "a convoy survives an attack that only its own power supports": (
    {
      "england": "F NWG - NTH",
      "turkey": "A YOR - BEL VIA, F NTH C A YOR - BEL, F LON S F NWG - NTH",
    },
    {"A BEL"},
    {},
  ),
  "an army whose own convoy is broken does not go by land instead": (
    {
      "austria": "A YOR - LON, F NTH C A YOR - LON",
      "france": "F HOL - NTH, F HEL S F HOL - NTH",
    },
    {"F NTH"},
    {"F NTH": "BEL DEN EDI ENG LON NWG NWY SKA"},
  ),
  "a convoy survives two equal attacks, though one comes from the army's destination": (
    {
      "england": "A POR - GAS VIA, F MAO C A POR - GAS, A PAR S A POR - GAS",
      "germany": "F GAS - MAO, F IRI S F GAS - MAO",
      "italy": "F NAO - MAO, F WES S F NAO - MAO",
    },
    {"A GAS"},
    {"F GAS": "BRE SPA/NC"},
  ),
  "a convoy whose every chain needs a dislodged fleet cuts no support": (
    {
      "england": "F EDI - NTH, F DEN S F EDI - NTH, F HOL S F HEL - KIE, F HEL - KIE",
      "france": "A CLY - HOL VIA, F NWG C A CLY - HOL, F NTH C A CLY - HOL, F KIE H",
      "turkey": "F NAO C A CLY - HOL, F IRI C A CLY - HOL, F ENG C A CLY - HOL",
    },
    {"F NTH", "F KIE"},
    {"F NTH": "BEL HEL LON NWY SKA YOR", "F KIE": "BAL BER"},
  ),
  "head to head, the other side's support still defends": (
    {
      "austria": "A TYR - MUN",
      "germany": "A MUN - TYR, A BOH S A TYR - MUN",
      "italy": "A PIE S A MUN - TYR",
    },
    set(),
    {},
  ),
  "after a convoy, a retreat may go to the attacker's origin, but not to a standoff": (
    {
      "france": "A BEL - HOL VIA, F NTH C A BEL - HOL, F HEL S A BEL - HOL, A BUR - RUH",
      "germany": "A HOL H, A MUN - RUH",
    },
    {"A HOL"},
    {"A HOL": "BEL KIE"},
  ),
}


@pytest.fixture(scope="module")
def engine():
  pytest.importorskip("diplomacy")
  return board.engine("standard")


def disagreements(cases, results):
  pairs = zip(cases, results, strict=True)
  return [(c, found) for c, ours in pairs if (found := oracle.differences(BOARD, ours, c.after))]


@pytest.mark.parametrize("jit", [False, True])
def test_movement_by_hand(jit):
  cases = []
  for name, (given, _, _) in BY_HAND.items():
    given = {power: texts.split(", ") for power, texts in given.items()}
    units = {power: [text[:5] for text in texts] for power, texts in given.items()}
    before = position.from_text(BOARD, "S1901M", {"units": units, "centers": {}})
    cases.append(oracle.Case(name, before, given))
  for case, after in zip(cases, oracle.play_texts(BOARD, cases, jit), strict=True):
    changed = np.flatnonzero((after["units"] >= 0) & (after["units"] != case.before["units"]))
    retreats = {}
    for seat in range(len(BOARD.powers)):
      retreats |= position.to_text(BOARD, after, seat)["retreats"]
    moved, dislodged = BY_HAND[case.name][1:]
    assert {unit: " ".join(places) for unit, places in retreats.items()} == dislodged, case.name
    if "ring" in case.name:  # An army takes an army's place.
      changed = np.flatnonzero(after["units"] >= 0)
    assert {position.unit_name(BOARD, after["units"][at], at) for at in changed} == moved, case.name


def test_the_datc_cases_of_the_package(engine):
  cases = oracle.datc_cases(BOARD)
  differing = [case.name for case, _ in disagreements(cases, oracle.play_texts(BOARD, cases))]
  # It orders one disband too many. An action has no sequence of orders, so the first row counts.
  assert len(cases) > 170 and differing == ["test_6_j_1 W1901A"]


@pytest.mark.parametrize("stride", [13, marks.slow(1)])
def test_recorded_phases(shared_data, stride):
  path, cases = str(shared_data / "diplomacy" / "games.jsonl.gz"), []
  for (record, _), game in zip(records.read(path), records.saved_games(path), strict=True):
    for before, after, phase in zip(
      record.positions, record.positions[1:], game["phases"], strict=False
    ):
      given = {power: texts or [] for power, texts in phase["orders"].items()}
      cases.append(oracle.Case(f"{game['id']} {phase['name']}", before, given, after))
  cases = cases[::stride]
  results = oracle.play_texts(BOARD, cases)
  pairs = zip(cases, results, strict=True)
  wrong = [c.name for c, ours in pairs if not np.array_equal(ours["units"], c.after["units"])]
  assert set(wrong) <= {"443777 F1907M"}  # See docs/diplomacy.md.

  pytest.importorskip("diplomacy")
  engine = board.engine("standard")
  for case in cases:
    oracle.process(BOARD, engine, case, lenient=True)
  assert not [(case.name, found) for case, found in disagreements(cases, results)]


@pytest.mark.parametrize("seed, count", [(0, 256), *(marks.slow(n, 5000) for n in range(1, 21))])
def test_random_phases(engine, seed, count):
  cases, results = zip(*oracle.random_phases(BOARD, count, seed), strict=True)
  for case in cases:
    oracle.process(BOARD, engine, case)
  for case, ours in zip(cases[:count], results, strict=False):
    for part, expected in PlainBattle(BOARD, case.before, case.given).result().items():
      assert np.array_equal(ours[part], expected), (case.name, case.given)

  # Nearly all of the package's departures vanish with the orders that are known to cause them.
  disputed = [case for case, _ in disagreements(cases, results)]
  assert all(position.phase_type(case.before) == "M" for case in disputed)
  cleared = [oracle.without_disputes(case) for case in disputed]
  for case in cleared:
    oracle.process(BOARD, engine, case)
  left = disagreements(cleared, oracle.play_texts(BOARD, cleared))
  print(*(f"{case.name} {case.given} {found}" for case, found in left), sep="\n")
  assert len(left) <= count // 1000

  seen = collections.Counter(position.phase_type(case.before) for case in cases)
  for after in results[:count]:
    kinds = after["last_orders"][:, 0]
    seen.update(orders.KINDS[kind] for kind in kinds[kinds >= 0])
    seen["dislodged"] += int(np.sum(after["dislodged"] >= 0))
  print(dict(seen), "differ:", len(disputed))
  assert min(seen["support_move"], seen["convoy"], 4 * seen["dislodged"]) > count
  assert seen["R"] and seen["A"] and len(disputed) < count / 20
