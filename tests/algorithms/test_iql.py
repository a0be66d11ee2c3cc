import json
import math

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import harness, soft_parts
from tools import offline, runs
from trainer import errors
from trainer.algorithms.iql import IQL
from trainer.data import specs, statistics

BOX = specs.Field((2,), low=(0, 0), high=(4, 4))
SMALL = "gin/iql.gin", "MLP.hidden = (32,)", "Run.batch_size = 64", "Run.jit = False"


def make(rewards=(1.0, -7.0), fields=None, **settings):
  gin.bind_parameter("MLP.hidden", (4,))
  fields = {"observation": specs.Field((3,)), "action": BOX} if fields is None else fields
  return IQL(specs.Spec(fields, {"reward": statistics.measure(np.array(rewards))}), **settings)


def values_of(iql, batch, jit=False):
  def values():
    terms = iql.loss(batch, soft_parts.Still(len(batch.weight)))
    weights = {f"{n}/weights": t.weights for n, t in terms.items() if t.weights is not None}
    return {name: term.values for name, term in terms.items()} | weights

  found = tf.function(values, jit_compile=True, autograph=False)() if jit else values()
  return {name: value.numpy()[:, 0] for name, value in found.items()}


@pytest.mark.parametrize("jit", [False, True])
def test_the_losses_by_hand(jit):
  gin.bind_parameter("Head.squash", False)
  iql = make(discount=0.5, expectile=0.8, inverse_temperature=2.0, max_weight=20.0)
  iql.policy.head.parts["action"].mean.dense.kernel.assign(tf.zeros([4, 2]))
  soft_parts.fix(iql.critics.online, 1, 2)
  soft_parts.fix(iql.critics.targets, 6, 4)
  # The rewards' root mean square is sqrt((1 + 49) / 2) = 5, so these become 1 and 3.
  steps = {
    "reward": [[5.0], [15.0]],
    "terminated": [[False], [True]],
    "truncated": [[True], [False]],
  }
  batch = soft_parts.batch(iql.spec, 2, action=[[[2.0, 2.0]], [[4.0, 2.0]]], **steps)
  # The policy has a mean of 2 and a standard deviation of 2.
  surprise = math.log(2 * math.pi * 4) + np.array([0, 0.5])
  # With min(6, 4) as Q: V, its loss, and the weight, of which exp(2 * 2) = 55 is over the limit.
  for value, value_loss, weight in [(3, 0.8, math.e**2), (2, 0.8 * 4, 20), (5, 0.2, math.e**-2)]:
    soft_parts.fix(iql.value.online, value)
    found, target = values_of(iql, batch, jit), np.array([1 + 0.5 * value, 3])
    for name, expected in {
      "value_loss": value_loss,
      "critic_loss": (1 - target) ** 2 + (2 - target) ** 2,
      "actor_loss": weight * surprise,
    }.items():
      np.testing.assert_allclose(found[name], expected, rtol=1e-5, err_msg=name)


def test_a_given_reward_scale_is_used_as_it_is():
  iql = make(reward_scale=2.0)
  assert values_of(iql, soft_parts.batch(iql.spec, 1, reward=[[3.0]]))["td_error"] == [6]


@pytest.mark.parametrize("jit", [False, True])
def test_masks_and_mixed_actions(jit):
  fields = {
    "observation/state": specs.Field((3,)),
    "observation/action_mask/gear": specs.Field((3,), "bool"),
    "action/gear": specs.Field((), "int32", classes=(3,)),
    "action/steer": BOX,
  }
  iql = make(fields=fields)
  masks = {"observation__action_mask__gear": [[[True, False, True]]] * 2}
  batch = soft_parts.batch(iql.spec, 2, action__gear=[[2], [1]], **masks)
  assert iql._action(batch.action)["action"][0, 0].numpy().tolist() == [-1, -1, 0, 0, 1]
  found = values_of(iql, batch, jit)
  assert found["actor_loss/weights"].tolist() == found["value_loss/weights"].tolist() == [1, 0]
  assert "critic_loss/weights" not in found and all(np.isfinite(v).all() for v in found.values())


def test_targets_start_as_copies_and_then_lag():
  iql = make(polyak=0.9)
  soft_parts.fix(iql.critics.online, 10, 20)
  iql.begin_run()
  soft_parts.fix(iql.critics.online, 0, 0)
  iql.after_update(soft_parts.Still(1))
  assert [float(t.output.bias[0]) for t in iql.critics.targets] == pytest.approx([9, 18])


@pytest.mark.parametrize(
  "name, value", [("expectile", 1), ("polyak", 1), ("max_weight", 0), ("reward_scale", 0)]
)
def test_bad_settings_are_named(name, value):
  with pytest.raises(errors.InputError, match=f"IQL.{name}"):
    make(**{name: value})


def test_a_recurrent_policy_is_refused():
  gin.bind_parameter("Policy.memory", 4)
  with pytest.raises(errors.InputError, match=r"Policy\.memory"):
    make()


def test_data_without_rewards_is_refused(tmp_path):
  (tmp_path / "log.csv").write_text("episode,obs_0,action_0\n0,1.5,0.5\n0,2.5,1.5\n1,0.5,0.1\n")
  cache = f"Records.cache_dir = {str(tmp_path / 'cache')!r}"
  with pytest.raises(errors.InputError, match=r"Records\.field_map"):
    harness.run(tmp_path / "run", *SMALL, harness.paths(tmp_path / "log.csv"), cache)


def test_one_dataset_without_rewards_is_refused_among_others(tmp_path):
  for name, reward in ("paid", [1.0, 0.0]), ("unpaid", None):
    with trainer.RolloutWriter(tmp_path / name) as writer:
      writer.add_episode(np.float32([[0], [1], [2]]), np.float32([[0], [1]]), reward)
  paths = [str(tmp_path / "paid"), str(tmp_path / "unpaid")]
  for given in paths, [{"paths": path} for path in paths]:
    with pytest.raises(errors.InputError, match=r"unpaid.*Records\.allow_zero_rewards"):
      harness.run(
        tmp_path / "run", *SMALL, f"Records.paths = {given!r}", "Records.validation_share = 0"
      )


@gin.configurable
class Corridor(gymnasium.Env):
  """Three doors in a row. A positive action opens one, and any other ends the episode.

  Giving up pays 0.1, and the last door pays 1.
  """

  observation_space = gymnasium.spaces.Discrete(4)

  def __init__(self, discrete=True):
    self.action_space = gymnasium.spaces.Discrete(2) if discrete else gymnasium.spaces.Box(-1, 1)

  def reset(self, *, seed=None, options=None):
    self.door = 0
    return self.door, {}

  def step(self, action):
    if np.ravel(action)[0] <= 0:
      return self.door, 0.1, True, False, {}
    self.door += 1
    return self.door, float(self.door == 3), self.door == 3, False, {}


def write_fragments(path, discrete):
  """Single steps, most of which give up. No episode gets from the first door to the last."""
  action = (
    specs.Field((), "int32", classes=(2,)) if discrete else specs.Field((1,), low=(-1,), high=(1,))
  )
  fields = {"observation": specs.Field((), "int32", classes=(4,)), "action": action}
  env = Corridor(discrete)
  with trainer.RolloutWriter(path, fields) as writer:
    for number in range(90):
      env.door = door = number % 3
      opens = number // 3 % 3 == 0
      taken = int(opens) if discrete else [0.5 if opens else -0.5]
      after, reward, terminated, _, _ = env.step(taken)
      writer.add_episode([door, after], [taken], [reward], terminated=terminated)
  return path


@pytest.mark.parametrize("discrete", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_stitches_fragments_together_where_cloning_gives_up(tmp_path, discrete):
  data = write_fragments(tmp_path / "data", discrete)
  common = (
    *(harness.paths(data), "Run.epochs = 1", "Run.steps_per_epoch = 250"),
    *(
      "Optimizer.learning_rate = 0.01",
      "Evaluation.episodes = 1",
      "import tests.algorithms.test_iql",
    ),
    *("Run.environment = @Gym()", "Gym.factory = @Corridor", f"Corridor.discrete = {discrete}"),
  )
  iql = harness.train(tmp_path / "iql", *SMALL, *common, "IQL.polyak = 0.9")
  clone = harness.train(tmp_path / "clone", "gin/imitation.gin", *SMALL[1:], *common)
  recorded = trainer.Dataset.open(data)
  assert recorded.reward_sum / recorded.episodes == pytest.approx((60 * 0.1 + 10) / 90)
  assert clone["metrics"]["eval/return_mean"] == pytest.approx(0.1)
  assert iql["metrics"]["eval/return_mean"] == iql["best_metrics"]["eval/return_mean"] == 1


def test_the_validation_loss_does_not_pick_the_exported_checkpoint(tmp_path):
  data = harness.write_linear(tmp_path / "data", 6)
  brief = "Run.epochs = 2", "Run.steps_per_epoch = 10", "actor/Optimizer.learning_rate = 10.0"
  result = harness.train(tmp_path / "run", *SMALL, harness.paths(data), *brief)
  losses = [row["validation/loss"] for row in runs.rows(tmp_path / "run")]
  assert min(losses) < losses[-1] and result["best_checkpoint"] is None
  exported = json.loads((tmp_path / "run/export/lockstep.json").read_text())["checkpoint"]
  assert int(exported.split("-")[1]) == 20


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_it_beats_its_data_and_cloning_on_half_cheetah(tmp_path):
  pytest.importorskip("mujoco")
  data, cloned, learned = (
    offline.score(method, "HalfCheetah-v5", tmp_path, seed=0)["return_mean"]
    for method in ("data", "imitation", "iql")
  )
  assert learned > max(data, cloned)
