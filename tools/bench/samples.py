"""Synthetic datasets for the benchmarks: observation 60, action 9, episodes of 1,000 steps."""

import pathlib
from collections.abc import Iterator

import numpy as np

import trainer

EPISODE_STEPS = 1000
BINDINGS = (
  "Run.algorithm = @Imitation",
  "Run.source = @Records",
  "Records.validation_share = 0",
  "MLP.hidden = (256, 256)",
)


def episodes(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
  random = np.random.default_rng(0)
  weights = random.standard_normal([60, 9], np.float32) / 8
  for _ in range(count):
    observation = random.standard_normal([EPISODE_STEPS, 60], np.float32)
    yield observation, np.tanh(observation @ weights)


def write(path: pathlib.Path, count: int) -> str:
  """Writes `count` episodes, and returns the binding that trains on them."""
  with trainer.RolloutWriter(path) as writer:
    for observation, action in episodes(count):
      writer.add_episode(observation, action)
  return f"Records.paths = {str(path)!r}"
