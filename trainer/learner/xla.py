"""Chooses XLA's options for each compiled function, by what its graph holds."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.system import xla_options

_DESCENT = "tree_descent"  # The name of the innermost loop of `search.tree`.


class Tuned:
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
