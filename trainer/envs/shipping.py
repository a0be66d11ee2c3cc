"""Sends a callable to a subprocess of ours, along with the Gin bindings that it relies on.

The subprocess imports only the modules that the callable refers to. Replaying the configuration's
own imports would load TensorFlow there.
"""

import inspect
import io
import pickle
import re
import sys
from typing import Any

import cloudpickle
import gin


def pack(value: Any) -> bytes:
  """Serialises `value` for `unpack`."""
  body = io.BytesIO()
  _Pickler(body).dump(value)
  bindings = re.sub(r"^(import|from) .*$", "", gin.config_str(), flags=re.MULTILINE)
  return pickle.dumps((sys.path, body.getvalue(), bindings))


def unpack(packed: bytes) -> Any:
  """Rebuilds the value in a new process, and binds whatever configurables came with it."""
  sys.path[:], body, bindings = pickle.loads(packed)
  value = pickle.loads(body)
  gin.parse_config(bindings, skip_unknown=True)
  return value


class _Pickler(cloudpickle.Pickler):
  """Also handles the wrappers of `gin.register` and `gin.external_configurable`.

  No module holds those under their name, and copying one would copy all of Gin's state.
  """

  def reducer_override(self, value: Any) -> Any:
    if (inspect.isfunction(value) or inspect.isclass(value)) and not _is_importable(value):
      for _, entry in gin.config._REGISTRY.items():  # Gin has no public way to find a selector.
        if value is entry.wrapper and value is not entry.wrapped:
          return gin.external_configurable, (entry.wrapped, entry.name, entry.module)
    return super().reducer_override(value)


def _is_importable(value: Any) -> bool:
  module = sys.modules.get(value.__module__)
  return value.__module__ != "__main__" and getattr(module, value.__qualname__, None) is value
