"""Speed against peers and ceilings, measured side by side: `python -m tools.bench`."""

import importlib
import math
import pathlib
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Row = dict[str, Any]
HEADER = "| Ours / peer | Unit | Ours | Peer | Ratio | Target |\n" + "| --- " * 6 + "|"


def row(
  name: str, ours: Sequence[float], peer: Sequence[float], target: float | None, unit: str
) -> Row:
  """Medians of alternating measurements, of which higher is better."""
  middle = statistics.median(ours), statistics.median(peer)
  ratio = middle[0] / middle[1] if middle[1] else math.inf  # A peer may never reach a score.
  figures = {"ours": middle[0], "peer": middle[1], "ratio": ratio, "target": target}
  return {"name": name, **figures, "unit": unit, "runs": {"ours": [*ours], "peer": [*peer]}}


def line(found: Row) -> str:
  """A row of the table. Each median is followed by the least and the greatest measurement."""

  def spread(side: str) -> str:
    each = found["runs"][side]
    return _short(found[side]) + (
      f" ({_short(min(each))} to {_short(max(each))})" if len(each) > 1 else ""
    )

  target = found["target"]
  ratio = _short(found["ratio"]) + (", missed" if target and found["ratio"] < target else "")
  cells = found["name"], found["unit"], spread("ours"), spread("peer"), ratio
  return f"| {' | '.join(cells)} | {_short(target) if target else ''} |"


def _short(number: float) -> str:
  """To three digits, with k for thousands and M for millions."""
  scale, letter = (1e6, "M") if number >= 999_500 else (1e3, "k") if number >= 999.5 else (1, "")
  return f"{number / scale:.3g}{letter}"


def alternate(repeats: int, *measures: Callable[[], float]) -> list[list[float]]:
  """Takes the measures in turn, so that a slow spell of the machine falls on all of them."""
  turns = [[measure() for measure in measures] for _ in range(repeats)]
  return [list(column) for column in zip(*turns, strict=True)]


def faster(peers: Mapping[str, list[float]]) -> tuple[str, list[float]]:
  """The name and the measurements of the peer with the highest median."""
  return max(peers.items(), key=lambda peer: statistics.median(peer[1]))


def measure_group(group: str, repeats: int) -> list[Row]:
  with tempfile.TemporaryDirectory() as scratch:
    return importlib.import_module(f"tools.bench.{group}").rows(pathlib.Path(scratch), repeats)
