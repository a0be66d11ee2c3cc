"""Small environments for the tests. Subprocesses import this, so it must not load TensorFlow."""

import os
import sys
import time

import gin
import gymnasium
import numpy as np
from gymnasium import spaces


@gin.configurable
class Counter(gymnasium.Env):
  """Observes [a number drawn at the reset, steps taken, last action], and pays the step's number.

  Action 1 terminates the episode, and `limit` steps cut it short. It reuses its observation array.
  """

  observation_space = spaces.Box(-np.inf, np.inf, (3,))
  action_space = spaces.Discrete(3)

  def __init__(self, limit=5):
    self.limit, self.now = limit, np.zeros(3, np.float32)

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.now[:] = self.np_random.random(), 0, -1
    return self.now, {}

  def step(self, action):
    self.now[1:] = self.now[1] + 1, action
    info = {"tensorflow": "tensorflow" in sys.modules, "pid": os.getpid(), "text": "words"}
    if self.now[1] == 2:
      info["deep"] = {"second": 7}
    return self.now, self.now[1], action == 1, self.now[1] >= self.limit, info


class Forgetful(Counter):
  """Ignores its seed."""

  def reset(self, *, seed=None, options=None):
    return super().reset(seed=int.from_bytes(os.urandom(4)))


class Faulty(Counter):
  """Goes wrong in the chosen way when it is given action 2."""

  def __init__(self, fault):
    super().__init__()
    self.fault = fault

  def step(self, action):
    observation, reward, *rest = super().step(action)
    match action == 2 and self.fault:
      case "raise":
        raise RuntimeError("the wheels came off")
      case "shape":
        observation = observation[:2]
      case "nan":
        observation = observation * np.nan
      case "nan reward":
        reward = np.nan
      case "array reward":
        reward = np.ones(2)
      case "four values":
        return observation, reward, False, {}
      case "exit":
        os._exit(3)
      case "hang":
        print("hanging", flush=True)
        time.sleep(600)
    return observation, reward, *rest


class Echo(gymnasium.Env):
  """Has any spaces, always returns the same observation and info, and lists the actions taken."""

  def __init__(self, observation_space, action_space, observation=None, info=None, taken=None):
    self.observation_space, self.action_space = observation_space, action_space
    self.observation = observation_space.sample() if observation is None else observation
    self.info, self.taken = info or {}, [] if taken is None else taken

  def reset(self, *, seed=None, options=None):
    return self.observation, self.info

  def step(self, action):
    assert self.action_space.contains(action), action
    self.taken.append(action)
    return self.observation, 0.0, False, False, self.info


class Counters(gymnasium.vector.VectorEnv):
  """A vector `Counter` that resets on the step after the end, with a flaw if one is chosen."""

  def __init__(self, num_envs, flaw=None):
    mode = gymnasium.vector.AutoresetMode
    self.metadata = {"autoreset_mode": mode.SAME_STEP if flaw == "same step" else mode.NEXT_STEP}
    self.num_envs, self.flaw = num_envs, flaw
    self.single_observation_space = Counter.observation_space
    self.single_action_space = Counter.action_space

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.now = np.zeros((self.num_envs, 3), np.float32)
    self.now[:, 0], self.now[:, 2] = self.np_random.random(self.num_envs), -1
    self.ended, self.hidden = np.zeros(self.num_envs, bool), [0]
    return self.now, {}

  def step(self, action):
    self.now[:, 1] += 1
    self.now[:, 2] = action
    self.now[self.ended] = 0.5, 0, -1
    self.hidden[0] += 1
    extra = {"noise": self.np_random.random(self.num_envs), "list": self.hidden[0]}
    steps = self.now[:, 1]
    terminated, truncated = (action == 1) & ~self.ended, steps >= 5
    self.ended = terminated | truncated
    info = {"deep": {"second": np.full(self.num_envs, 7), "_second": steps == 2}}
    return self.now, steps + extra.get(self.flaw, 0), terminated, truncated, info


@gin.register
def make_counter(limit=5):
  return Counter(limit)


gin.external_configurable(gymnasium.wrappers.ClipReward, "ClipReward", module="toys")
gymnasium.register(
  "Counter-v0", lambda flaw=None: Counter(), vector_entry_point=f"{__name__}:Counters"
)
COUNTER = f"{__name__}:Counter-v0"


def act(*actions):
  return {"action": np.array(actions, np.int32)}


def play(batch, actions):
  """Takes [T, E, ...] actions, and returns all that came back as one [T, E, N] array."""
  rows = []
  for action in actions:
    step = batch.step({"action": action})
    parts = [*step.next_observation.values(), *step[1:4], *batch.observation.values()]
    rows.append(np.concatenate([part.reshape(len(action), -1) for part in parts], axis=1))
  return np.array(rows)
