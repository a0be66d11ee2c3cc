"""Turns the paths that a user gives into datasets."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Literal

from trainer.data import files, format
from trainer.data.format import Dataset
from trainer.data.options import ImportOptions, select
from trainer.errors import InputError

__all__ = ["ImportOptions", "resolve", "select"]


def resolve(
  paths: str | Sequence[str],
  *,
  options: ImportOptions,
  cache_dir: str | None,
  split: Literal["train", "validation"] = "train",
  setting: str = "Records.paths",
  progress: Callable[[], None] | None = None,
) -> list[Dataset]:
  """The datasets at `paths`, each narrowed to the fields that `options` chooses."""
  found: dict[str, None] = {}
  for pattern in [paths] if isinstance(paths, str | os.PathLike) else paths:
    matches = files.match(files.normal(pattern))
    if not matches:
      raise InputError(f"{setting}: nothing is at {pattern}.")
    found.update((m if files.is_dir(m) else os.path.dirname(m), None) for m in matches)
  datasets = [format.Dataset.open(path) for path in found if split == "train"]
  return [dataclasses.replace(d, fields=select(d.fields, options)) for d in datasets]
