"""Starts `trainer.main` as a user would, and reads what it leaves behind."""

import json
import pathlib
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from trainer import config
from trainer.rundir import status

ROOT = pathlib.Path(__file__).resolve().parent.parent
# Metrics that depend on the clock or the machine, and so differ between two equal runs.
TIMINGS = ("time/", "speed/", "memory/")
rows = status.rows


def settings(path: str, *bindings: str) -> dict[str, Any]:
  """The literal values in a config, for a peer to use too."""
  layered = config.Config((str(ROOT / path),), bindings)
  return {name: value for name in layered.literals() if (value := layered.peek(name)) is not None}


def command(run_dir: pathlib.Path | str, *arguments: str) -> list[str]:
  """Each argument is a flag, a path ending in .gin, or else a binding."""
  flags = [
    text
    if text.startswith("--")
    else f"--gin_{'file' if text.endswith('.gin') else 'param'}={text}"
    for text in arguments
  ]
  return [sys.executable, "-m", "trainer.main", f"--run_dir={run_dir}", *flags]


def train(run_dir: pathlib.Path, *arguments: str, cores: Sequence[int] = ()) -> dict[str, Any]:
  """Runs to the end, on some `cores` if any are given, and returns `result.json`."""
  pinned = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
  ended = subprocess.run(
    pinned + command(run_dir, *arguments), cwd=ROOT, capture_output=True, text=True, check=False
  )
  if ended.returncode:
    raise RuntimeError(f"The run ended with status {ended.returncode}:\n{ended.stderr[-4000:]}")
  return result(run_dir)


def result(run_dir: pathlib.Path) -> dict[str, Any]:
  return json.loads((run_dir / "result.json").read_text())


def without_timings(found: Iterable[dict[str, float]]) -> list[dict[str, float]]:
  return [{tag: v for tag, v in row.items() if not tag.startswith(TIMINGS)} for row in found]
