"""Packages that only some features need."""

import importlib
from typing import Any

from trainer import errors


def need(module: str, extra: str) -> Any:
  """Imports a module, or raises InputError with the command that installs the extra it is in."""
  try:
    return importlib.import_module(module)
  except ModuleNotFoundError as error:
    problem = f"This needs {error.name}, which is not installed."
    raise errors.InputError(f"{problem} {how_to_install(extra)}") from None


def how_to_install(extra: str) -> str:
  return (
    f"In Lockstep's checkout, run: pip install '.[{extra}]'\n"
    "Without a checkout, give the wheel's path in place of the dot."
  )
