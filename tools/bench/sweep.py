"""Eight seeds of CartPole by one sweep, against eight commands."""

import functools
import os
import pathlib
import subprocess
import sys
import time

from tools import runs
from tools.bench import Row, alternate, row, training
from trainer.system import compile_cache

CONFIG, SEEDS = "gin/ppo_cartpole.gin", 8


def runs_a_minute(scratch: pathlib.Path, as_sweep: bool) -> float:
  """Either side trains one seed at a time, and starts with an empty cache of compiled code."""
  out = training.new_folder(scratch)
  sweep = "sweep", f"--gin_file={CONFIG}", f"--seeds={SEEDS}", f"--out={out}"
  apart = [runs.command(out / str(seed), CONFIG, f"Run.seed = {seed}") for seed in range(SEEDS)]
  variables, start = os.environ | {compile_cache.VARIABLE: str(out / "cache")}, time.perf_counter()
  for command in [[sys.executable, "-m", "trainer", *sweep]] if as_sweep else apart:
    subprocess.run(command, cwd=runs.ROOT, env=variables, capture_output=True, check=True)
  return 60 * SEEDS / (time.perf_counter() - start)


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  sides = (functools.partial(runs_a_minute, scratch, as_sweep) for as_sweep in (True, False))
  ours, apart = alternate(repeats, *sides)
  return [row("Eight seeds of CartPole by a sweep / by eight commands", ours, apart, 2, "a minute")]
