import numpy as np
import pytest
import tensorflow as tf
from tug_of_war import TugOfWar

from trainer import config, errors
from trainer.data import specs
from trainer.games import chance, exact
from trainer.games.python import PythonGame
from trainer.networks.inputs import Inputs

KEY = tf.constant([0, 0])


def changed(**methods):
  return type("Mine", (TugOfWar,), methods)()


def test_a_move_by_hand_leaves_the_old_state_alone():
  game = TugOfWar()
  state = game.reset(KEY, 1)
  after = game.step(state, tf.constant([[[1], [3]]]), KEY)
  assert {name: value.numpy().tolist() for name, value in after.items()} == {
    "strength": [[3, 1]],
    "rope": [-1],
    "round": [1],
  }
  assert state["strength"].numpy().tolist() == [[4, 4]]
  seen = game.observe(after)
  assert seen[specs.MASK].numpy().sum(-1).ravel().tolist() == [4, 2]
  assert seen["observation/lead"].numpy().tolist() == [[-1, 1]]
  assert game.player_names == ("left", "right")


def test_chance_follows_from_the_key_and_differs_between_positions():
  game = TugOfWar()
  state, ties = game.reset(KEY, 40), tf.zeros([40, 2, 1], tf.int32)
  first, again, other = (game.step(state, ties, key)["rope"].numpy() for key in (KEY, KEY, KEY - 1))
  assert (first == again).all() and (first != other).any() and set(first) == {-1, 1}


def test_a_global_generator_follows_the_key_too():
  def start(self, rng):
    return TugOfWar.start(self, rng) | {"rope": np.random.randint(1000)}

  game = changed(start=start)
  first, again, other = (game.reset(key, 4)["rope"].numpy() for key in (KEY, KEY, KEY - 1))
  assert (first == again).all() and (first != other).all()


def test_the_default_view_is_the_whole_position():
  seen = changed(view=PythonGame.view).observe(TugOfWar().reset(KEY, 1))
  assert seen["observation/strength"].numpy().tolist() == [[[4, 4], [4, 4]]]


@pytest.mark.parametrize("code, scaled", [(1, 1.0), (9, 0.5), (51, -0.3)])
def test_a_board_of_small_codes_is_not_scaled_as_a_photograph(code, scaled):
  def view(self, position, seat):
    return np.full((5, 5, 2), code * (position["round"] > 0), np.uint8)

  inputs = Inputs(specs.Spec(changed(view=view).fields))
  prepared = inputs.prepare("observation/view", tf.fill([1, 5, 5, 2], np.uint8(code)))
  np.testing.assert_allclose(prepared, scaled, atol=1e-6)


def test_exact_values_allow_for_chance():
  solved = exact.Exact(TugOfWar(strength=1, rounds=1))
  # Pulling wins against not pulling, and is a toss-up against pulling.
  assert solved.best_response(solved.uniform, 0)[0] == pytest.approx(0.5)


def test_branches_list_every_outcome_once():
  def draw(rng):
    first = rng.choice([0, 5, 9], p=[0.25, 0.75, 0])
    return first + (rng.integers(1, 3) if first else 0)

  assert sorted(chance.branches(draw, "draw")) == [(0, 0.25), (6, 0.375), (7, 0.375)]
  for unlisted in (
    lambda rng: rng.random(),
    lambda rng: rng.integers(2**31),
    lambda rng: rng.integers(2, size=2),
  ):
    with pytest.raises(errors.InputError, match="cannot be solved exactly"):
      list(chance.branches(unlisted, "draw"))


@pytest.mark.parametrize(
  "method, result, complaint",
  [
    ("start", [1, 2], "not a dictionary"),
    ("start", {"name": "Ann"}, "name = 'Ann', not a number"),
    ("start", {"rows": [[1], [1, 2]]}, "not a number or an array"),
    ("start", {"seed": 2**40}, "does not fit the int32"),
    ("play", None, "None, not a dictionary of strength, rope, round"),
    ("play", {"strength": [1], "rope": 0, "round": 3}, r"strength of shape \(1,\), not \(2,\)"),
    ("play", {"strength": [1, 1], "rope": 0.5, "round": 3}, "rope = 0.5, which does not fit"),
    ("legal", [0, 5], "not a list of numbers below 5"),
    ("legal", [True, False], "not a list of numbers"),
    ("legal", None, "not a list of numbers"),
    ("legal", [], "no choice for any seat"),
    ("finished", None, "not True or False"),
    ("score", 1.0, r"of shape \(\), not \(2,\)"),
    ("score", [np.nan, 0], "not finite"),
    ("view", {"seat": 1}, "reserved"),
  ],
)
def test_bad_returns_are_explained_at_once(method, result, complaint):
  with pytest.raises(errors.InputError, match=f"Mine.{method} returned .*{complaint}"):
    changed(**{method: lambda *arguments: result})


def test_a_bad_return_inside_a_graph_keeps_its_message():
  game = TugOfWar()
  game.score = lambda position: [1]
  with pytest.raises(errors.InputError, match=r"^TugOfWar.score returned"), config.building():
    tf.function(game.payoff, autograph=False)(game.reset(KEY, 1))
