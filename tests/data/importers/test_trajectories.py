import shutil

import numpy as np
import pytest

from trainer.data import specs
from trainer.errors import InputError


@pytest.fixture
def collect(tmp_path, monkeypatch):
  """Replays episodes through TF-Agents' own driver and writer, and returns the file."""
  pytest.importorskip("tf_agents")
  import tensorflow as tf
  from tf_agents.drivers import py_driver
  from tf_agents.environments import py_environment
  from tf_agents.policies import py_policy
  from tf_agents.specs import tensor_spec
  from tf_agents.trajectories import policy_step, time_step, trajectory
  from tf_agents.utils import example_encoding, example_encoding_dataset

  make_encoder = example_encoding._get_feature_encoder

  def make_encoder_on_numpy_2(*arguments):
    # It asks a NumPy scalar for `newbyteorder`, which since NumPy 2 only a dtype has.
    with monkeypatch.context() as patch:
      patch.setattr(tf.DType, "as_numpy_dtype", property(lambda d: lambda _: np.dtype(d.name)))
      return make_encoder(*arguments)

  monkeypatch.setattr(example_encoding, "_get_feature_encoder", make_encoder_on_numpy_2)

  def call(episodes, observation_spec, action_spec, transitions=False, **options):
    script, actions = [], []
    for observations, taken, rewards, terminated in episodes:
      end = time_step.termination if terminated else time_step.truncation
      script += [time_step.restart(observations[0])]
      script += map(time_step.transition, observations[1:-1], rewards)
      script += [end(observations[-1], rewards[-1])]
      actions += [*taken, taken[0]]  # The driver also asks for an action at the boundary.
    remaining, chosen = iter([*script, script[0]]), iter(actions)

    class Environment(py_environment.PyEnvironment):
      def observation_spec(self):
        return observation_spec

      def action_spec(self):
        return action_spec

      def _reset(self):
        return next(remaining)

      def _step(self, action):
        return next(remaining)

    class Policy(py_policy.PyPolicy):
      def _action(self, time_step, policy_state):
        return policy_step.PolicyStep(next(chosen))

    environment = Environment()
    policy = Policy(environment.time_step_spec(), action_spec)
    spec = policy.collect_data_spec
    if transitions:
      spec = trajectory.Transition(
        policy.time_step_spec, policy.policy_step_spec, policy.time_step_spec
      )
    path = tmp_path / "collected.tfrecord"
    observer = example_encoding_dataset.TFRecordObserver(
      str(path), tensor_spec.from_spec(spec), py_mode=True, **options
    )
    observers = ([], [observer]) if transitions else ([observer], [])
    driver = py_driver.PyDriver(environment, policy, *observers, max_episodes=len(episodes))
    driver.run(environment.reset())
    observer.close()
    return path

  return call


@pytest.mark.parametrize("transitions", [False, True])
def test_boundary_records_give_only_the_final_observation(collect, load, truth, check, transitions):
  from tf_agents.specs import ArraySpec, BoundedArraySpec

  episodes = [(e.observation, e.action, e.reward, e.terminated) for e in truth]
  action = BoundedArraySpec((2,), np.float32, -9, [9, 8])
  dataset = load(collect(episodes, ArraySpec((2, 3), np.float32), action, transitions))
  check(dataset)
  assert dataset.fields["action"] == specs.Field((2,), low=(-9, -9), high=(9, 8))


def test_nests_images_and_choices(collect, load, tmp_path):
  from tf_agents.specs import ArraySpec, BoundedArraySpec

  spec = {
    "rgb": ArraySpec((8, 8, 3), np.uint8),
    "arm": (BoundedArraySpec((1,), np.float32), ArraySpec((), np.float64)),
  }
  observations = [
    {"rgb": np.zeros((8, 8, 3), np.uint8), "arm": (np.float32([t]), np.float64(t / 3))}
    for t in range(3)
  ]
  episode = (observations, np.int32([2, 0]), np.float32([1, 2]), True)
  path = collect([episode], spec, BoundedArraySpec((), np.int32, 0, 2), compress_image=True)
  shutil.copy(path, tmp_path / "without_its_own_spec.tfrecord")
  dataset = load(tmp_path)
  assert dataset.episodes == 2
  assert dataset.fields["observation/rgb"] == specs.Field((8, 8, 3), "uint8", "image")
  assert dataset.fields["observation/arm/0"] == specs.Field((1,))
  assert dataset.fields["action"] == specs.Field((), "int32", classes=(3,))
  assert next(dataset.chunks())["observation/arm/1"].tolist() == [0, 1 / 3, 2 / 3]
  assert "observation/rgb" not in load(path, observation="arm").fields
  (tmp_path / "collected.tfrecord.spec").unlink()
  with pytest.raises(InputError, match=r"put back .*collected\.tfrecord\.spec"):
    load(path)


def test_kitchen_keeps_its_real_last_steps(shared_data, load):
  dataset = load(shared_data / "rlds" / "tf_agents_kitchen")
  assert [episode["steps"] for episode in dataset.read_episodes()] == [184, 185, 191, 195]
  assert (dataset.steps, dataset.reward_sum, dataset.terminated) == (755, 1268, 4)
  assert (dataset.fields["observation"].shape, dataset.fields["action"].shape) == ((60,), (9,))
