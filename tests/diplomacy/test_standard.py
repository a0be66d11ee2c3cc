"""Standard Diplomacy as a `Game`. The engine is the `diplomacy` package."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests import marks
from tests.fixtures import diplomacy_games
from trainer import errors
from trainer.data import catalog, specs
from trainer.diplomacy import board, orders, position
from trainer.diplomacy.standard import Diplomacy
from trainer.games import base

KEY = np.array([0, 0], np.int32)


@pytest.fixture(scope="module")
def game():
  return Diplomacy()


def state_of(game, name, units, centers):
  now = position.from_text(game.board, name, {"units": units, "centers": centers})
  return tf.nest.map_structure(tf.constant, position.stack([now]))


def idle(game, state):
  return np.where(game.observe(state)[specs.MASK].numpy().any(-1), 0, -1).astype(np.int32)


@pytest.mark.parametrize("name", ["standard", "standard_france_austria", "standard_germany_italy"])
def test_our_boards_are_the_engines(name):
  pytest.importorskip("diplomacy")
  ours, theirs = board.load(name), board.from_engine(board.engine(name))
  np.testing.assert_equal({name: getattr(ours, name) for name in vars(theirs)}, vars(theirs))


@pytest.mark.parametrize("year, over", [(1934, False), (1935, True), (1936, False)])
def test_only_the_last_year_ends_a_game(game, year, over):
  state = state_of(game, f"F{year}M", {"FRANCE": ["A PAR"]}, {"FRANCE": ["PAR"]})
  assert game.over(game.step(state, tf.zeros([1, 7, 18], tf.int32), KEY)).numpy().tolist() == [over]


def test_the_built_in_maps_need_no_package(monkeypatch):
  monkeypatch.setitem(sys.modules, "diplomacy", None)
  monkeypatch.setattr(board, "load", board.load.__wrapped__)
  assert Diplomacy("standard_france_austria").player_names == ("austria", "france")
  with pytest.raises(errors.InputError, match="diplomacy"):
    Diplomacy("ancmed")


@pytest.mark.parametrize(
  "name, years",
  [
    ("standard", 25),
    marks.slow("ancmed", 6),
    marks.slow("standard_france_austria", 4),
    marks.slow("standard_age_of_empires", 5),
    marks.slow("modern", 4),
  ],
)
def test_random_games_go_as_they_do_in_the_engine(name, years):
  pytest.importorskip("diplomacy")
  game, engine = Diplomacy(name, years, draws_from=None), board.engine(name)

  @tf.function(autograph=False)
  def move(state, key):
    seen = game.observe(state)
    action = base.uniform(seen[specs.MASK], key)
    return seen, action, game.step(state, action, key)

  state, kinds = game.reset(KEY, 1), set()
  for index in range(game.max_moves):
    now = {key: value.numpy()[0] for key, value in state.items()}
    if now["over"]:
      break
    theirs = engine.get_state()
    for key, value in position.from_text(game.board, theirs["name"], theirs).items():
      assert key.startswith("last_") or np.array_equal(now[key], value), (theirs["name"], key)
    seen, action, state = move(state, np.array([1, index], np.int32))
    places, words = (seen[f"observation/{part}"].numpy()[0] for part in ("unit_locations", "words"))
    options = [
      [
        [orders.to_text(game.board, now, here, order) for order in row]
        for here, row in zip(own, orders.offered(rows), strict=False)
      ]
      for own, rows in zip(places, words, strict=True)
    ]
    # The engine also lets a support name the coast that a fleet goes to, which changes nothing.
    allowed = {o for row in engine.get_all_possible_orders().values() for o in row}
    allowed = {o for o in allowed if not (" S " in o and " - " in o and o[-3] == "/")}
    assert {o for own in options for row in own for o in row} - {""} == allowed - {"WAIVE"}
    for power, own, choices in zip(game.player_names, options, action.numpy()[0], strict=True):
      engine.set_orders(power, [row[choice] for row, choice in zip(own, choices, strict=False)])
    engine.process()
    kinds.add(position.phase_type(now))
  assert game.over(state) and not game.drawn(state) and kinds >= set("MRA" if years > 9 else "MA")
  assert game.year(state) == game.board.first_year + years - 1
  counts = [len(engine.get_centers(power)) for power in game.player_names]
  assert game.centers(state).numpy().tolist() == [counts]
  np.testing.assert_allclose(
    game.payoff(state)[0], np.square(counts) / np.square(counts).sum(), 1e-5
  )
  _, action, after = move(state, KEY)
  assert (action.numpy() == -1).all()
  np.testing.assert_equal(base.to_numpy(after), base.to_numpy(state))


def test_the_eighteenth_centre_wins(game):
  others = [
    place for place in np.array(game.board.locations)[game.board.is_center] if place != "SPA"
  ]
  centers = {"FRANCE": others[:17], "RUSSIA": others[17:]}
  state = state_of(game, "F1910M", {"FRANCE": ["F SPA/SC"], "ITALY": ["A PIE"]}, centers)
  assert game.centers(state)[0, 2] == 17 and game.centers(state, occupied=True)[0, 2] == 18
  assert game.alive(state).numpy().tolist() == [[0, 0, 1, 0, 1, 1, 0]]
  after = game.step(state, idle(game, state), KEY)
  assert game.over(after) and game.payoff(after).numpy().tolist() == [[0, 0, 1, 0, 0, 0, 0]]


@pytest.mark.parametrize(
  "year, votes, drawn", [(1906, 2, True), (1906, 1, False), (1905, 2, False)]
)
def test_a_draw_needs_every_survivor_from_the_sixth_year(game, year, votes, drawn):
  centers = {"AUSTRIA": ["VIE"], "ENGLAND": ["LON"]}
  state = state_of(game, f"S{year}M", {"AUSTRIA": ["A VIE"]}, centers)
  action = idle(game, state)
  assert (action[0, :, -1] == 0).sum() == 2 * (year == 1906)
  action[0, :votes, -1] = 1
  after = game.step(state, action, KEY)
  assert game.over(after) == game.drawn(after) == drawn


def test_the_hash_neighbours_and_phases(game):
  spring = game.reset(KEY, 1)
  action = idle(game, spring)
  fall = game.step(spring, action, KEY)
  action[0, 0, 0] = 1
  assert (
    game.position(spring) == game.position(fall) != game.position(game.step(spring, action, KEY))
  )
  assert game.is_movement(fall) and not game.is_movement(state_of(game, "W1901A", {}, {}))
  # Brest, Marseilles and Paris.
  assert game.near(spring)[0, 2, :3, :3].numpy().tolist() == [[1, 0, 1], [0, 1, 0], [1, 0, 1]]
  action[0, 0, 0] = 100
  after = game.step(spring, action, KEY)  # A choice that is not on offer is a hold.
  np.testing.assert_equal(base.to_numpy(after), base.to_numpy(fall))


@pytest.mark.parametrize("name", ["standard", marks.slow("ancmed")])
def test_records_and_play_give_the_same_steps(tmp_path, name):
  pytest.importorskip("diplomacy")
  path, game = tmp_path / "game.json", Diplomacy(name)
  path.write_text(json.dumps(diplomacy_games.random_game(5, 7, name)))
  options, cache = catalog.ImportOptions(), tmp_path / "cache"
  (dataset,) = catalog.resolve(path, options=options, cache_dir=cache)
  (steps,), recorded = dataset.read_episodes(), game.recorded(str(path))
  assert recorded.remaining.tolist() == list(range(7, -1, -1)) and not recorded.game.any()
  observation = base.to_numpy(game.observe(base.take(recorded.state, np.arange(7))))
  assert specs.under(dataset.fields, "observation") == specs.under(game.fields, "observation")
  saved = json.loads(path.read_text())["phases"][:7]
  ordered = np.array([[bool(p["orders"][n.upper()]) for n in game.player_names] for p in saved])
  ordered &= observation[specs.MASK].any((2, 3))
  for key, value in observation.items():
    np.testing.assert_array_equal(value[ordered], steps[key][:-1], key)
  action = np.where(observation[specs.MASK].any(-1), 0, -1).astype(np.int32)
  action[ordered] = steps["action"]
  after = game.step(base.take(recorded.state, np.arange(7)), action, KEY)
  for key, value in after.items():
    np.testing.assert_array_equal(value, recorded.state[key][1:], key)


def test_a_retreat_to_a_province_that_is_taken_is_not_offered(game):
  units = {"FRANCE": ["A BUR"], "GERMANY": ["*A BUR", "A RUH"]}
  state = {"units": units, "centers": {}, "retreats": {"GERMANY": {"A BUR": ["MUN", "RUH"]}}}
  state = position.stack([position.from_text(game.board, "S1901R", state)] * 2)
  state = tf.nest.map_structure(tf.constant, state)
  action = idle(game, state)
  assert game.observe(state)[specs.MASK].numpy()[0, 3, 0].sum() == 2
  action[0, 3, 0] = 1
  after = game.step(state, action, KEY)
  assert after["units"][:, game.board.index["MUN"]].numpy().tolist() == [2 * 3, -1]


def test_wrong_maps_and_files_are_refused(tmp_path):
  pytest.importorskip("diplomacy")
  with pytest.raises(errors.InputError, match=r"no Diplomacy map '\.\./x'.*ancmed"):
    Diplomacy("../x")
  with pytest.raises(errors.InputError, match=r"Diplomacy\.years"):
    Diplomacy(years=0)
  with pytest.raises(errors.InputError, match=r"Diplomacy\.map is 'ancmed'"):
    Diplomacy("ancmed").recorded(str(diplomacy_games.PATH))
  games = [diplomacy_games.random_game(0, 1, name) for name in ("standard", "ancmed")]
  (tmp_path / "mixed.json").write_text(json.dumps(games))
  with pytest.raises(errors.InputError, match="one map at a time"):
    catalog.import_to(tmp_path / "mixed.json", tmp_path / "out", catalog.ImportOptions())


def test_the_shortcuts_for_search_agree_with_step_and_observe(game):
  recorded = game.recorded(str(diplomacy_games.PATH)).state
  phases = [0], [2], [1, 3], [4]
  state = base.take(recorded, [np.flatnonzero(np.isin(recorded["phase"], p))[-1] for p in phases])
  index, seats = tf.constant([3, 0, 0, 2, 1, 2, 3]), tf.constant([6, 0, 2, 3])
  seen = game.observe(state)
  action = base.uniform(tf.gather(seen[specs.MASK], index), KEY).numpy()
  action[1, :3] = 200  # Not on offer.
  found = game.stepper(state)(index, action, KEY)
  wanted = game.step(base.take(state, index), action, KEY)
  np.testing.assert_equal(base.to_numpy(found), base.to_numpy(wanted))
  wanted = {path: tf.gather(value, seats, batch_dims=1) for path, value in seen.items()}
  np.testing.assert_equal(base.to_numpy(game.observe_one(state, seats)), base.to_numpy(wanted))
