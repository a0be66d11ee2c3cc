"""IQL's updates from files of HalfCheetah's shape, after compilation, against d3rlpy."""

import functools
import os
import pathlib
import statistics

import numpy as np

import trainer
from tools import offline, runs
from tools.bench import Row, alternate, row, training


def write(path: pathlib.Path) -> trainer.Dataset:
  random = np.random.default_rng(0)
  with trainer.RolloutWriter(path) as writer:
    for _ in range(200):
      observation = random.standard_normal([1001, 17], np.float32)
      action = random.uniform(-1, 1, [1000, 6]).astype(np.float32)
      writer.add_episode(observation, action, random.normal(size=1000))
  return trainer.Dataset.open(path)


def ours(scratch: pathlib.Path, data: str) -> float:
  run_dir = training.new_folder(scratch)
  settings = f"Records.paths = {data!r}", "Run.epochs = 4", "Run.steps_per_epoch = 256"
  runs.train(run_dir, "gin/iql.gin", *settings)
  return statistics.median(found["speed/updates_per_second"] for found in runs.rows(run_dir)[2:])


def theirs(data: str) -> float:
  """PyTorch's best thread count depends on the machine."""
  flags = (f"--threads={threads}" for threads in {1, min(os.cpu_count() or 1, 4)})
  return max(offline.d3rlpy(data, "--updates=500", flag)["steps_per_second"] for flag in flags)


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  dataset = write(scratch / "data")
  converted = offline.write_for_d3rlpy([dataset], scratch / "data.npz")
  measures = functools.partial(ours, scratch, dataset.path), functools.partial(theirs, converted)
  return [row("IQL / d3rlpy", *alternate(repeats, *measures), 2, "updates/s")]
