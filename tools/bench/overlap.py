"""Collecting on Pong with `Acting.overlap`, against the same without it."""

import functools
import pathlib

from tools import runs
from tools.bench import Row, alternate, row, training

SETTINGS = (
  *("gin/ppo_atari.gin", "Run.epochs = 4", "Evaluation.episodes = 0", "train/Atari.processes = 0"),
  *("OnPolicy.num_envs = 32", "OnPolicy.unroll = 24"),
  *("OnPolicy.rounds_per_epoch = 1", "OnPolicy.passes = 1"),
)


def steps_per_second(scratch: pathlib.Path, overlap: bool) -> float:
  """Of collecting alone, in the epochs after the first, which compiles."""
  runs.train(run_dir := training.new_folder(scratch), *SETTINGS, f"Acting.overlap = {overlap}")
  _, first, *later = runs.rows(run_dir)
  steps = later[-1]["train/environment_steps"] - first["train/environment_steps"]
  return steps / sum(found["time/collect"] for found in later)


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  sides = (functools.partial(steps_per_second, scratch, overlap) for overlap in (True, False))
  ours, plain = alternate(repeats, *sides)
  return [row("Collecting on Pong with `Acting.overlap` / without", ours, plain, None, "steps/s")]
