"""Lets `@gin.configurable` decorate a Keras layer or model, ours or a user's.

Keras reads a constructor with `inspect.getfullargspec`, which does not see through Gin's wrapper,
and fails with an IndexError. It does respect `__signature__`, so each wrapper is given one.
"""

import inspect
from typing import Any

import keras

_create = keras.Operation.__new__


def _create_with_signature(cls: type, /, *args: Any, **kwargs: Any) -> Any:
  constructor = cls.__init__  # type: ignore[misc]
  if hasattr(constructor, "__wrapped__"):
    constructor.__signature__ = inspect.signature(constructor)
  return _create(cls, *args, **kwargs)


keras.Operation.__new__ = staticmethod(_create_with_signature)
