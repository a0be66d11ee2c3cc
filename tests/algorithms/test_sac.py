import math
import shutil

import gin
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import harness, soft_parts
from tools import runs
from trainer import errors
from trainer.algorithms.sac import SAC
from trainer.data import specs

SPEC = specs.Spec(
  {"observation": specs.Field((3,)), "action": specs.Field((2,), low=(0, 0), high=(4, 4))}
)
LOG_PROB = -math.log(2 * math.pi)  # Of two standard normal elements at 0, where tanh's slope is 1.
KEY = tf.constant([1, 2])


def make(**settings):
  gin.bind_parameter("MLP.hidden", (4,))
  sac = SAC(SPEC, **settings)
  soft_parts.fix([sac.actor], 0)
  return sac


@pytest.mark.parametrize("jit", [False, True])
def test_the_losses_by_hand(jit):
  sac = make(discount=0.5, alpha=0.25, target_entropy_factor=1.5)
  soft_parts.fix(sac.critics["q"].online, 1, 2)
  soft_parts.fix(sac.critics["q"].targets, 6, 4)
  batch = soft_parts.batch(SPEC, 2, reward=[[1.0], [3.0]], terminated=[[False], [True]])

  def values():
    return {name: term.values for name, term in sac.loss(batch, soft_parts.Still(2)).items()}

  found = tf.function(values, jit_compile=True, autograph=False)() if jit else values()
  target = np.array([1 + 0.5 * (4 - 0.25 * LOG_PROB), 3])
  for name, expected in {
    "critic_loss": (1 - target) ** 2 + (2 - target) ** 2,
    "actor_loss": 0.25 * LOG_PROB - 1,
    "temperature_loss": -0.25 * (LOG_PROB - 2 * 1.5),
    "td_error": (abs(1 - target) + abs(2 - target)) / 2,
    "entropy": -LOG_PROB,
  }.items():
    np.testing.assert_allclose(found[name], expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("jit", [False, True])
def test_a_return_of_three_steps_stops_with_its_episode_and_bootstraps_from_there(jit):
  sac = make(discount=0.5, alpha=1e-9, return_steps=3)
  sac.critics["q"].minimum = lambda inputs, target=False: inputs["observation"][:, 0]
  batch = soft_parts.batch(
    SPEC,
    3,
    sac.sequence_length,
    reward=[[1.0, 2.0, 4.0]] * 3,
    terminated=[[False] * 3, [False, True, False], [False] * 3],
    truncated=[[False] * 3, [False] * 3, [False, True, False]],
    next_observation=[[[2.0] * 3, [4.0] * 3, [6.0] * 3]] * 3,
  )

  def error():  # The online critics start at 0, so this is the target.
    return sac.loss(batch, soft_parts.Still(3))["td_error"].values

  found = tf.function(error, jit_compile=True, autograph=False)() if jit else error()
  np.testing.assert_allclose(found, [3 + 6 / 8, 2, 2 + 4 / 4], rtol=1e-5)


def test_a_sequence_counts_only_if_its_first_step_does():
  batch = soft_parts.batch(SPEC, 2, 2, weight=[[0.0, 1.0], [1.0, 0.0]])
  terms = make(return_steps=2).loss(batch, soft_parts.Still(2))
  for name in ("critic_loss", "actor_loss", "temperature_loss"):
    np.testing.assert_array_equal(terms[name].weights, [False, True])


def test_targets_start_as_copies_and_then_lag():
  sac = make(polyak=0.9)
  online, target = sac.critics["q"].online[1], sac.critics["q"].targets[1]
  sac.begin_run()
  for ours, theirs in zip(online.weights, target.weights, strict=True):
    np.testing.assert_array_equal(ours, theirs)
  soft_parts.fix([online], 10)
  sac.after_update(soft_parts.Still(1))
  np.testing.assert_allclose(target.output.bias, [1], rtol=1e-5)


def test_exploration_is_uniform_until_the_first_update():
  sac, seen = make(), tf.zeros([4000, 3])
  soft_parts.fix([sac.actor], [1, 1, -99, -99])
  quartiles = np.quantile(sac.act(seen, None, KEY)[0], [0.25, 0.5, 0.75])
  np.testing.assert_allclose(quartiles, [1, 2, 3], atol=0.1)
  np.testing.assert_allclose(sac.act(seen, None, None)[0], 2 + 2 * math.tanh(1), rtol=1e-5)
  np.testing.assert_allclose(sac.act(seen, None, KEY, step=1)[0], 2 + 2 * math.tanh(1), atol=0.05)


def test_a_fixed_temperature_has_no_objective():
  sac = make(learn_alpha=False)
  assert list(sac.objectives()) == ["critic", "actor"]
  assert "temperature_loss" not in sac.loss(soft_parts.batch(SPEC, 1), soft_parts.Still(1))


@pytest.mark.parametrize(
  "name, value", [("discount", 2), ("polyak", 1), ("alpha", 0), ("return_steps", 0)]
)
def test_bad_settings_are_named(name, value):
  with pytest.raises(errors.InputError, match=f"SAC.{name}"):
    make(**{name: value})


def test_it_learns_from_files_alone_only_if_that_is_allowed(tmp_path):
  data = harness.write_linear(tmp_path / "data", 12)
  settings = "Run.algorithm = @SAC", "SAC.discount = 0.0", "Optimizer.learning_rate = 0.03"
  quick = "import trainer.algorithms.sac", "Run.steps_per_epoch = 40", "Run.jit = False"
  run_dir = tmp_path / "run"
  arguments = *quick, *harness.IMITATION, *settings, harness.paths(data)
  with pytest.raises(errors.InputError, match=r"gin/iql\.gin"):
    harness.run(run_dir, *arguments)
  last = harness.train(run_dir, *arguments, "Records.allow_extrapolation = True")
  assert last["metrics"]["validation/q"] == pytest.approx(1, abs=0.1)  # Every reward is 1.
  assert last["metrics"]["validation/td_error"] < 0.1


def test_a_released_run_from_files_is_not_refused(tmp_path, monkeypatch):
  monkeypatch.chdir(runs.ROOT)
  monkeypatch.setattr(trainer.Imitation, "needs_exploration", True)  # It stands in for SAC.
  run_dir = shutil.copytree(runs.ROOT / "tests/fixtures/records_run_v1", tmp_path / "run")
  more = "Run.epochs = 2", "Run.eager = True"
  assert harness.train(run_dir, str(run_dir / "config.gin"), *more)["epochs"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_it_swings_the_pendulum_up(tmp_path, seed):
  row = runs.train(tmp_path, "gin/sac_pendulum.gin", f"Run.seed = {seed}")["metrics"]
  assert row["train/environment_steps"] <= 15_000 and row["eval/return_mean"] >= -200
