"""Saved games of Diplomacy, their orders and their features. None of this needs the engine."""

import copy
import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.fixtures import diplomacy_games
from tools import runs
from trainer.diplomacy import board, features, orders, position, records
from trainer.errors import InputError

BOARD = board.load("standard")
FRANCE, GERMANY = 2, 3
CENTERS = {"FRANCE": ["PAR", "BRE", "MAR"], "GERMANY": ["MUN"]}


def phase(name, units, given=None, centers=CENTERS, retreats=None):
  state = {"units": units, "centers": centers, "retreats": retreats or {}}
  return {"name": name, "state": state, "orders": given or {}}


GAME = {
  "map": "standard",
  "phases": [
    phase(
      "F1906M",
      {"FRANCE": ["A PAR", "F GAS", "A PIC"], "GERMANY": ["A BUR"]},
      {"FRANCE": ["A PAR - BUR", "A PIC S A PAR - BUR", "F GAS - SPA"], "GERMANY": ["A BUR - MOS"]},
    ),
    phase(
      "F1906R",
      {"FRANCE": ["A BUR", "F SPA/NC", "A PIC"], "GERMANY": ["*A BUR"]},
      {"FRANCE": [], "GERMANY": ["A BUR R MUN"]},
      retreats={"GERMANY": {"A BUR": ["MUN", "RUH"]}},
    ),
    phase(
      "W1906A",
      {"FRANCE": ["A BUR", "F SPA/NC", "A PIC"], "GERMANY": ["A MUN"]},
      {"FRANCE": ["F MAR B"], "GERMANY": None},
      centers=CENTERS | {"FRANCE": ["PAR", "BRE", "MAR", "SPA"]},
    ),
    phase("COMPLETED", {}, centers={"FRANCE": ["PAR", "BRE", "MAR", "SPA"], "GERMANY": ["MUN"]}),
  ],
}


def write(path, *games):
  path.write_text("".join(json.dumps(game) + "\n" for game in games))
  return path


def texts(units, power, name="S1901M"):
  now = position.from_text(BOARD, name, {"units": units, "centers": {}})
  seen = features.observe_recorded(BOARD, [now])
  rows = zip(
    seen["unit_locations"][0, power], orders.offered(seen["words"][0, power]), strict=False
  )
  return {orders.to_text(BOARD, now, here, order) for here, options in rows for order in options}


def test_the_standard_board():
  assert (len(BOARD.locations), len(set(BOARD.province)), BOARD.is_center.sum()) == (81, 75, 34)
  assert np.bincount(BOARD.area[sorted(set(BOARD.province))]).tolist() == [14, 42, 19]
  assert (BOARD.adjacency == BOARD.adjacency.T).all()


def test_legal_orders_by_hand():
  units = {"ENGLAND": ["A CLY"], "FRANCE": ["F NAO"], "GERMANY": ["F NWG"]}
  by_sea = {f"A CLY - {shore} VIA" for shore in ("LVP", "EDI", "NWY")}
  supports = {"A CLY S F NAO - LVP", "A CLY S F NWG - EDI"}
  assert texts(units, 1) == {"A CLY H", "A CLY - EDI", "A CLY - LVP"} | by_sea | supports
  # The other fleet is next to Clyde itself, so no chain needs both.
  assert {text for text in texts(units, FRANCE) if " C " in text} == {"F NAO C A CLY - LVP"}
  assert "F NWG S A CLY - NWY" not in texts(units, GERMANY)


def test_a_game_becomes_one_episode_of_players_orders(tmp_path, load):
  dataset = load(write(tmp_path / "game.json", GAME))
  (steps,) = dataset.read_episodes()
  assert steps["observation/seat"][:-1].tolist() == [FRANCE, GERMANY, GERMANY, FRANCE]
  assert steps["extra/movement"].tolist() == [True, True, False, False]
  assert steps["terminated"][-1] and dataset.metadata["map"] == "standard"
  np.testing.assert_allclose(steps["extra/payoff"][0], np.array([0, 0, 16, 1, 0, 0, 0]) / 17)

  def said(step):
    chosen = zip(steps["observation/words"][step], steps["action"][step][:-1], strict=False)
    named = [words[choice] for words, choice in chosen if choice >= 0]
    return [(orders.KINDS[k], *(BOARD.locations[p] for p in rest if p >= 0)) for k, *rest in named]

  assert said(0) == [("move", "SPA/NC"), ("move", "BUR"), ("support_move", "PAR", "BUR")]
  assert said(2) == [("retreat", "MUN")]
  assert said(3) == [("pass",), ("build_fleet", "MAR"), ("pass",)]
  assert steps["observation/quota"][:4].tolist() == [0, 0, 0, 1]
  # The illegal move keeps its row and its words, so that it counts as a miss.
  assert steps["action"][1, 0] == -1 and steps["observation/action_mask"][1, 0].any()
  assert steps["extra/words"][1, 0].tolist() == [orders.MOVE, -1, BOARD.index["MOS"]]
  assert steps["action"][:, -1].tolist() == [1, 1, -1, -1]  # Nobody won, so both agreed to draw.


@pytest.mark.parametrize("ending", ["cut", "solo"])
def test_only_a_game_that_ends_without_a_winner_was_a_draw(tmp_path, load, ending):
  game = copy.deepcopy(GAME)
  if ending == "cut":
    del game["phases"][-1]
  else:
    game["phases"][-1]["state"]["centers"]["FRANCE"] = np.array(BOARD.locations)[BOARD.is_center][
      :18
    ].tolist()
  (steps,) = load(write(tmp_path / "game.json", game)).read_episodes()
  assert steps["action"][:2, -1].tolist() == [0, 0]
  assert steps["terminated"][-1] == (steps["extra/payoff"][0, FRANCE] == 1) == (ending == "solo")


def test_features_by_hand(tmp_path):
  ((record, _),) = records.read(str(write(tmp_path / "game.json", GAME)))
  seen = features.observe_recorded(BOARD, record.positions)

  def flags(name, seat, place):
    return np.flatnonzero(seen[name][1, seat, BOARD.index[place]]).tolist()

  # Unit 0-2, owner 3-10, build and disband 11-12, dislodged 13-15, its owner 16-23, terrain 24-26,
  # centre 27-34, and one's own unit, centre and home 35-37.
  assert flags("board", FRANCE, "BUR") == [0, 3 + FRANCE, 13, 16 + GERMANY, 24, 35]
  assert flags("board", GERMANY, "MUN") == [2, 10, 15, 23, 24, 27 + GERMANY, 36, 37]
  assert flags("board", 0, "SPA") == flags("board", 0, "SPA/NC") == [1, 5, 15, 23, 25, 34]
  # Unit 0-2, owner 3-10, kind 11-15, whom it helped 16-23, whom it met 24-31, whose centre it went
  # for 32-39, and whether those three are the observer 40-42.
  support = [0, 3 + FRANCE, 14, 16 + FRANCE, 24 + GERMANY, 39]
  assert flags("previous_orders", FRANCE, "PIC") == [*support, 40, 41]
  assert flags("previous_orders", GERMANY, "PIC") == [*support, 42]
  np.testing.assert_array_equal(
    record.positions[2]["last_orders"], record.positions[1]["last_orders"]
  )


@pytest.mark.parametrize("layout", ["list", "indented", "gzip", "folder"])
def test_every_layout_reads_alike(tmp_path, load, monkeypatch, layout):
  expected = load(write(tmp_path / "lines.jsonl", GAME, GAME))
  path = tmp_path / "games"
  monkeypatch.setattr(records, "_READ_CHARACTERS", 200)  # So that a game spans several reads.
  if layout == "folder":
    path.mkdir()
    for name in "ab":
      write(path / name, GAME)
  elif layout == "gzip":
    path.write_bytes(gzip.compress((tmp_path / "lines.jsonl").read_bytes()))
  else:
    path.write_text(json.dumps([GAME] * 2, indent=(layout == "indented") or None), "utf-8-sig")
  np.testing.assert_equal(list(load(path).read_episodes()), list(expected.read_episodes()))


@pytest.mark.parametrize("dash", ["-", " \u2013 ", " -> "])
def test_case_spaces_and_dashes_do_not_matter(tmp_path, load, dash):
  typed = (
    json.dumps(GAME).replace(" - ", dash).replace('"PAR"', '" par "').replace("F GAS", "f gas")
  )
  expected = load(write(tmp_path / "clean.json", GAME))
  found = load(write(tmp_path / "typed.json", json.loads(typed)))
  np.testing.assert_equal(list(found.read_episodes()), list(expected.read_episodes()))


def test_orders_that_cannot_be_read_are_reported(tmp_path, load, caplog):
  game = copy.deepcopy(GAME)
  game["phases"][0]["orders"]["FRANCE"] = ["A Paris to Burgundy", "F GAS - XYZ"]
  game["phases"][2]["orders"]["FRANCE"] = ["WAIVE"]
  load(write(tmp_path / "games.jsonl", GAME, game))
  assert "game 2 has 2 order(s) that cannot be read, such as 'A Paris to Burgundy'" in caplog.text
  assert "game 1" not in caplog.text


def test_games_saved_by_the_package(load):
  dataset = load(diplomacy_games.PATH, observation=["seat"])
  assert (dataset.episodes, dataset.terminated) == (3, 1)
  assert "observation/board" not in dataset.fields
  for steps in dataset.read_episodes():
    assert ((steps["action"] >= 0) == steps["observation/action_mask"][:-1].any(-1)).all()
    assert (steps["action"][:, -1] == 1).sum() == 7 * steps["terminated"][-1]


@pytest.mark.parametrize(
  "change, message",
  [
    (lambda first: first.pop("state"), "game 2 .* lacks 'state'"),
    (lambda first: first.update(name="X1901M"), "not the name of a phase"),
    (lambda first: first["state"]["units"].update(FRANCE=["A XYZ"]), "'XYZ' is not a place"),
    (lambda first: first["state"]["units"].update(FRANCE=["PAR"]), "'PAR' is not a unit"),
    (lambda first: first["orders"].update(SPAIN=["A MAD H"]), "'SPAIN' is not a power"),
    (lambda first: first["orders"].update(FRANCE="A PAR H"), "are not a list"),
    (
      lambda first: first["state"].update(
        units={"ITALY": [f"F {BOARD.locations[sea]}" for sea in BOARD.convoying]}
      ),
      "over 17 units",
    ),
  ],
)
def test_a_bad_game_is_named(tmp_path, load, change, message):
  game = copy.deepcopy(GAME)
  change(game["phases"][0])
  with pytest.raises(InputError, match=message):
    load(write(tmp_path / "games.jsonl", GAME, game))


def test_damaged_files_are_named(tmp_path, load):
  whole = write(tmp_path / "cut.jsonl", GAME, GAME).read_bytes()
  (tmp_path / "cut.jsonl").write_bytes(whole[:-20])
  with pytest.raises(InputError, match=r"cut\.jsonl: game 2 is not valid JSON"):
    load(tmp_path / "cut.jsonl")
  (tmp_path / "cut.gz").write_bytes(gzip.compress(whole)[:-20])
  with pytest.raises(InputError, match=r"cut\.gz is damaged"):
    load(tmp_path / "cut.gz")
  with pytest.raises(InputError, match=r"holds no rollouts.*begin with"):
    load(write(tmp_path / "other.json", {"loss": 1}))


def test_inspect_works_without_the_engine(tmp_path):
  code = (
    "import runpy, sys; sys.modules['diplomacy'] = None;"
    "runpy.run_module('trainer', run_name='__main__')"
  )
  command = [sys.executable, "-c", code, "inspect", str(diplomacy_games.PATH), "--json"]
  environment = {"XDG_CACHE_HOME": str(tmp_path)}
  ended = subprocess.run(command, cwd=runs.ROOT, env=environment, capture_output=True, check=True)
  assert json.loads(ended.stdout)["episodes"] == 3


def test_nearly_all_real_orders_are_on_offer(shared_data, load):
  dataset = load(shared_data / "diplomacy", observation=["seat"])
  assert (dataset.episodes, dataset.steps) == (40, 6208)
  games = list(dataset.read_episodes())
  choices = np.concatenate(
    [
      game["action"][:, :-1][
        game["observation/action_mask"][:-1, :-1].any(-1) & game["extra/movement"][:, None]
      ]
      for game in games
    ]
  )
  assert (len(choices), (choices < 0).sum()) == (20_394, 2)


def test_a_huge_game_is_refused_and_text_is_not_guessed_at(tmp_path, load, monkeypatch):
  path = tmp_path / "game.json"
  path.write_bytes(json.dumps(GAME | {"note": "é" * 5000}, ensure_ascii=False).encode("cp1252"))
  with pytest.raises(InputError, match=r"Records\.encoding"):
    load(path)
  assert load(path, encoding="cp1252").episodes == 1
  monkeypatch.setattr(records, "MAX_GAME_CHARACTERS", 4000)
  with pytest.raises(InputError, match="over the limit"):
    load(path, encoding="latin-1")
