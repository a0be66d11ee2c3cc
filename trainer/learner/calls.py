"""Calls graph functions with little overhead, and has each compiled with options that suit it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, executor
from tensorflow.python.framework import ops

from trainer.system import xla_options

_DESCENT = "tree_descent"  # The name of the innermost loop of `search.tree`.
_ARRAYS = np.ndarray, np.generic, ops.EagerTensor


class DirectFunction:
  """A `tf.function` that is quick to call with arrays like those of its last call.

  TensorFlow takes about 0.2 ms to match each argument to a trace, which for a batch can be as long
  as several updates.
  """

  def __init__(self, function: Any):
    self._function = function
    self._signature: Any = None

  def __getattr__(self, name: str) -> Any:
    return getattr(self._function, name)

  def __call__(self, *args: Any, **kwargs: Any) -> Any:
    leaves = tf.nest.flatten(args)
    if kwargs or not tf.executing_eagerly() or not all(isinstance(x, _ARRAYS) for x in leaves):
      return self._function(*args, **kwargs)
    host = ops.EagerTensor(0, "").device
    tensors = [x if tf.is_tensor(x) else ops.EagerTensor(x, host) for x in leaves]
    signature = tf.nest.pack_sequence_as(args, [(x._shape_tuple(), x.dtype) for x in tensors])
    if signature != self._signature:
      self._concrete, self._signature = self._function.get_concrete_function(*args), signature
    return self._concrete._call_flat(tensors, self._concrete.captured_inputs)


class TunedFunction:
  """A function whose first call compiles it, with serial options if it has a tree search.

  Args:
    function: a `tf.function`, or whatever calls one.
    trace: gives the concrete function for a call's arguments.
  """

  def __init__(self, function: Callable[..., Any], trace: Callable[..., Any]):
    self._function, self._trace, self._is_compiled = function, trace, False

  def __getattr__(self, name: str) -> Any:
    return getattr(self._function, name)

  def __call__(self, *args: Any, **kwargs: Any) -> Any:
    if self._is_compiled or not tf.executing_eagerly():
      return self._function(*args, **kwargs)
    self._is_compiled = True
    if not any(_DESCENT in str(name) for name in self._trace(*args, **kwargs).graph._functions):
      return self._function(*args, **kwargs)
    xla_options.use(xla_options.SERIAL)
    try:
      return self._function(*args, **kwargs)
    finally:
      xla_options.use(xla_options.GENERAL)


class Background:
  """Runs graph functions in order on a thread of TensorFlow's, which does not wait for the GIL."""

  def __init__(self) -> None:
    self._queue = executor.new_executor(enable_async=True)
    weakref.finalize(self, self._queue.clear_error)  # Or an error would be printed again.

  def call(self, function: Callable[..., Any], *args: Any) -> Any:
    """Returns at once. Reading a result waits for it, or raises."""
    eager = context.context()
    before, eager.executor = eager.executor, self._queue
    try:
      return function(*args)
    finally:
      eager.executor = before
