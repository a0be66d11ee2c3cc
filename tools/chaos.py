"""Runs a configuration undisturbed, then again and again with faults, and compares the results.

  python -m tools.chaos --workers=2 --faults=12 gin/imitation.gin 'Run.epochs = 20'

With --hosts, each worker has a host and a disk of its own, and the run is kept in an object store.
That needs root and minio.

Every disturbed run must end with the same weights and metric rows. It must get there by itself,
except that a command that a fault has ended is started again, as a scheduler would.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import pathlib
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from tools import runs
from tools.faults import cluster
from tools.faults.launch import WatchedRun
from tools.faults.machine import MachineRun
from tools.hosts import NoHostsError

_KILLS = "kill worker", "kill chief"
_ON_THE_CHIEF = "kill chief", "replace chief"
# A worker's child may live through these.
_SURVIVABLE = "partition", "packet loss", "store outage", "full disk", "replace chief"
_ON_REDIS = "kill redis", "redis fail-over"
_LONGEST_CALM_SECONDS = 2.0  # Of training between two faults.

Plan = collections.deque[tuple[str, str]]


@dataclasses.dataclass
class Report:
  """What was done, and how long things took, in seconds.

  Attributes:
    cold_start: from the command to the end of the first update, undisturbed.
    runs: how many disturbed runs were compared.
    faults: how many there were of each (fault, moment).
    named: from killing a worker in training to its being named in the log.
    recovered: for each fault in training, from the kill or the repair to the end of an update.
  """

  cold_start: float
  runs: int = 0
  faults: collections.Counter = dataclasses.field(default_factory=collections.Counter)
  named: list[float] = dataclasses.field(default_factory=list)
  recovered: dict[str, list[float]] = dataclasses.field(default_factory=dict)


def _disturb(run: WatchedRun, plan: Plan, dice: random.Random, report: Report) -> None:
  """Works through the plan until it is empty or the run has finished."""
  start_seconds = report.cold_start
  while plan:
    fault, moment = plan[0]
    rank = 0 if fault in _ON_THE_CHIEF else dice.randrange(fault == "kill worker", run.workers)
    if moment == "start-up":
      run.reach(rank, run.moments[moment])
      run.starts_for(dice.uniform(0, start_seconds))
    else:
      run.trains()
      time.sleep(dice.uniform(0, _LONGEST_CALM_SECONDS))
    if not (found := run.reach(rank, run.moments[moment])):
      return
    pids, phase = found[0], found[1].phase
    children = {run.pids(each).get("child") for each in range(run.workers)}
    logged = run.output.stat().st_size
    try:
      run.strike(fault, rank, pids, dice)
    except (ProcessLookupError, KeyError):  # The run has just finished, or restarted.
      continue
    struck_at = time.monotonic()
    report.faults[plan.popleft()] += 1
    print(f"{run.name}: {fault} (worker:{rank}) during {phase!r}", flush=True)
    # Once training has begun, every child is replaced; before then, perhaps only the victim.
    if fault not in _SURVIVABLE and moment != "start-up":
      run.ended |= children
    elif fault not in _SURVIVABLE + _ON_REDIS:
      run.ended.add(pids["child"])
    if moment == "start-up":
      continue
    if fault in _KILLS and _is_named(run, rank, logged):
      report.named.append(time.monotonic() - struck_at)
    is_cut_short = plan and plan[0][1] == "start-up"
    if not is_cut_short and fault != "replace chief" and run.trains():
      seconds = time.monotonic() - struck_at
      report.recovered.setdefault(fault, []).append(seconds)
      start_seconds = seconds if fault in _KILLS else start_seconds
      print(f"  training again after {seconds:.1f} s", flush=True)


def _is_named(run: WatchedRun, rank: int, logged: int) -> bool:
  return bool(run.until(lambda: b"worker:%d" % rank in run.output.read_bytes()[logged:]))


def draw(count: int, dice: random.Random, hosts: bool = False) -> list[tuple[str, str]]:
  """Deals faults from shuffled decks, at each kind of moment in turn."""
  kind = cluster.ClusterRun if hosts else MachineRun
  deck, faults = list(collections.Counter(kind.faults).elements()), []
  while len(faults) < count:
    faults += dice.sample(deck, len(deck))
  moments = itertools.cycle(dice.sample(list(kind.moments), len(kind.moments)))
  return list(zip(faults[:count], moments, strict=False))


def check(
  scratch: pathlib.Path,
  arguments: Sequence[str],
  workers: int,
  faults: Sequence[tuple[str, str]],
  seed: int = 0,
  hosts: bool = False,
) -> Report:
  """Raises AssertionError unless the (fault, moment) pairs change nothing."""
  with cluster.set_up(scratch, workers) if hosts else contextlib.nullcontext(MachineRun) as make:
    return _compare(
      lambda name: make(scratch / name, arguments, workers),
      collections.deque(faults),
      random.Random(seed),
    )


def _compare(start: Callable[[str], WatchedRun], plan: Plan, dice: random.Random) -> Report:
  with contextlib.closing(start("calm")) as run:
    started = time.monotonic()
    run.trains()
    report = Report(cold_start=time.monotonic() - started)
    expected = _outcome(run)
  while plan:
    report.runs += 1
    left = len(plan)
    with contextlib.closing(start(f"disturbed-{report.runs}")) as run:
      _disturb(run, plan, dice, report)
      assert _outcome(run) == expected, f"{run.name} differs from the undisturbed run."
    assert len(plan) < left, f"The run is too short for {plan[0]}. Give it more epochs."
  return report


def _outcome(run: WatchedRun) -> tuple[str, list[dict[str, float]]]:
  run.until(lambda: False, 0.1)
  assert run.status() == 0, run.output.read_text()[-8000:]
  folder = run.results()
  return runs.result(folder)["weights_sha256"], runs.without_timings(runs.rows(folder))


def summary(report: Report) -> str:
  lines = [f"{report.faults.total()} faults in {report.runs} runs changed nothing."]
  counts = collections.Counter(fault for fault, _ in report.faults.elements())
  for fault, count in counts.most_common():
    again = _spread(report.recovered.get(fault, []))
    lines.append(f"  {count} x {fault}" + (f": training again after {again}" if again else ""))
  if report.named:
    lines.append(f"A killed worker is named in the log after {_spread(report.named)}.")
  return "\n".join([*lines, f"Cold start: {report.cold_start:.1f} s."])


def _spread(times: list[float]) -> str:
  if not times:
    return ""
  return f"{statistics.median(times):.1f} s (median of {len(times)}; most {max(times):.1f} s)"


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawTextHelpFormatter
  )
  parser.add_argument("config", nargs="+", help="Gin files and bindings.")
  parser.add_argument("--workers", type=int, default=2)
  parser.add_argument("--hosts", action="store_true", help="Give each worker a host.")
  parser.add_argument("--faults", type=int, default=10)
  parser.add_argument("--seed", type=int, default=0, help="Decides the faults.")
  given = parser.parse_args()
  if given.workers < 2:
    sys.exit("--workers must be at least 2: a single process has no supervisor.")
  if given.hosts and not shutil.which("minio"):
    sys.exit("--hosts needs minio on the PATH. `make minio` puts it in build/minio/bin.")
  scratch = pathlib.Path(tempfile.mkdtemp(prefix="lockstep-chaos-"))
  print(f"The runs are in {scratch}.", flush=True)
  faults = draw(given.faults, random.Random(given.seed), given.hosts)
  try:
    print(summary(check(scratch, given.config, given.workers, faults, given.seed, given.hosts)))
  except NoHostsError as error:
    sys.exit(f"--hosts: {error}.")


if __name__ == "__main__":
  main()
