"""Runs the benchmarks, prints a Markdown table, and writes the figures to build/bench.json."""

import argparse
import concurrent.futures
import json
import multiprocessing
import pkgutil

from tools import bench, runs

_HELPERS = "__main__", "samples", "tables", "training"
GROUPS = [m.name for m in pkgutil.iter_modules(bench.__path__) if m.name not in _HELPERS]


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--only", action="append", choices=GROUPS, help="Default: every group.")
  parser.add_argument("--repeats", type=int, default=5, help="Measurements for each median.")
  arguments, rows = parser.parse_args(), []
  (runs.ROOT / "build").mkdir(exist_ok=True)
  print(bench.HEADER, flush=True)
  for group in arguments.only or GROUPS:
    # A process each, so that one group's threads and memory do not weigh on the next.
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
      found = process.submit(bench.measure_group, group, arguments.repeats).result()
    print(*map(bench.line, found), sep="\n", flush=True)
    rows += found
    (runs.ROOT / "build" / "bench.json").write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
  main()
