"""How far a run has come, found without importing TensorFlow."""

import json
import pathlib
from typing import Any

from trainer.config import Config
from trainer.loop.checkpoint import Checkpoint

RESULT = "result.json"
VERSION = 1


def finished(configuration: Config, run_dir: pathlib.Path) -> bool:
  """Whether `run_dir` holds the result of this very configuration."""
  try:
    return json.loads((run_dir / RESULT).read_bytes())["config_sha256"] == configuration.digest()
  except (OSError, ValueError, KeyError, TypeError):
    return False


def is_run(path: pathlib.Path) -> bool:
  return (path / "config.gin").is_file() and (path / "checkpoints").is_dir()


def describe(run_dir: pathlib.Path) -> dict[str, Any]:
  """A run's state as of its newest whole checkpoint."""
  last = Checkpoint.find(run_dir, "last")
  return {
    "finished": (run_dir / RESULT).exists(),
    "epochs": max(0, last.state["epoch"] - 1),
    "step": last.state["step"],
    "checkpoints": [found.name for found in Checkpoint.all_in(run_dir)],
    "best_checkpoint": last.state["stopping"]["best"],
    "metrics": last.state["row"],
  }
