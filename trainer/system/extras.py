"""Packages that only some features need."""

import importlib
from typing import Any

from trainer import errors


def need(module: str, extra: str) -> Any:
  """Imports a module, or raises InputError with the command that installs the extra it is in."""
  try:
    return importlib.import_module(module)
  except ModuleNotFoundError as error:
    raise errors.InputError(
      f"This needs {error.name}, which is not installed. In Lockstep's checkout, run: "
      f"pip install '.[{extra}]'\nWithout a checkout, give the wheel's path in place of the dot."
    ) from None
