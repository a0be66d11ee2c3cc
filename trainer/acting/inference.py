"""A compiled policy, called from Python at every step of an environment."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.algorithm import Algorithm
from trainer.data import specs
from trainer.data.batch import STATE
from trainer.data.specs import Arrays, Tensors
from trainer.learner import calls
from trainer.learner.runtime import Runtime
from trainer.rundir.actions import MEMORY, FlatPolicy


def step_function(policy: FlatPolicy, records_state: bool) -> Callable[[Tensors, Any], Tensors]:
  """Graph code from `observation`, `first` and `memory` to `action`, `extra` and `memory`."""

  def step(inputs: Tensors, key: Any) -> Tensors:
    state = policy.restarted(inputs, inputs.get("first"))
    observation = {path: inputs[path] for path in policy.observation}
    action, after, extra = policy(observation, state, key)
    if records_state:
      extra |= {STATE + path.removeprefix(MEMORY): value for path, value in state.items()}
    return action | extra | after

  return step


class CompiledPolicy:
  """Acts for a fixed number of environments, and keeps their acting state.

  Attributes:
    outputs: stand-ins for the [count, ...] action and extras that a call returns.
    state: [count, ...] by path, as the last call left it.
  """

  def __init__(
    self,
    algorithm: Algorithm,
    spec: specs.Spec,
    runtime: Runtime,
    count: int,
    greedy: bool = False,
    environment: specs.Fields | None = None,
  ):
    policy = FlatPolicy(algorithm, spec, environment)
    step = step_function(policy, algorithm.records_state)
    self.state = policy.start(count)
    signature = {
      p: tf.TensorSpec([count, *f.shape], f.dtype) for p, f in policy.observation.items()
    }
    if self.state:
      signature["first"] = tf.TensorSpec([count], tf.bool)
      signature |= {p: tf.TensorSpec(v.shape, v.dtype) for p, v in self.state.items()}
    signature["key"] = tf.TensorSpec([2], tf.int32)
    self._names = list(signature)

    def act(*values: tf.Tensor) -> Tensors:
      inputs = dict(zip(signature, values, strict=True))
      return step(inputs, None if greedy else inputs["key"])

    self._call, outputs = runtime.lean_function(act, list(signature.values()))
    self._results: Tensors = {}
    self.outputs = {path: value for path, value in outputs.items() if path not in self.state}

  def __call__(self, observation: Mapping[str, np.ndarray], first: np.ndarray, key: Any) -> Arrays:
    """Returns the action and the extras. The state begins again where `first` is set."""
    self.begin(observation, first, key)
    return self.finish()

  def begin(
    self,
    observation: Mapping[str, np.ndarray],
    first: np.ndarray,
    key: Any,
    background: calls.Background | None = None,
  ) -> None:
    """The first half of a call. With a `background`, it returns while the policy computes."""
    inputs = {**observation, **self.state, "first": first, "key": key}
    arrays = [inputs[name] for name in self._names]
    # The first call compiles, under options that last only until it returns.
    if background and self._results:
      self._results = background.call(self._call, arrays)
    else:
      self._results = self._call(arrays)

  def finish(self) -> Arrays:
    outputs = {path: value._numpy() for path, value in self._results.items()}
    self.state = {path: outputs.pop(path) for path in self.state}
    return outputs
