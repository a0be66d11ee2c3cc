"""`Records.field_map`: which of a file's features or arrays is which part of a step."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trainer.data import rows, specs
from trainer.data.importers import episodes
from trainer.errors import InputError

_NESTED = (specs.OBSERVATION, specs.ACTION, episodes.NEXT, "extra")

DONE = ("dones", "done")  # Any end: a true one, unless another flag tells the two kinds apart.
# What people call each part, the likeliest name first.
_NAMES = {
  specs.OBSERVATION: ("observations", "observation", "obs", "states", "state"),
  specs.ACTION: ("actions", "action", "acts", "act"),
  episodes.NEXT: ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
  "reward": ("rewards", "reward", "rews", "rew"),
  "terminated": (
    "terminals",
    "terminal",
    "terminations",
    "terminated",
    "terminateds",
    "is_terminal",
    *DONE,
  ),
  "truncated": ("timeouts", "truncations", "truncated", "truncateds", "timeout", *DONE),
  "is_first": ("is_first", "episode_starts"),
  "is_last": ("is_last",),
  "episode_id": ("episode_id", "episode_ids", "episode", "eps_id"),
}


def guess(keys: Collection[str]) -> dict[str, str]:
  """The map that the usual names imply."""
  guessed: dict[str, str] = {}
  for root, names in _NAMES.items():
    for name in names:
      matches = [k for k in keys if k == name or (root in _NESTED and specs.is_under(k, name))]
      matches = [key for key in matches if key not in guessed.values()]
      guessed.update({root + key[len(name) :]: key for key in matches})
      if matches:
        break
  return guessed


def suggestion(keys: Collection[str]) -> str:
  """A binding to paste into a Gin file."""
  guessed = guess(keys)
  for root in (specs.OBSERVATION, specs.ACTION):
    if not specs.under(guessed, root):
      guessed[root] = "NAME"
  lines = "".join(f"  {path!r}: {key!r},\n" for path, key in guessed.items())
  return f"Say which is which, starting from this guess:\nRecords.field_map = {{\n{lines}}}"


def entries(
  field_map: Mapping[str, Any], keys: Collection[str], path: str
) -> dict[str, dict[str, Any]]:
  """Checks a map against the keys of the file at `path`, and spells each entry as a dictionary."""
  result = {}
  for name, value in field_map.items():
    where = f"Records.field_map[{name!r}]"
    if name not in episodes.SCALARS and str(name).split("/")[0] not in _NESTED:
      known = [f"{root}[/...]" for root in _NESTED] + list(episodes.SCALARS)
      raise InputError(f"{where} is not a part of a step. Use {', '.join(known)}.")
    entry = dict(value) if isinstance(value, Mapping) else {"key": value}
    if not isinstance(entry.get("key"), str) or entry.keys() - {"key", "shape", "dtype"}:
      raise InputError(
        f"{where} = {value!r} should be a name, or a dictionary of 'key' and, if needed, 'shape' "
        "and 'dtype'."
      )
    if entry["key"] not in keys:
      raise InputError(f"{where}: {path} has no {entry['key']!r}. It has {sorted(keys)}.")
    shape, dtype = entry.get("shape", ()), entry.get("dtype", "string")
    if not isinstance(shape, list | tuple) or not all(type(n) is int and n > 0 for n in shape):
      raise InputError(f"{where}: the shape {shape!r} should be a list of positive integers.")
    if dtype != "string" and not (isinstance(dtype, str) and rows.is_number(dtype)):
      raise InputError(f"{where}: the dtype {dtype!r} should be a name such as 'float32'.")
    result[name] = entry if dtype == "string" else entry | {"dtype": np.dtype(dtype).name}
  for root in _NESTED:
    below = specs.under(result, root)
    if root in below and len(below) > 1:
      raise InputError(f"Records.field_map has {root!r} and also paths below it. Name every part.")
    if not below and root in (specs.OBSERVATION, specs.ACTION):
      raise InputError(f"Records.field_map needs {root!r}. {path} has {sorted(keys)}.")
  return result
