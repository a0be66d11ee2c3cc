"""The datasets that `Records.paths` names, each with its own settings, opened and divided."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from absl import logging

from trainer import config, errors
from trainer.data.episode_set import EpisodeSet
from trainer.data.format import Dataset
from trainer.data.options import ImportOptions
from trainer.sources.action_units import Method

Resolve = Callable[..., list[Dataset]]  # `catalog.resolve`, given where to keep conversions.


@dataclasses.dataclass(frozen=True)
class Component:
  """One dataset of a mixture, or all the data of a run that has none.

  Attributes:
    name: what metrics and commands call it; empty without a mixture.
    weight: its sampling weight.
    training: the episodes to train on.
    held_out: those to validate on, if any.
    action_normalization: what is aligned with the first dataset's actions, if anything.
  """

  name: str
  weight: float
  training: EpisodeSet
  held_out: EpisodeSet | None
  action_normalization: Method | None = None

  @property
  def datasets(self) -> list[Dataset]:
    return [*self.training.datasets, *(self.held_out.datasets if self.held_out else ())]


@dataclasses.dataclass(frozen=True)
class ComponentSettings:
  """How to read a `Component`. The attributes are those of `Records` and of `Component`."""

  paths: Any
  validation_paths: Any
  validation_share: float
  rename: Mapping[str, str] | None
  options: ImportOptions
  action_normalization: Method | None = None
  name: str = ""
  weight: float = 1.0

  def __post_init__(self) -> None:
    fraction, rename = self.validation_share, self.rename or {}
    is_fraction = isinstance(fraction, int | float) and 0 <= fraction < 1
    config.require(is_fraction, "Records.validation_share", fraction, "must be from 0 to below 1")
    is_names = isinstance(rename, Mapping) and all(isinstance(p, str) for p in rename.values())
    config.require(is_names, "Records.rename", rename, "must be {new path: path in the data}")
    method, known = self.action_normalization, (*get_args(Method), None)
    config.require(method in known, "Records.action_normalization", method, f"must be in {known}")

  def entries(self) -> list["ComponentSettings"]:
    """One for each dictionary in `paths`, with these settings as its defaults; or just itself."""
    listed = self.paths if isinstance(self.paths, list | tuple) else [self.paths]
    if not any(isinstance(entry, Mapping) for entry in listed):
      return [self]
    rule = 'must be None for a mixture; give each dataset its own "validation_paths"'
    config.require(
      not self.validation_paths, "Records.validation_paths", self.validation_paths, rule
    )
    entries = [self._entry(e if isinstance(e, Mapping) else {"paths": e}) for e in listed]
    names = [entry.name for entry in entries]
    rule = 'must name each dataset of a mixture once; give them a "name"'
    config.require(len(set(names)) == len(names), "Records.paths", names, rule)
    return entries

  def _entry(self, entry: Mapping[str, Any]) -> "ComponentSettings":
    imports = [name for name in vars(self.options) if name != "as_released"]
    known = [field.name for field in dataclasses.fields(self) if field.name != "options"] + imports
    rule = f'needs "paths" for each dataset of a mixture, and takes only {", ".join(known)}'
    config.require(entry.get("paths") and set(entry) <= set(known), "Records.paths", entry, rule)
    first = entry["paths"][0] if isinstance(entry["paths"], list | tuple) else entry["paths"]
    folder = os.path.basename(os.path.normpath(str(first)))
    name = entry.get("name", re.sub(r"[^\w.-]+", "_", folder.lower()))
    is_tag = isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)
    config.require(is_tag, "Records.paths", entry, 'needs a "name" of letters, digits, _, . and -')
    weight = entry.get("weight", 1.0)
    is_weight = isinstance(weight, int | float) and 0 < weight < math.inf
    config.require(is_weight, "Records.paths", entry, 'needs a positive "weight"')
    options = dataclasses.replace(self.options, **{k: v for k, v in entry.items() if k in imports})
    own = {key: value for key, value in entry.items() if key not in imports}
    own.update(name=name, options=options)
    return dataclasses.replace(self, **own)

  def open(self, resolve: Resolve, seed: int | None) -> Component:
    """`seed` draws the held-out episodes. None holds out the last ones."""
    try:
      training, validation = self._datasets(functools.partial(resolve, options=self.options))
    except errors.InputError as error:
      if not self.name:
        raise
      raise errors.InputError(f"Records.paths, dataset {self.name!r}: {error}") from None
    episodes = EpisodeSet.of(training)
    parts: tuple[EpisodeSet, EpisodeSet | None]
    if validation:
      parts = episodes, EpisodeSet.of(validation)
    else:
      parts = _hold_out(episodes, self.validation_share, seed)
    return Component(self.name, self.weight, *parts, self.action_normalization)

  def _datasets(self, resolve: Resolve) -> tuple[list[Dataset], list[Dataset]]:
    training = resolve(self.paths)
    if self.validation_paths:
      given = functools.partial(resolve, self.validation_paths, setting="Records.validation_paths")
      validation = given(split="validation") or given()
      if both := {d.path for d in validation} & {d.path for d in training}:
        logging.warning(
          "Records.paths takes in %s too, so validation is on training data.", min(both)
        )
    else:
      validation = resolve(self.paths, split="validation") if self.validation_share else []
    _check_same_fields(training[0], validation)
    rename = self.rename or {}
    return [d.renamed(rename) for d in training], [d.renamed(rename) for d in validation]


def _hold_out(
  episodes: EpisodeSet, fraction: float, seed: int | None
) -> tuple[EpisodeSet, EpisodeSet | None]:
  count = min(math.ceil(round(fraction * len(episodes), 6)), len(episodes) - 1)
  if not count:
    if fraction:
      logging.warning("There is only one episode, so nothing is held out for validation.")
    return episodes, None
  rank = np.arange(len(episodes))
  if seed is not None:
    # One number for each episode, and not a permutation, so that adding episodes moves few others.
    rank = np.random.default_rng(seed).random(len(episodes)).argsort().argsort()
  held = rank >= len(episodes) - count
  return episodes.select(~held), episodes.select(held)


def _check_same_fields(first: Dataset, validation: Sequence[Dataset]) -> None:
  for dataset in validation:
    theirs, ours = (
      {p: (f.shape, f.dtype, f.encoding) for p, f in d.fields.items()} for d in (dataset, first)
    )
    if different := sorted(p for p in ours if theirs.get(p) != ours[p]):
      raise errors.InputError(
        f"Records.validation_paths: {dataset.path} differs from the training data in "
        f"{', '.join(different)}. Compare them with `lockstep inspect`."
      )
