"""Imitation's figures against values worked by hand, and its shipped configs."""

import collections
import json
import math
import subprocess
import sys

import gin
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import harness
from tests.fixtures import diplomacy_games
from tools import runs
from trainer import config, errors
from trainer.algorithms.game_imitation import GameImitation
from trainer.cli import dry_run
from trainer.data import catalog, specs
from trainer.data.batch import Batch
from trainer.data.specs import Field, Spec
from trainer.diplomacy import records
from trainer.diplomacy.dipnet import DipNet
from trainer.games.matrix import MatrixGame
from trainer.learner.terms import TermLayout
from trainer.networks.seats import SeatNetwork
from trainer.run import assemble

SAMPLE = harness.paths(diplomacy_games.PATH)
FIELDS = {
  "observation/seat": Field((), "int32", classes=(2,)),
  "observation/action_mask": Field((3, 2), "bool"),
}
METADATA = {"draw_vote": True, "labels": {"player": ["a", "b"], "type": ["hold", "move"]}}


class Garden(SeatNetwork):
  """Greedy decoding goes astray here: it finds (0, 0) at 0.33, and misses (1, 1) at 0.36.

  The first row is 0.6 : 0.4. The second is 0.55 : 0.45 after 0, and else 0.1 : 0.9. A vote for a
  draw has 0.2.
  """

  independent = False
  ODDS = np.log([[[0.6, 0.4]] * 2, [[0.55, 0.45], [0.1, 0.9]], [[0.8, 0.2]] * 2], dtype=np.float32)

  def encode(self, observation, training):
    return {"summary": tf.zeros_like(observation["observation/seat"], tf.float32)[:, None]}

  def logits(self, features, action):
    rows = [self.advance(features, (action[..., 0],), row)[0] for row in range(3)]
    return tf.stack(rows, 2)

  def start(self, features, count):
    return (tf.zeros([tf.shape(features["summary"])[0], count], tf.int32),)

  def advance(self, features, memory, row):
    return tf.gather(tf.gather(self.ODDS, row), tf.abs(memory[0])), memory

  def feed(self, features, memory, row, choice):
    return (choice,)


def figures(steps=slice(None), training=False, jit=False, **options):
  """The figures of five steps. The third has an order that is not on offer; the last is padding."""
  real = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 1, 1]], bool)
  action = np.array([[1, 1, 0], [0, 1, -1], [-1, -1, -1], [0, -1, -1], [0, 0, 0]], np.int32)
  words = np.array([[0, -1], [1, 5]], np.int32)  # Choice 0 holds, and choice 1 moves to place 5.
  meant = np.where(action[..., None] < 0, [0, 7], words[action])
  flat = {
    "observation/seat": np.array([0, 1, 0, 1, 0], np.int32),
    "observation/action_mask": np.repeat(real[..., None], 2, -1),
    "observation/words": np.tile(words, [5, 3, 1, 1]),
    "action": action,
    "weight": np.array([1, 1, 1, 1, 0], np.float32),
    "extra/payoff": np.tile(np.float32([0.25, 0.75]), [5, 1]),
    "extra/movement": np.array([True, True, True, False, True]),
    "extra/hold": action == 0,
    "extra/words": meant,
    "extra/group/type": np.abs(action),
  }
  batch = Batch({path: tf.constant(value[steps, None]) for path, value in flat.items()})
  gin.bind_parameter("SeatPolicy.network", lambda spec: Garden())
  algorithm = GameImitation(Spec(FIELDS, metadata=METADATA), **options)
  context = type("Context", (), {"training": training})

  def terms():
    return (algorithm.loss if training else algorithm.validate)(batch, context)

  layout = TermLayout(terms(), batch, ["main"], 1)
  table = tf.function(lambda: layout.pack(terms(), batch), jit_compile=jit, autograph=False)()
  means = layout.tally(table.numpy()[None]).figures()
  return means | layout.total(means) | algorithm.summarize(means)


@pytest.mark.parametrize("jit", [False, True])
def test_validation_by_hand(jit):
  found = figures(jit=jit, beam_width=2, policy_weight=2, value_weight=3, draw_weight=4)
  cross_entropy = -math.log(0.4 * 0.9 * 0.6 * 0.45 * 0.6) / 5
  draw, value = -math.log(0.8), (0.25**2 + 0.75**2) / 2
  # In movement the orders are (1, 1), (0, 1) and one not on offer. Teacher forcing guesses (0, 1),
  # (0, 0) and 0; greedy decoding always says 0, and the beam (1, 1), or 0 for a lone unit.
  expected = {
    "cross_entropy": cross_entropy,
    "perplexity": math.exp(cross_entropy),
    "draw_loss": draw,
    "value_loss": value,
    "loss": 2 * cross_entropy + 3 * value + 4 * draw,
    "illegal_share": 1 / 6,
    "accuracy": 2 / 5,
    "accuracy_no_hold": 1 / 4,
    "accuracy_words": (0 + 2 + 1 + 0 + 1) / (2 + 2 + 1 + 2 + 2),
    "accuracy_player": 0,
    "greedy_accuracy": 1 / 5,
    "greedy_accuracy_no_hold": 0,
    "beam_accuracy": 3 / 5,
    "beam_accuracy_player": 1 / 3,
    "search_failure": 1 / 3,
    "accuracy_by_player/a": 1 / 3,
    "accuracy_by_player/b": 2 / 3,
    "accuracy_by_position/1": 2 / 4,
    "accuracy_by_position/2": 1 / 2,
    "accuracy_by_type/hold": 1,
    "accuracy_by_type/move": 1 / 4,
    "greedy_accuracy_by_position/2": 0,
  }
  assert {tag: found[tag] for tag in expected} == pytest.approx(expected, abs=1e-5)


def test_steps_without_movement_orders_report_no_accuracy():
  found = figures(slice(3, 5))
  assert "accuracy" not in found and "accuracy_player" not in found
  assert found["accuracy_by_player/b"] == 1


def test_training_decodes_greedily_only_if_asked():
  assert "greedy_accuracy" not in figures(training=True)
  assert figures(training=True, decode_training=True)["greedy_accuracy"] == pytest.approx(1 / 5)
  with pytest.raises(errors.InputError, match=r"GameImitation\.beam_width"):
    figures(beam_width=-1)


def test_joint_actions_come_from_the_neighbouring_steps_of_the_same_move():
  fields = FIELDS | {"extra/move": Field((), "int32"), "observation/x": Field((1,))}
  algorithm = GameImitation(Spec(fields), joint_by=["extra/move"])
  assert algorithm.offsets["action"] == (-1, 0, 1)
  # Seat 1 after seat 0; alone in its move; and first in its episode, whose edge repeats.
  flat = {
    "observation/seat": [[0, 1, 0], [0, 1, 0], [1, 1, 0]],
    "extra/move": [[4, 4, 5], [4, 5, 6], [0, 0, 0]],
    "action": [[[1, 1, 1], [0, 1, -1], [0, 0, 0]]] * 3,
    "valid/action": [[True] * 3, [True] * 3, [False, True, True]],
  }
  found = algorithm._joint_actions(Batch({path: tf.constant(v) for path, v in flat.items()}))
  assert found.numpy().tolist() == [[other, [0, 1, -1]] for other in ([1] * 3, [-1] * 3, [0] * 3)]
  with pytest.raises(errors.InputError, match=r"GameImitation\.joint_by"):
    GameImitation(Spec(fields), joint_by=["extra/turn"])


@pytest.mark.slow
def test_the_published_transformer_imitates_joint_actions_of_saved_games(tmp_path, cache):
  small = "DipNet.blocks = 1", "DipNet.width = 16", "Run.batch_size = 16", "Run.jit = False"
  joint = "GameImitation.joint_by = ['observation/decades', 'observation/season']"
  brief = "gin/published/diplodocus_imitation.gin", "gin/debug.gin", "Run.epochs = 1"
  row = harness.train(tmp_path, *brief, SAMPLE, cache, joint, *small)["metrics"]
  assert 0 < abs(row["validation/joint_cross_entropy"] - row["validation/cross_entropy"]) < 0.1


@pytest.mark.slow
def test_a_correlation_between_players_is_learned(tmp_path):
  game = MatrixGame([[1, 0], [0, 1]])
  seen = {path: value[0].numpy() for path, value in game.observe(game.reset([0, 0], 1)).items()}
  observation = specs.part(seen, specs.OBSERVATION)
  fields = specs.under(game.fields, specs.OBSERVATION)
  with trainer.RolloutWriter(tmp_path / "data", fields, game.metadata) as writer:
    for coin in [0, 1] * 40:  # Both players follow one coin.
      action, extra = np.full([2, 1], coin, np.int32), {"move": np.zeros(2, np.int32)}
      writer.add_episode(observation, action, terminated=True, extra=extra)
  row = harness.train(
    tmp_path / "run",
    "gin/pure_imitation.gin",
    harness.paths(tmp_path / "data"),
    "GameImitation.joint_by = ['extra/move']",
    "Run.environment = None",
    "Evaluation.episodes = 0",
    *("Run.epochs = 2", "Run.steps_per_epoch = 100", "Run.batch_size = 32"),
    "Optimizer.learning_rate = 0.01",
  )["metrics"]
  # The first player's choice costs log 2 nats, and the second's then nothing.
  assert row["validation/joint_cross_entropy"] < 0.6 * row["validation/cross_entropy"]
  policy = assemble.other_run(str(tmp_path / "run"), "last").policy
  joint = tf.constant([[[[0], [0]], [[0], [1]], [[1], [0]], [[1], [1]]]])
  probs = np.exp(policy.joint_log_prob(policy.encode(seen), joint))
  np.testing.assert_allclose(probs, [[0.5, 0, 0, 0.5]], atol=0.1)


@pytest.fixture
def cache(tmp_path):
  return f"Records.cache_dir = '{tmp_path / 'cache'}'"


def test_dipnet_learns_from_saved_games_and_reports_every_group(tmp_path):
  options = catalog.ImportOptions()
  (dataset,) = catalog.resolve(diplomacy_games.PATH, options=options, cache_dir=tmp_path)
  steps = next(dataset.read_episodes())
  count = len(steps["action"])
  flat = {path: tf.constant(steps[path][count - 24 : count, None]) for path in dataset.fields}
  batch = Batch(flat | {"weight": tf.ones([24, 1])})
  gin.bind_parameter("SeatPolicy.network", DipNet)
  algorithm = GameImitation(Spec(dataset.fields, metadata=dataset.metadata))
  with tf.GradientTape() as tape:
    terms = algorithm.validate(batch, None)
    layout = TermLayout(terms, batch, ["main"], 1)
    table = layout.pack(terms, batch)
    loss = sum(layout.means(table)[name] for name in layout.losses())
  assert layout.losses().keys() == {"cross_entropy", "value_loss", "draw_loss"}
  for gradient in tape.gradient(loss, tape.watched_variables()):
    assert 0 < tf.norm(tf.convert_to_tensor(gradient)) < 1e3
  found = layout.tally(table.numpy()[None]).figures()
  for group in ["player/italy", "type/move", "season/fall", "phase/retreat", "position/3"]:
    assert {f"{kind}accuracy_by_{group}" for kind in ("", "greedy_")} <= found.keys()
  assert sum(tag.startswith("accuracy_by_location/") for tag in found) > 20


@pytest.mark.slow
def test_dipnet_resumes_exactly(tmp_path, cache):
  arguments = "gin/dipnet.gin", "gin/debug.gin", SAMPLE, cache, "DipNet.blocks = 1"
  arguments += "Run.batch_size = 16", "Run.updates_per_call = 1"
  harness.train(tmp_path / "whole", *arguments)
  assert harness.run(tmp_path / "cut", *arguments, task=harness.stopping_task("update", 6)) == 75
  harness.train(tmp_path / "cut", *arguments)
  harness.assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dipnet", "dipnet_board_only"])
def test_the_published_settings_build(name, cache):
  configuration = config.Config((str(runs.ROOT / f"gin/published/{name}.gin"),), (SAMPLE, cache))
  described = dry_run.describe(configuration, 1, 0, False)
  assert ("previous_orders" in described) == (name == "dipnet")


@pytest.mark.slow
def test_dipnet_learns_the_pure_variant(tmp_path, cache):
  network = "SeatPolicy.network = @DipNet", "Run.epochs = 2"
  row = harness.train(tmp_path / "run", "gin/pure_imitation.gin", cache, *network)["metrics"]
  assert row["eval/score"] >= 0.28


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_script_is_learned(tmp_path, cache, seed):
  row = harness.train(tmp_path / "run", "gin/pure_imitation.gin", cache, f"Run.seed = {seed}")
  assert row["metrics"]["eval/episodes"] == 1000 and row["metrics"]["eval/score"] >= 0.28


def movement_orders(games):
  phases = (phase for game in games for phase in game["phases"] if phase["name"].endswith("M"))
  return [order for phase in phases for own in phase["orders"].values() for order in own or ()]


def commonest_order_accuracy(seen, unseen):
  """A unit is its kind and its location."""
  ranked = collections.Counter(movement_orders(seen)).most_common()
  commonest = set({tuple(order.split()[:2]): order for order, _ in reversed(ranked)}.values())
  return np.mean([order in commonest for order in movement_orders(unseen)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", ["dipnet", "diplomacy_imitation"])
def test_real_orders_are_predicted(tmp_path, shared_data, cache, name, seed):
  """The last 8 games neither train the policy nor pick its checkpoint."""
  games = list(records.saved_games(str(shared_data / "diplomacy" / "games.jsonl.gz")))
  seen, unseen = tmp_path / "seen.json", tmp_path / "unseen.json"
  seen.write_text(json.dumps(games[:-8]))
  unseen.write_text(json.dumps(games[-8:]))
  arguments = f"gin/{name}.gin", harness.paths(seen), cache, f"Run.seed = {seed}"
  harness.train(tmp_path / "run", *arguments)
  only_validate = f"Run.init_from = '{tmp_path / 'run'}'", "Run.epochs = 0"
  held_out = harness.paths(unseen, setting="validation_paths"), "Records.validation_share = 0"
  row = harness.train(tmp_path / "test", *arguments, *only_validate, *held_out)["metrics"]
  found = [row[f"validation/{kind}accuracy"] for kind in ("", "greedy_")]
  baseline = commonest_order_accuracy(games[:-8], games[-8:])
  print(f"Accuracy {found[0]:.3f}, greedy {found[1]:.3f}, commonest order {baseline:.3f}")
  assert min(found) > baseline + 0.05

  opening = games[-1]["phases"][0]
  given = trainer.load(tmp_path / "run").act(opening, {"power": "FRANCE"})
  assert [order[:5] for order in given] == ["F BRE", "A MAR", "A PAR"]


@pytest.mark.slow
def test_the_real_policy_beats_random_players_and_goes_on_to_ppo(tmp_path, shared_data, cache):
  pytest.importorskip("diplomacy")
  first, second = tmp_path / "imitation", tmp_path / "ppo"
  runs.train(
    first, "gin/dipnet.gin", harness.paths(shared_data / "diplomacy"), cache, "Run.epochs = 3"
  )
  command = [sys.executable, "-m", "trainer", "evaluate", str(first), "--episodes=14", "--json"]
  command.append("--gin_param=Evaluation.environment = @Diplomacy()")
  played = json.loads(
    subprocess.run(command, cwd=runs.ROOT, capture_output=True, check=True).stdout
  )
  assert played["eval/score_low"] > 0.5
  row = runs.train(second, "gin/dipnet_ppo.gin", f"Run.init_from = '{first}'")["metrics"]
  assert 0 < row["train/kl"] < 0.5 and row["eval/score_low"] > 1 / 7


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("gin/pure_imitation.gin",), ("gin/dipnet.gin", SAMPLE)])
def test_two_workers_validate_as_one_does(tmp_path, cache, arguments):
  one = runs.train(tmp_path / "one", *arguments, cache, "gin/debug.gin")["best_metrics"]
  same = f"Run.init_from = '{tmp_path / 'one'}'", "--workers=2"
  runs.train(tmp_path / "two", *arguments, cache, "gin/debug.gin", *same)
  one, two = (
    {tag: value for tag, value in row.items() if tag.startswith("validation/")}
    for row in (one, runs.rows(tmp_path / "two")[0])
  )
  assert two == pytest.approx(one, rel=1e-4)
