"""What the benchmarks of online training have in common."""

import os
import pathlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from tools import runs


def new_folder(scratch: pathlib.Path) -> pathlib.Path:
  return pathlib.Path(tempfile.mkdtemp(dir=scratch))


def steps_per_second(scratch: pathlib.Path, *arguments: str) -> float:
  """Of acting and learning, in the epochs after the first, which compiles."""
  runs.train(run_dir := new_folder(scratch), *arguments, "Evaluation.episodes = 0")
  return statistics.median(found["speed/steps_per_second"] for found in runs.rows(run_dir)[2:])


def successes_a_minute(
  command: list[str], tag: str, score: float, variables: Mapping[str, str] | None = None
) -> float:
  """60 / the seconds until an epoch's line has at least `score` after `tag`; 0 if none does."""
  options: dict[str, Any] = {"cwd": runs.ROOT, "env": os.environ | dict(variables or {})}
  options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
  start, lines = time.perf_counter(), []
  with subprocess.Popen(command, text=True, **options) as process:
    for line in process.stdout or ():
      lines.append(line)
      words = line.partition(tag)[2].split()
      if line.startswith("epoch") and words and float(words[0]) >= score:
        seconds = time.perf_counter() - start
        process.terminate()
        process.communicate()
        return 60 / seconds
  if process.returncode:
    raise RuntimeError(f"{command} ended with status {process.returncode}:\n{''.join(lines[-40:])}")
  return 0.0
