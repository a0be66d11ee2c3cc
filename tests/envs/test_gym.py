import subprocess
import sys

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.envs import toys
from trainer import config, errors
from trainer.envs import episodes, gym, wrappers


@pytest.mark.parametrize("processes", [0, 2])
def test_no_transition_joins_two_episodes_or_holds_an_ignored_action(processes):
  actions = np.random.default_rng(0).choice(3, (60, 4), p=[0.45, 0.1, 0.45])
  ends = set()
  with gym.Gym(toys.COUNTER, info_keys=["deep/second"], processes=processes).open(
    range(4), 0
  ) as batch:
    for action in actions:
      before = batch.observation["observation"]
      step = batch.step({"action": action})
      count = before[:, 1] + 1
      expected = np.stack([before[:, 0], count, action], axis=1)
      np.testing.assert_array_equal(step.next_observation["observation"], expected)
      np.testing.assert_array_equal(step.reward, count, strict=True)
      np.testing.assert_array_equal(step.terminated, action == 1, strict=True)
      np.testing.assert_array_equal(step.truncated, count == 5, strict=True)
      np.testing.assert_array_equal(step.info["deep/second"], np.where(count == 2, 7, np.nan))
      ended, after = step.terminated | step.truncated, batch.observation["observation"]
      np.testing.assert_array_equal(after[~ended], expected[~ended])
      assert (after[ended, 1:] == [0, -1]).all() and (after[ended, 0] != before[ended, 0]).all()
      ends |= set(zip(step.terminated, step.truncated, strict=True))
  assert {(True, False), (False, True)} <= ends


def test_cartpole_is_gymnasiums_own_with_each_episode_seeded():
  actions = np.random.default_rng(0).integers(2, size=(100, 3))
  theirs, episode = gymnasium.make("CartPole-v1"), 0
  expected, _ = theirs.reset(seed=episodes.episode_seed(7, 11, 0))
  with gym.Gym().open(range(10, 13), 7) as batch:
    for action in actions:
      np.testing.assert_allclose(batch.observation["observation"][1], expected, atol=1e-6)
      step = batch.step({"action": action})
      expected, _, terminated, _, _ = theirs.step(action[1])
      assert step.terminated[1] == terminated
      if terminated:
        episode += 1
        expected, _ = theirs.reset(seed=episodes.episode_seed(7, 11, episode))
  assert episode >= 2


@pytest.mark.parametrize(
  "wrap", [np.atleast_1d, np.atleast_2d, lambda x: [x], lambda x: np.array([x]) if x else x]
)
def test_a_reward_or_flag_may_be_an_array_of_one(wrap):
  class Boxed(toys.Counter):
    def step(self, action):
      observation, _, terminated, truncated, _ = super().step(action)
      return observation, wrap(action / 2), wrap(terminated), wrap(truncated), None

  step = gym.Gym(factory=Boxed).open(range(3), 0).step(toys.act(0, 1, 2))
  np.testing.assert_array_equal(step.reward, np.float32([0, 0.5, 1]), strict=True)
  np.testing.assert_array_equal(step.terminated, [False, True, False], strict=True)
  np.testing.assert_array_equal(step.truncated, [False] * 3, strict=True)


@pytest.mark.parametrize(
  ("fault", "cause"),
  [
    ("raise", r"RuntimeError: the wheels came off \(.*toys.py, line \d+\)"),
    ("shape", r"observation has shape \(2,\), but its space has \(3,\)"),
    ("nan", "observation holds a NaN"),
    ("nan reward", "reward holds a NaN"),
    ("array reward", r"reward has shape \(2,\)"),
    ("four values", r"step must return \(observation, reward, terminated, truncated, info\)"),
  ],
)
def test_a_fault_names_the_environment_its_id_and_the_cause(fault, cause):
  with gym.Gym(factory=toys.Faulty, kwargs={"fault": fault}).open(range(8, 11), 0) as batch:
    batch.step(toys.act(0, 0, 0))
    message = rf"Faulty failed \(environment 9, at step 2 of episode 0\): {cause}"
    with pytest.raises(errors.LockstepError, match=message) as caught:
      batch.step(toys.act(0, 2, 0))
  assert caught.value.exit_status == errors.EXIT_FAILED


def test_a_nan_from_the_policy_is_not_blamed_on_the_environment_alone():
  batch = gym.Gym("Pendulum-v1").open(range(2), 0)
  with pytest.raises(errors.LockstepError, match=r"environment 1.*NaN action"):
    batch.step({"action": np.array([[0.0], [np.nan]], np.float32)})


def test_an_info_key_must_name_a_number():
  batch = gym.Gym(factory=toys.Counter, info_keys=["text"]).open(range(1), 0)
  with pytest.raises(errors.LockstepError, match=r"info\['text'\]"):
    batch.step(toys.act(0))


def needs_an_extra():
  raise gymnasium.error.DependencyNotInstalled("Box2D is not installed")


@pytest.mark.parametrize(
  ("settings", "message"),
  [
    ({"id": "CartPol-v1"}, r"Gym.id = 'CartPol-v1'.*CartPole.*module:Name-v0"),
    ({"id": "no_such_module:A-v0"}, r"Gym.id = 'no_such_module:A-v0'"),
    ({"id": "not an id"}, "Gym.id = 'not an id'"),
    ({"id": 3}, "Gym.id"),
    ({"kwargs": {"gravty": 1}}, "Gym.kwargs = {'gravty': 1}"),
    ({"kwargs": [1]}, "Gym.kwargs"),
    ({"factory": needs_an_extra}, "Gym.factory = @needs_an_extra.*Box2D"),
    ({"factory": dict}, "Gym.factory.*dict.*gymnasium.Env"),
    ({"factory": "make"}, "Gym.factory"),
    ({"factory": toys.Counter, "id": "Acrobot-v1"}, "Gym.factory.*Gym.id"),
    ({"factory": lambda: toys.Echo(spaces.Text(3), spaces.Discrete(2))}, "observation.*Text.*Box"),
    ({"wrappers": wrappers.FrameStack()}, "Gym.wrappers"),
    ({"wrappers": [wrappers.FrameStack]}, r"Gym.wrappers\[0\].*@FrameStack\(\)"),
    ({"info_keys": "lives"}, "Gym.info_keys"),
    ({"processes": -1}, "Gym.processes"),
    ({"timeout_seconds": 0}, "Gym.timeout_seconds"),
  ],
)
def test_a_bad_setting_is_named(settings, message):
  with pytest.raises(errors.InputError, match=message):
    gym.Gym(**settings)


def test_metadata_has_the_id_only_if_that_rebuilds_the_environment():
  assert gym.Gym("Acrobot-v1").metadata == {"gym_id": "Acrobot-v1"}
  assert gym.Gym(toys.COUNTER).metadata == {"gym_id": toys.COUNTER}
  assert gym.Gym("Counter-v0").metadata == {}
  assert gym.Gym(kwargs={"max_episode_steps": 9}).metadata == {}
  assert gym.Gym(wrappers=[wrappers.ActionRepeat(2)]).metadata == {}
  assert gym.Gym(factory=toys.Counter).metadata == {}


def test_kwargs_from_gin_reach_the_environment():
  gin.parse_config("Gym.kwargs = {'max_episode_steps': 2}")
  with gym.Gym().open(range(1), 0) as batch:
    assert [batch.step(toys.act(0)).truncated[0] for _ in range(4)] == [False, True, False, True]


def test_a_stored_config_with_a_retired_setting_still_loads():
  stored = config.Config(
    params=("Gym.vectorize = True", "Run.serial_jit = True", "Gym.processes = 0")
  )
  assert stored.literals() == {"Gym.processes": "0"}


def test_rendering_draws_the_first_environment():
  with gym.Gym().open(range(2), 0, render=True) as batch:
    frame = batch.render()
  assert frame.shape == (400, 600, 3) and frame.dtype == np.uint8 and frame.std() > 0
  with pytest.raises(errors.InputError, match="render_mode"):
    gym.Gym(factory=toys.Counter).open(range(1), 0, render=True)


def test_recall_pays_only_for_remembering():
  env = gym.Gym("trainer.envs.recall:Recall-v0", info_keys=["correct"])
  with env.open(range(200), 0) as batch:
    cues = batch.observation["observation/cue"].argmax(1)
    for _ in range(3):
      assert not batch.step({"action": cues}).reward.any()
      assert not batch.observation["observation/cue"].any()
    step = batch.step({"action": np.where(np.arange(200) < 100, cues, 0)})
  assert step.terminated.all() and step.reward[:100].all()
  assert step.reward[100:].mean() == pytest.approx(0.25, abs=0.1)
  np.testing.assert_array_equal(step.info["correct"], step.reward)


def test_the_host_modules_do_without_tensorflow():
  code = "import sys; from trainer.envs import gym, recall, tfagents, wrappers; print(*sys.modules)"
  modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
  assert "gymnasium" in modules and "tensorflow" not in modules


def test_a_class_that_gin_wrapped_can_be_rendered():
  class Blank(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
      self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
      return 0, {}

    def render(self):
      return np.zeros([2, 2, 3], np.uint8)

  factory = gin.external_configurable(Blank, "FilmedBlank")
  with gym.Gym(factory=factory).open(range(1), 0, render=True) as batch:
    assert batch.render().shape == (2, 2, 3)
