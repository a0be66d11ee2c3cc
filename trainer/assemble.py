"""Makes the parts that Gin names, for training and for the commands that use a finished run."""

import importlib

import gymnasium
import keras
import tensorflow as tf

from trainer import config, keys
from trainer.acting import actor
from trainer.acting.evaluation import Evaluation, Player
from trainer.algorithm import Algorithm
from trainer.cluster.task import Task
from trainer.data.specs import Spec
from trainer.envs import gym
from trainer.envs.base import Environment
from trainer.loop import variables
from trainer.loop.checkpoint import Checkpoint
from trainer.loop.runtime import Runtime
from trainer.loop.settings import Run
from trainer.loop.source import Setup, Source

# Importing these registers their names with Gin, so that no config has to.
for _module in (
  "acting.off_policy",
  "acting.on_policy",
  "algorithms.imitation",
  "algorithms.policy_gradient",
  "envs.classic",
  "envs.tfagents",
  "envs.wrappers",
  "loop.records",
  "loop.saver",
  "loop.stopping",
):
  importlib.import_module(f"trainer.{_module}")


def source(setup: Setup) -> Source:
  made = setup.run.source(setup)
  rule = "must make a source, as @Records, @OnPolicy and @OffPolicy do"
  config.require(isinstance(made, Source), "Run.source", type(made).__name__, rule)
  return made


def algorithm(run: Run, spec: Spec) -> Algorithm:
  """A new algorithm, whose weights follow from the seed."""
  keras.config.set_dtype_policy(run.precision)
  keras.utils.set_random_seed(keys.digest(run.seed, "weights"))
  made = run.algorithm(spec)
  rule = "must make a subclass of trainer.Algorithm"
  config.require(isinstance(made, Algorithm), "Run.algorithm", type(made).__name__, rule)
  if made.can_act:  # This builds any layers that acting needs and that are still lazy.
    actor.Actor(made, spec, Runtime(tf.distribute.get_strategy(), False, run.eager), count=1)
  return made


def trained(run: Run, saved: Checkpoint) -> Algorithm:
  """An algorithm with a checkpoint's weights, ready to act."""
  made = algorithm(run, saved.spec)
  rule = "has no `policy` or `act` method, so it cannot act"
  config.require(made.can_act, "Run.algorithm", type(made).__name__, rule)
  variables.write(variables.named(made), saved.variables(), saved.path)
  return made


def player(
  run: Run,
  spec: Spec,
  agent: Algorithm,
  runtime: Runtime,
  task: Task,
  settings: Evaluation | None = None,
) -> Player | None:
  """What evaluates the algorithm, unless evaluation is off or has nowhere to happen."""
  settings = settings or Evaluation()
  environment = settings.environment or run.environment
  # Only a registered id is taken from data, since one such as "module:Name" would import code.
  if not environment and str(spec.metadata.get("gym_id")) in gymnasium.registry:
    environment = gym.Gym(id=spec.metadata["gym_id"])
  if not (environment and settings.episodes and agent.can_act):
    return None
  rule = "must be an environment, such as @Gym() with its brackets"
  config.require(isinstance(environment, Environment), "Evaluation.environment", environment, rule)
  return Player(
    settings, environment, agent, spec, runtime, task, keys.digest(run.seed, "evaluate")
  )
