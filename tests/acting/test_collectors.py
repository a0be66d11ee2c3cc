"""Stepping half of the environments while the policy computes for the other half."""

import threading

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import harness
from trainer import config, errors
from trainer.acting import collectors
from trainer.cli import dry_run
from trainer.envs.gym import Gym
from trainer.graph import keys
from trainer.learner.runtime import Runtime
from trainer.stage import Stage

KEY = keys.at(1, 0)
RUN = "gin/ppo_memory.gin", "gin/debug.gin", "Run.jit = False", "OnPolicy.num_envs = 5"
OVERLAP = "Acting.overlap = True"


class Balancer(trainer.Algorithm):
  """Pushes the cart under the pole, counts each episode's steps, and draws a number."""

  def __init__(self, hook=None):
    self.hook = hook

  def initial_state(self):
    return np.int32(0)

  def act(self, observation, state, key):
    if self.hook:
      tf.numpy_function(self.hook, [], [])
    drawn = tf.random.stateless_uniform(tf.shape(state), key)
    return tf.cast(observation[:, 2] > 0, tf.int32), state + 1, {"drawn": drawn}

  def loss(self, batch, context):
    return {}


def started(kind, runtime, algorithm=None, **gym):
  collector = kind(Stage(Gym(**gym)), algorithm or Balancer(), runtime, range(3, 8), 30)
  collector.start()
  return collector


@pytest.mark.parametrize("runtime", [{}, {"jit": False}, {"eager": True}], ids=str)
def test_only_the_draws_change_and_either_kind_goes_on_from_the_others_episodes(runtime):
  kinds = collectors.HostCollector, collectors.OverlappingCollector
  pair = [started(kind, Runtime(**runtime)) for kind in kinds]
  for _ in range(2):
    plain, halves = (collector.collect(KEY) for collector in pair)
    assert len(np.unique(halves.pop("extra/drawn"))) == plain.pop("extra/drawn").size
    np.testing.assert_equal(halves, plain)
    saved = [collector.save() for collector in reversed(pair)]
    pair = [started(kind, Runtime(**runtime)) for kind in kinds]
    for collector, arrays in zip(pair, saved, strict=True):
      # As the rows of a run in which another worker has environments 0 to 2.
      others = {"acting/first/0": np.ones(3, bool), "acting/memory/0": np.zeros(3, np.int32)}
      collector.restore(arrays | others)
  assert plain["first"].any() and plain["extra/state"][:, 0].any()


def test_one_half_steps_while_the_policy_computes_for_the_other():
  both, calls, steps = threading.Barrier(2, timeout=60), [], []

  def meet(log, turn):
    log.append(both.wait() if len(log) == turn else None)

  class Meeting(gymnasium.Wrapper):
    def step(self, action):
      meet(steps, turn=2)  # The second half's first step.
      return super().step(action)

  policy = Balancer(lambda: meet(calls, turn=2))  # The first half's second action.
  collector = started(
    collectors.OverlappingCollector, Runtime(jit=False), policy, wrappers=[Meeting]
  )
  steps.clear()
  collector.collect(KEY)
  assert {calls[2], steps[2]} == {0, 1}


def test_an_error_of_the_policy_is_raised():
  policy = Balancer(([None] * 4).pop)  # Its fifth call fails.
  collector = started(collectors.OverlappingCollector, Runtime(jit=False), policy)
  with pytest.raises(tf.errors.OpError, match="IndexError"):
    collector.collect(KEY)


def test_a_stopped_run_resumes_exactly(tmp_path):
  arguments = *RUN, OVERLAP, "Gym.processes = 1"
  harness.train(tmp_path / "whole", *arguments)
  task = harness.stopping_task("collect", 8)  # Between the turns of two halves.
  assert harness.run(tmp_path / "cut", *arguments, task=task) == errors.EXIT_PREEMPTED
  harness.train(tmp_path / "cut", *arguments)
  harness.assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize(
  "arguments",
  [
    (*RUN, "OnPolicy.num_envs = 1"),
    (*RUN, "OnPolicy.num_envs = 2", "Gym.exclusive = True", "Gym.processes = 1"),
    ("gin/ppo_cartpole.gin", "Run.jit = False"),
  ],
  ids=["one", "exclusive", "in the graph"],
)
def test_it_is_refused_where_it_cannot_work(tmp_path, arguments):
  with pytest.raises(trainer.InputError, match=r"Acting\.overlap"):
    harness.run(tmp_path, *arguments, OVERLAP)


def test_a_dry_run_knows_how_many_environments_each_actor_has():
  configuration = config.Config(RUN[:2], (*RUN[2:], OVERLAP))
  assert "actor:1" in dry_run.describe(configuration, 1, 2, False)
  with pytest.raises(trainer.InputError, match=r"Acting\.overlap"):
    dry_run.describe(configuration, 1, 3, False)
