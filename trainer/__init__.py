"""Lockstep: a trainer for learning from rollouts on one to many machines."""

import importlib
import os
from typing import Any

# TF-Agents imports only if `tf.keras` is Keras 2. Our networks use `import keras`, which stays
# Keras 3.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Or each process takes nearly all the memory of every GPU that it sees.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# The public API, each name with its module. They load on first use, since most import TensorFlow.
_PUBLIC = {
  "train": "run.api",
  "TrainingRun": "run.api",
  "load": "run.loading",
  "Agent": "agent",
  "Algorithm": "algorithm",
  "Context": "algorithm",
  "Loss": "algorithm",
  "Metric": "algorithm",
  "Priority": "algorithm",
  "AlgorithmWrapper": "wrapper",
  "Batch": "data.batch",
  "Field": "data.specs",
  "Spec": "data.specs",
  "Dataset": "data.format",
  "RolloutWriter": "data.writer",
  "Policy": "networks.policy",
  "Inputs": "networks.inputs",
  "Encoder": "networks.encoders",
  "MLP": "networks.encoders",
  "ConvNet": "networks.encoders",
  "Head": "networks.heads",
  "ObservationEncoder": "networks.actor_critic",
  "Critics": "networks.actor_critic",
  "ActionBox": "networks.actor_critic",
  "InGraph": "envs.graph",
  "Imitation": "algorithms.imitation",
  "A2C": "algorithms.policy_gradient",
  "PPO": "algorithms.policy_gradient",
  "REINFORCE": "algorithms.policy_gradient",
  "VTrace": "algorithms.policy_gradient",
  "SAC": "algorithms.sac",
  "IQL": "algorithms.iql",
  "Collector": "stage",
  "Judge": "stage",
  "Review": "stage",
  "Stage": "stage",
  "Trial": "stage",
  "Tally": "tally",
  "Game": "games.base",
  "PythonGame": "games.python",
  "PublicGame": "games.public_tree",
  "Exact": "games.exact",
  "Session": "session",
  "SeatPolicy": "networks.seats",
  "SeatNetwork": "networks.seats",
  "fixed_on_resume": "config",
  "changes_scores": "config",
  "keeps_scores": "config",
  "InputError": "errors",
}
__all__ = list(_PUBLIC)


def __dir__() -> list[str]:
  return __all__  # For tab completion.


def __getattr__(name: str) -> Any:
  if name not in _PUBLIC:
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
  return getattr(importlib.import_module(f"trainer.{_PUBLIC[name]}"), name)
