"""Brings the continuous actions of a mixture's datasets into the units of its first."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from trainer.data import specs
from trainer.data.episode_set import EpisodeSet
from trainer.data.survey import Surveyor

Method = Literal["quantile", "standard", "range"]
Spread = tuple[np.ndarray, np.ndarray]  # The centre and the radius of each element.


def spreads(
  method: Method | None,
  episodes: EpisodeSet,
  statistics: Mapping[str, specs.Statistics],
  surveyor: Surveyor,
) -> dict[str, Spread]:
  """Where the values of each continuous action lie, in one dataset's training episodes."""
  actions = specs.under(episodes.datasets[0].fields, specs.ACTION)
  paths = [path for path, field in actions.items() if field.dtype.startswith("float")]
  if method is None or not paths:
    return {path: (np.zeros(actions[path].shape), np.ones(actions[path].shape)) for path in paths}
  quantiles = surveyor.quantiles(episodes, paths, (0.01, 0.99)) if method == "quantile" else {}
  found = {}
  for path in paths:
    seen = statistics[path]
    low, high = seen.minimum, seen.maximum
    if method == "quantile":  # An element that seldom moves, such as a gripper, keeps its range.
      lower, upper = quantiles[path]
      low, high = np.where(lower < upper, lower, low), np.where(lower < upper, upper, high)
    found[path] = (low + high) / 2, (high - low) / 2
    if method == "standard":
      found[path] = seen.mean, np.where(low < high, np.sqrt(seen.variance), 0)
  return found


def rescaling(field: specs.Field, own: Spread, target: Spread) -> specs.Rescaling:
  """The map from one spread to another. An element that is constant in either is only shifted."""
  varies = (own[1] > 0) & (target[1] > 0)
  scale = np.where(varies, target[1], 1) / np.where(varies, own[1], 1)
  shift = target[0] - scale * own[0]
  return specs.Rescaling(field, tuple(np.ravel(scale).tolist()), tuple(np.ravel(shift).tolist()))


def rescaled(seen: specs.Statistics, by: specs.Rescaling) -> specs.Statistics:
  mean, low, high = (by.apply(value) for value in (seen.mean, seen.minimum, seen.maximum))
  variance = seen.variance * np.reshape(by.scale, by.field.shape) ** 2
  return specs.Statistics(seen.count, mean, variance, low, high)
