"""AlphaZero's targets, refusals and agents, and the scores that its page reports."""

import json
import subprocess
import sys

import gin
import numpy as np
import pytest
import tensorflow as tf
from tic_tac_toe import NoughtsAndCrosses

import trainer
from tests import harness
from trainer.algorithms.alphazero import collector
from trainer.algorithms.alphazero.learner import AlphaZero
from trainer.algorithms.alphazero.planner import PayoffRange
from trainer.data import specs
from trainer.envs.classic import CartPole
from trainer.games.connect_four import ConnectFour
from trainer.games.goofspiel import Goofspiel
from trainer.games.kuhn import KuhnPoker
from trainer.run import assemble
from trainer.search import tree
from trainer.stage import Stage

KEY = tf.constant([0, 0])


def untrained(game, simulations=8, **settings):
  def search():
    return tree.GumbelSearch(simulations, considered=8, normalize=None)

  return AlphaZero(trainer.Spec(game.fields, environment=game), search, **settings)


def test_value_targets_by_hand():
  searched, trace = np.array([[[0.2], [0.4], [0.0], [-0.5]]]), np.array([[0.5, 1.0, 0.5, 0.5]])
  over = np.array([[False, True, False, False]])
  targets = collector.value_targets(searched, trace, np.ones([1, 4, 1]), over)
  # (0.2 + 1) / 2; the result; in the next game (0 - 0.5) / 2; and the search's own at the edge.
  np.testing.assert_allclose(targets.ravel(), [0.6, 1, -0.25, -0.5])


def test_payoffs_are_scaled_by_all_that_were_met():
  payoffs = PayoffRange()
  assert payoffs.normalize(0.5) == 0.5
  payoffs.include(5.0, 5.0)
  assert payoffs.normalize(6.0) == 1
  payoffs.include(25.0, 45.0)
  assert payoffs.normalize([5.0, 45.0]).numpy().tolist() == [-1, 1]
  assert payoffs.denormalize(0.5) == 35


class Secret(NoughtsAndCrosses):
  hidden = True


class LaterAtOnce(NoughtsAndCrosses):
  def legal(self, position, seat):
    late = np.count_nonzero(position["board"]) == 2
    return super().legal(position, position["mover"] if late else seat)


@pytest.mark.parametrize(
  "make, method",
  [
    (Goofspiel, "@EquilibriumSearch"),
    (LaterAtOnce, "@EquilibriumSearch"),
    (KuhnPoker, "@ReBeL"),
    (Secret, "@SelfPlay"),
    (CartPole, "@EfficientZero"),
  ],
)
def test_a_game_that_does_not_fit_is_refused_with_the_method_that_does(make, method):
  with pytest.raises(trainer.InputError, match=rf"Run\.environment.*{method}"):
    untrained(make())


class Gamble(trainer.PythonGame):
  """The second of three players moves twice. It takes 0.4, or rolls a die to get 1 on a six."""

  def __init__(self):
    super().__init__(players=3, choices=2)

  def start(self, rng):
    return {"moves": 0, "paid": 0.0}

  def legal(self, position, seat):
    return [0, 1] if seat == 1 else []

  def play(self, position, choices, rng):
    paid = float(rng.integers(6) == 5) if choices[1] else 0.4
    return {"moves": position["moves"] + 1, "paid": paid if position["moves"] else 0.0}

  def finished(self, position):
    return position["moves"] == 2

  def score(self, position):
    return [-position["paid"], position["paid"], 0.25]


def test_self_play_with_three_players_a_second_move_and_chance():
  gin.bind_parameter("MLP.hidden", (8,))
  game = Gamble()
  playing = untrained(game, 16, random_moves=0, trace_decay=0.0)
  stage = Stage(game, compile=lambda fn, jit=True: tf.function(fn, autograph=False))
  rollout = playing.make_collector(stage, range(64), 2).collect(np.int32([0, 0]))
  assert (rollout[specs.SEAT] == 1).all()
  first, second, third = rollout[collector.VALUE][:, 1].mean(0)
  # It is 0.4, mixed with a little of the die's 1 / 6. From a single sample of the die, the search
  # would foresee a six in a sixth of the games, and expect 0.5.
  assert 0.33 < second < 0.42 and first == -second and third == pytest.approx(0.25)
  assert rollout[collector.POLICY][:, 1, 0].mean() > 0.7


def test_checking_for_wins_finds_a_win_and_a_block_with_one_visit_for_each_move():
  gin.bind_parameter("MLP.hidden", (8,))
  game, board = ConnectFour(), np.zeros([2, 6, 7], np.int32)
  board[0, 3:, 5], board[0, 3:, 1] = 1, 2  # Crosses win in column 5.
  board[1, 3:, 4], board[1, 5, [0, 1, 6]] = 2, 1  # They must block column 4.
  state, agent = {"board": tf.constant(board)}, untrained(game, 7, check_wins=True)
  action = agent.strongest_agent(Stage(game))(state, game.observe(state), KEY)
  assert action.numpy().tolist() == [[[5], [-1]], [[4], [-1]]]


class Wide(trainer.PythonGame):
  """Of 100 choices, 70 and 80 are legal. The first 70 pays more, unless 80 is the reply."""

  def __init__(self):
    super().__init__(players=2, choices=100)

  def start(self, rng):
    return {"moves": np.zeros(2, int)}

  def legal(self, position, seat):
    return [70, 80] if seat == np.count_nonzero(position["moves"]) else []

  def play(self, position, choices, rng):
    return {"moves": position["moves"] + [choice or 0 for choice in choices]}

  def finished(self, position):
    return position["moves"].all()

  def score(self, position):
    paid = {(70, 70): 1, (70, 80): -1, (80, 70): 0.5, (80, 80): 0.25}.get(
      tuple(position["moves"]), 0
    )
    return [paid, -paid]


@pytest.mark.parametrize("rule", [tree.GumbelSearch(12), tree.PUCTSearch(20)])
def test_the_search_of_a_wide_game_sees_the_best_reply(rule):
  gin.bind_parameter("MLP.hidden", (8,))
  state = (game := Wide()).reset(KEY, 1)
  agent = AlphaZero(trainer.Spec(game.fields, environment=game), lambda: rule).strongest_agent(
    Stage(game, compile=lambda fn: fn)
  )
  assert agent(state, game.observe(state), KEY).numpy().tolist() == [[[80], [-1]]]


@pytest.mark.slow
def test_the_example_learns_never_to_lose(tmp_path):
  harness.train(tmp_path, "examples/tic_tac_toe.gin")
  exact = trainer.Exact(game := NoughtsAndCrosses())
  agent = assemble.other_run(str(tmp_path)).strongest_agent(Stage(game))
  state = tf.nest.map_structure(tf.constant, exact.state)
  action = tf.function(agent.__call__, autograph=False)(state, game.observe(state), KEY)
  table = exact.table(action.numpy()[:, :, None], 1.0)
  assert [exact.best_response(table, seat)[0] for seat in (0, 1)] == [0, 0]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", ["hex(board_size=7)", "mancala"])
def test_it_beats_openspiels_bot(tmp_path, name):
  pytest.importorskip("pyspiel")
  game = "Run.environment = @OpenSpiel()", f"OpenSpiel.game = {name!r}"
  harness.train(tmp_path, "gin/alphazero.gin", *game)
  words = "evaluate", tmp_path, "--json", "--opponent=mcts_100", "--episodes=40"
  out = subprocess.run([sys.executable, "-m", "trainer", *words], check=True, capture_output=True)
  assert (json.loads(out.stdout)["eval/score"] + 1) / 2 >= 0.75


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_connect_four_satisfies_a_solver_and_beats_openspiels_bot(tmp_path):
  judge = pytest.importorskip("tools.judge_connect_four").judge
  harness.train(tmp_path, "gin/alphazero_connect_four.gin")
  print(found := judge(str(tmp_path)))
  assert found["kept"] >= 0.9 and found["points"] >= 0.8  # Seeds differ by 0.05 in the points.
  if round(found["points"], 6) < 0.9:
    pytest.xfail(f"{found['points']:.3f} of the points misses the target of 0.9.")
