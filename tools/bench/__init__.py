"""Speed against peers and ceilings, measured side by side: `python -m tools.bench`."""

import importlib
import pathlib
import statistics
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

Row = dict[str, Any]


def row(
  name: str, ours: Sequence[float], peer: Sequence[float], target: float | None, unit: str
) -> Row:
  """Medians of alternating measurements, of which higher is better."""
  middle = statistics.median(ours), statistics.median(peer)
  figures = {"ours": middle[0], "peer": middle[1], "ratio": middle[0] / middle[1], "target": target}
  return {"name": name, **figures, "unit": unit, "runs": {"ours": [*ours], "peer": [*peer]}}


def alternate(repeats: int, *measures: Callable[[], float]) -> list[list[float]]:
  """Takes the measures in turn, so that a slow spell of the machine falls on all of them."""
  turns = [[measure() for measure in measures] for _ in range(repeats)]
  return [list(column) for column in zip(*turns, strict=True)]


def measure_group(group: str, repeats: int) -> list[Row]:
  with tempfile.TemporaryDirectory() as scratch:
    return importlib.import_module(f"tools.bench.{group}").rows(pathlib.Path(scratch), repeats)
