"""What a run takes from its datasets: the episodes to train on, and the spec that they decide."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from absl import logging

from trainer import errors
from trainer.data import specs
from trainer.data.episode_set import EpisodeSet
from trainer.data.format import Dataset
from trainer.data.importers.source import USAGE
from trainer.data.importers.survey import FEW_CLASSES, MAX_INFERRED_CLASSES
from trainer.data.statistics import merge_statistics
from trainer.data.survey import Surveyor
from trainer.graph import keys
from trainer.sources import action_units
from trainer.sources.mixture import Component


class RecordedData:
  """One dataset or a mixture. Held-out episodes decide nothing about the model.

  Attributes:
    components: the datasets.
    training: the training episodes of them all.
    spec: the fields as an algorithm gets them, and the statistics of `training`.
    inferred_classes: the number of classes of each integer action that does not declare them.
    rescalings: in a mixture, how each stored dataset's continuous actions are mapped.
  """

  def __init__(
    self,
    components: Sequence[Component],
    surveyor: Surveyor,
    discrete_actions: bool | None = None,
    began_before_checks: bool = False,
  ):
    """A run that `began_before_checks` keeps the classes that its network was sized for."""
    self.components, self._surveyor = components, surveyor
    self.training = EpisodeSet.join([component.training for component in components])
    self.rescalings: dict[Dataset, dict[str, specs.Rescaling]] = {}
    fields, statistics = _shared_fields(components), surveyor.statistics(components[0].training)
    fields |= self._board_ranges(fields)
    agreed = all(d.metadata == self.training.datasets[0].metadata for d in self.training.datasets)
    self.spec = specs.Spec(fields, statistics, self.training.datasets[0].metadata if agreed else {})
    if len(components) > 1:
      self.spec = self._mixed(self.spec)
    for path in self.spec.text:
      if len(values := self._text_values(path)) == 1:
        self.spec.constant_text[path] = values[0]
    datasets = dict.fromkeys(d for component in components for d in component.datasets)
    actions = [specs.under(dataset.statistics, specs.ACTION) for dataset in datasets]
    everywhere = merge_statistics(actions)
    deciding = everywhere if began_before_checks else self.spec.statistics
    inferred = _infer_classes(self.spec.fields, deciding)
    self.inferred_classes = {} if discrete_actions is False else inferred
    # An importer that lists its usage has already asked what large integers are.
    is_settled = (
      discrete_actions or began_before_checks or all(USAGE in d.metadata for d in datasets)
    )
    for path, count in self.inferred_classes.items():
      if count > FEW_CLASSES and not (is_settled or specs.mask_of(path) in fields):
        raise errors.InputError(
          f"Records.paths: {path} holds whole numbers up to {count - 1:,}. If they are amounts, as "
          "servo commands are, set Records.discrete_actions = False; if classes, set it to True."
        )
      field = self.spec.fields[path]
      classes, start = (count,) * field.size, (0,) * field.size  # Each class is its own value.
      self.spec.fields[path] = dataclasses.replace(field, classes=classes, start=start)
      if everywhere[path].minimum.min() < 0 or everywhere[path].maximum.max() >= count:
        logging.warning(
          "In the training episodes, %s runs from 0 to %d. Validation leaves out the held-out "
          "steps that take any other action, since the policy has no output for it.",
          *(path, count - 1),
        )

  @property
  def identity(self) -> dict[str, str]:
    """Names the episodes. Checkpoints keep this, to tell whether the data has changed."""

    def of(episodes: Callable[[Component], EpisodeSet | None]) -> str:
      return "; ".join(
        (f"{c.name}, weight {c.weight:g}: " if c.name else "") + _describe(episodes(c))
        for c in self.components
      )

    return {"training data": of(lambda c: c.training), "validation data": of(lambda c: c.held_out)}

  @property
  def texts(self) -> list[str]:
    """The paths of the text fields, including those that only some datasets of a mixture have."""
    fields = (item for dataset in self.training.datasets for item in dataset.fields.items())
    return sorted({path for path, field in fields if field.encoding == "text"})

  def _board_ranges(self, fields: specs.Fields) -> specs.Fields:
    """The uint8 boards that declare no bounds, with the range that training finds in them."""
    boards = {}
    for path, field in specs.under(fields, specs.OBSERVATION).items():
      stored = (dataset.fields.get(path) for dataset in self.training.datasets)
      raw = all(each and each.encoding == "raw" for each in stored)
      if not (field.is_picture and raw) or field.limits:
        continue
      if high := self._surveyor.largest_below(self.training, path, specs.BOARD_CODES):
        logging.info("%s holds only 0 to %d, and is scaled by that range, not by 255.", path, high)
        boards[path] = field.as_board(high)
    return boards

  def require_text_fits(self, path: str, width: int, algorithm: str) -> None:
    sets = (each for c in self.components for each in (c.training, c.held_out) if each)
    if (longest := max(self._surveyor.longest_text(episodes, path) for episodes in sets)) > width:
      raise errors.InputError(
        f"{path} holds a text of {longest} bytes, but {algorithm}.text_bytes is {width}. Raise it."
      )

  def require_text_constant(self, path: str, algorithm: str) -> None:
    """Refuses to drop a text that tells tasks apart: the policy would learn their mean action."""
    if path not in self.spec.constant_text and len(values := self._text_values(path)) > 1:
      root = specs.ACTION if specs.is_under(path, specs.ACTION) else specs.OBSERVATION
      first = self.training.datasets[0]
      usable = self.spec.action if root == specs.ACTION else self.spec.observation
      stored = (first.stored_path(name) for name in usable)
      names = [name.removeprefix(f"{root}/") for name in stored]
      advice = "Choose an algorithm that reads text"
      if specs.is_under(path, "extra"):
        rename = {f"{specs.OBSERVATION}/task": first.stored_path(path)}
        if specs.OBSERVATION in first.fields:  # A single array then needs a name too.
          rename[f"{specs.OBSERVATION}/state"] = specs.OBSERVATION
        advice += f" and make it an observation with Records.rename = {rename!r}"
      raise errors.InputError(
        f"The text {path} varies in the data ({values[0][:60]!r}, {values[1][:60]!r}), and "
        f"{algorithm} does not read it, so it could not tell those tasks apart. {advice}, or "
        f"train without it by setting Records.{root} = {names!r}."
      )

  def _text_values(self, path: str) -> list[str]:
    """A text's only value in the training data, or some of several."""
    sets = (c.training for c in self.components if path in c.training.datasets[0].fields)
    return sorted({text for each in sets for text in self._surveyor.varying_text(each, path)})

  def _mixed(self, first: specs.Spec) -> specs.Spec:
    """The spec of the mixture, from that of its first dataset."""
    total_weight = sum(component.weight for component in self.components)
    parts: list[dict[str, specs.Statistics]] = []
    units = {}
    targets = {
      method: action_units.spreads(
        method, self.components[0].training, first.statistics, self._surveyor
      )
      for method in {component.action_normalization for component in self.components}
    }
    for component in self.components:
      episodes = component.training
      seen = self._surveyor.statistics(episodes) if parts else first.statistics
      target = targets[method := component.action_normalization]
      spreads = action_units.spreads(method, episodes, seen, self._surveyor) if parts else target
      units[component.name] = maps = {
        path: action_units.rescaling(
          episodes.datasets[0].fields[path].for_training, spread, target[path]
        )
        for path, spread in spreads.items()
      }
      self.rescalings |= dict.fromkeys(component.datasets, maps)
      seen = seen | {path: action_units.rescaled(seen[path], by) for path, by in maps.items()}
      count = max(1, round(self.training.steps * component.weight / total_weight))
      parts.append(
        {p: dataclasses.replace(seen[p], count=count) for p in first.fields if p in seen}
      )
    # One dataset's bounds do not hold for the others. Each one's own are applied when acting.
    unbounded = {path: specs.Field(first.fields[path].shape) for path in target}
    return specs.Spec(
      first.fields | unbounded,
      merge_statistics(parts),
      first.metadata,
      action_units=units,
      acts_for=self.components[0].name,
    )


def _describe(episodes: EpisodeSet | None) -> str:
  if not episodes:
    return "nothing"
  content = keys.digest(*[dataset.fingerprint for dataset in episodes.datasets])
  return f"{episodes.steps:,} steps in {len(episodes):,} episodes (content {content:08x})"


def _shared_fields(components: Sequence[Component]) -> specs.Fields:
  """Observations and actions must agree. Other fields are kept where they do."""

  def kind(field: specs.Field | None) -> dict | str:
    if field and field.dtype == "float32":  # Its bounds may differ.
      field = specs.Field(field.shape)
    return field.to_json() if field else "missing"

  first, *others = (
    {path: field.for_training for path, field in component.training.datasets[0].fields.items()}
    for component in components
  )
  shared = dict(first)
  for component, fields in zip(components[1:], others, strict=True):
    for path in sorted(first.keys() | fields.keys()):
      if (ours := kind(first.get(path))) == (theirs := kind(fields.get(path))):
        continue
      if not specs.is_under(path, "extra"):
        raise errors.InputError(
          f"Records.paths: the datasets of a mixture need the same observations and actions, but "
          f"{path} is {ours} in {components[0].name} and {theirs} in {component.name}. Give each "
          'dataset the "observation", "action" and "rename" that make them agree.'
        )
      shared.pop(path, None)
  return shared


def _infer_classes(fields: specs.Fields, statistics: dict[str, specs.Statistics]) -> dict[str, int]:
  """Integer actions that declare neither classes nor bounds run from 0 to the largest seen."""
  counts = {}
  for path, field in specs.under(fields, specs.ACTION).items():
    if path not in statistics or np.dtype(field.dtype).kind not in "biu":
      continue
    seen, mask = statistics[path], fields.get(specs.mask_of(path))
    declared = field.classes or field.low
    if not declared and seen.minimum.min() >= 0 and seen.maximum.max() < MAX_INFERRED_CLASSES:
      counts[path] = mask.shape[-1] if mask and mask.shape else max(2, int(seen.maximum.max()) + 1)
  return counts
