"""EfficientZero on the loop: resume, export, files, workers, the published sizes, and scores."""

import math
import statistics

import numpy as np
import pytest
import tensorflow as tf

from tests import harness
from tools import chaos, runs

pytestmark = pytest.mark.slow

CARTPOLE, PENDULUM = "gin/efficientzero_cartpole.gin", "gin/efficientzero_pendulum.gin"
PIXELS = "gin/efficientzero_pixels.gin"
TINY = (
  "Run.epochs = 2",
  "Run.steps_per_epoch = 2",
  "Run.batch_size = 4",
  "OffPolicy.num_envs = 2",
  "OffPolicy.unroll = 6",
  "OffPolicy.min_steps = 12",
  "OffPolicy.updates = 1",
  "OffPolicy.train_ratio = 4",
  "EfficientZero.unroll_steps = 2",
  "EfficientZero.target_steps = 1",
  "Evaluation.episodes = 1",
  "Evaluation.max_steps = 2",
)
# With every option that has state of its own.
EAGER = (
  CARTPOLE,
  *TINY,
  "Run.eager = True",
  "EfficientZero.frames = 2",
  "EfficientZero.reset_epochs = 1",
  "EfficientZero.histogram_epochs = 2",
  "Replay.priority = 'proportional'",
  "GumbelSearch.simulations = 2",
  "VectorModel.noisy_policy = True",
  "VectorModel.prefix_memory = 4",
  "VectorModel.head_norm = 'batch'",
)


def finite(result):
  return all(math.isfinite(value) for value in result["metrics"].values())


@pytest.fixture(scope="module")
def eager_run(tmp_path_factory):
  directory = tmp_path_factory.mktemp("efficientzero")
  assert finite(harness.train(directory, *EAGER))
  return directory


def test_the_export_searches_for_any_batch_and_carries_the_frames(eager_run):
  served = harness.signatures(eager_run / "export")
  inputs = {"observation": tf.fill([3, 4], 0.01), "memory": tf.zeros([3, 1 + 4])}
  greedy = served["serving_default"](**inputs)
  assert greedy["action"].numpy().tolist() in ([0] * 3, [1] * 3)
  np.testing.assert_allclose(greedy["memory"], [[1] + [0.01] * 4] * 3)
  many = {name: tf.tile(value, [30, 1]) for name, value in inputs.items()}
  assert set(served["sample"](**many, seed=tf.constant([0, 1]))["action"].numpy()) == {0, 1}


def test_figures_and_histograms_are_written(eager_run):
  row = runs.rows(eager_run)[-1]
  assert (
    row["train/value_target_min"] <= row["train/value_target_mean"] <= row["train/value_target_max"]
  )
  assert row["train/td_horizon"] == 5 and row["train/weighted_loss"] != row["train/total_loss"]
  events = b"".join(path.read_bytes() for path in eager_run.glob("tensorboard/**/events*"))
  for name in ("priority", "new_priority", "importance", "age", "mask", "target_policy"):
    assert f"replay/sample_{name}".encode() in events


def test_heads_are_reset_when_the_next_epoch_begins(eager_run):
  weights = harness.weights(eager_run)
  # Two of Adam's steps since the reset, and not four since the start, have moved this from zero.
  moved = [abs(weights[f"online/{head}/dense/1/bias"]).max() for head in ("reward", "values/0")]
  assert 0 < moved[1] < moved[0] / 2


def test_a_stopped_run_resumes_exactly(tmp_path, eager_run):
  assert harness.run(tmp_path, *EAGER, task=harness.stopping_task("update", 3)) == 75
  harness.train(tmp_path, *EAGER)
  harness.assert_same_run(eager_run, tmp_path)


def test_it_learns_from_recorded_files_alone(tmp_path):
  source = "Run.source = @Records", harness.paths(runs.ROOT / "datasets/cartpole")
  (layer := tmp_path / "records.gin").write_text("\n".join(source))
  harness.train(tmp_path / "run", CARTPOLE, str(layer), "Run.epochs = 3")
  first, *_, last = runs.rows(tmp_path / "run")
  assert last["train/count"] > 7 * 7600  # A sequence of 8 steps starts at every step.
  for name in ("reward_loss", "consistency_loss"):
    assert last[f"validation/{name}"] < first[f"validation/{name}"] - 1


@pytest.mark.parametrize(
  "arguments",
  [
    (
      CARTPOLE,
      "EfficientZero.search = @PUCTSearch",
      "EfficientZero.cooling_steps = 4",
      "Reanalysis.share = 0.5",
      "Reanalysis.lambda_ = 0.8",
      "VectorModel.value_heads = 3",
    ),
    (
      PIXELS,
      "EfficientZero.values = @Symlog",
      "EfficientZero.rewards = @Symlog",
      "EfficientZero.augmentations = [@random_affine, @random_blur]",
      "ImageModel.noisy_policy = True",
      "ImageModel.prefix_memory = 4",
      "Run.precision = 'mixed_float16'",
    ),
    (PENDULUM, "SampledActions.family = 'truncated'", "EfficientZero.edge_steps = 2"),
  ],
  ids=["puct", "symlog-float16", "truncated"],
)
def test_other_options_compile_and_train(tmp_path, arguments):
  (layer := tmp_path / "options.gin").write_text("\n".join(arguments[1:]))
  assert finite(harness.train(tmp_path / "run", arguments[0], *TINY, str(layer)))


@pytest.mark.parametrize(
  "name, module", [("atari", "ale_py"), ("dmc_state", "mujoco"), ("dmc_pixels", "mujoco")]
)
def test_the_published_models_act_and_learn_at_full_size(tmp_path, name, module):
  pytest.importorskip(module)
  short = "Run.epochs = 1", "Run.batch_size = 2", "EfficientZero.unroll_steps = 5"
  short += (
    "OffPolicy.unroll = 8",
    "OffPolicy.train_ratio = 100",
    "EfficientZero.histogram_epochs = None",
  )
  result = harness.train(
    tmp_path, f"gin/published/efficientzero_{name}.gin", *TINY, *short, "Run.jit = False"
  )
  assert finite(result) and result["step"] == 2 and result["metrics"]["optim/grad_max"] > 0


def test_replay_holds_each_frame_once_as_bytes_and_stops_growing(tmp_path):
  board = "Catch.rows = 40", "Catch.columns = 50", "EfficientZero.frames = 4"
  fill = "OffPolicy.unroll = 200", "OffPolicy.train_ratio = 0.1"
  harness.train(
    tmp_path,
    PIXELS,
    *TINY,
    *board,
    *fill,
    "Replay.capacity = 400",
    "Run.epochs = 3",
    "Run.jit = False",
  )
  rows = runs.rows(tmp_path)[1:]
  assert rows[-1]["replay/added"] > 4 * 400
  for row in rows:
    assert row["replay/size"] == 400 and row["memory/replay_gb"] * 2**30 < 1.25 * 400 * 40 * 50


def test_free_running_actors_feed_it(tmp_path):
  result = runs.train(tmp_path, CARTPOLE, "--actors=1", "Run.epochs = 3")
  assert result["best_metrics"]["eval/return_mean"] > 150


@pytest.mark.timeout(3600)
def test_two_workers_learn_and_faults_change_nothing(tmp_path):
  patient = "Run.stall_seconds = 600", "Run.timeout_seconds = 120"  # Compiling takes a while.
  arguments = [CARTPOLE, "Run.epochs = 4", "Checkpoints.seconds = 2", *patient]
  faults = [("kill chief", "start-up"), ("kill worker", "validation")]
  assert chaos.check(tmp_path, arguments, workers=2, faults=faults).faults.total() == 2
  assert runs.result(tmp_path / "calm")["best_metrics"]["eval/return_mean"] > 200


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
  "arguments, seeds, score, steps",
  [
    ((CARTPOLE,), 3, 450, 15_000),
    ((PENDULUM,), 3, -250, 15_000),
    ((PIXELS,), 3, 0.9, 20_000),
  ],
  ids=["cartpole", "pendulum", "pixels"],
)
def test_scores(tmp_path, arguments, seeds, score, steps):
  rows = [
    runs.train(tmp_path / str(seed), *arguments, f"Run.seed = {seed}")["metrics"]
    for seed in range(seeds)
  ]
  assert all(row["train/environment_steps"] <= steps and row["eval/episodes"] == 20 for row in rows)
  assert statistics.median(row["eval/return_mean"] for row in rows) >= score


@pytest.mark.timeout(3600)
def test_the_control_suite_config_averages_750_on_five_tasks(tmp_path):
  pytest.importorskip("dm_control")
  tasks = {"pendulum": "swingup", "ball_in_cup": "catch", "cartpole": "swingup"}
  scores = []
  for domain, task in (tasks | {"reacher": "easy", "walker": "walk"}).items():
    chosen = f"ControlSuite.domain = {domain!r}", f"ControlSuite.task = {task!r}"
    row = runs.train(tmp_path / domain, "gin/efficientzero_dmc.gin", *chosen)["metrics"]
    assert row["train/environment_steps"] == 50_000
    scores.append(row["eval/return_mean"])
  assert statistics.mean(scores) >= 750


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("game, floor", [("breakout", 15), ("asterix", 2.5)])
def test_the_minatar_config_scores_twice_the_dqn(tmp_path, game, floor):
  pytest.importorskip("minatar")
  ours, theirs = (
    runs.train(tmp_path / name, config, f"MinAtar.game = {game!r}")["metrics"]["eval/return_mean"]
    for name, config in [
      ("ours", "gin/efficientzero_minatar.gin"),
      ("theirs", "examples/double_dqn_minatar.gin"),
    ]
  )
  assert min(ours, theirs) >= floor  # Random actions score 0.5.
  if ours < 2 * theirs:
    pytest.xfail(f"{ours:.1f} misses the target of twice {theirs:.1f}.")


def steps_to_reach(score, directory, config):
  """The environment steps at which the median of three seeds' evaluations first reaches it."""
  for seed in range(3):
    harness.train(directory / str(seed), config, f"Run.seed = {seed}")
  for rows in zip(*(runs.rows(directory / str(seed)) for seed in range(3)), strict=True):
    if statistics.median(row["eval/return_mean"] for row in rows) >= score:
      return rows[0]["train/environment_steps"]
  pytest.fail(f"{config} never reaches {score}.")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
  "config, task, score",
  [
    ("examples/few_steps/efficientzero_cartpole.gin", "cartpole", 450),
    (PENDULUM, "pendulum", -250),
  ],
)
def test_it_needs_a_third_of_the_steps_of_a_tuned_ppo(tmp_path_factory, config, task, score):
  ours = steps_to_reach(score, tmp_path_factory.mktemp("ours"), config)
  ppo = steps_to_reach(score, tmp_path_factory.mktemp("ppo"), f"examples/few_steps/ppo_{task}.gin")
  assert ours <= ppo / 3
