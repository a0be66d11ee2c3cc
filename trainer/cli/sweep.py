"""Methods by tasks by seeds. Each run is an ordinary one, so the same command resumes them."""

import dataclasses
import hashlib
import itertools
import multiprocessing.connection
import os
import pathlib
import re
import signal
import statistics
import sys
from collections.abc import Sequence
from typing import Any

from trainer import errors
from trainer.cli import aggregates, comparison, forks
from trainer.cluster.mirror import ownership, urls
from trainer.cluster.mirror.folder import RESULTS
from trainer.config import Config, reading, values
from trainer.rundir import status
from trainer.system import files, host
from trainer.tally import SCORES

_SEED = "Run.seed"


@dataclasses.dataclass(frozen=True)
class Cell:
  """The runs of a sweep that differ only in their seed.

  Attributes:
    bindings: a point of the grid.
    method: a Gin file, if methods are compared.
    task: the bindings that make a task, if there is a suite.
  """

  bindings: tuple[str, ...]
  method: str = ""
  task: tuple[str, ...] = ()

  @property
  def name(self) -> str:
    """Its folder, which stays the same when the flags' order changes or more values are added."""
    parts = [pathlib.Path(self.method).stem] if self.method else []
    parts += [_folder(bindings) for bindings in (self.bindings, self.task) if bindings]
    return "/".join(parts) or "base"


def _folder(bindings: Sequence[str]) -> str:
  ordered = sorted(bindings)
  short = ",".join(re.sub(r"^[^=]*\.(\w+) = ", r"\1=", binding) for binding in ordered)
  digest = hashlib.sha256(ascii(ordered).encode()).hexdigest()[:6]
  return f"{re.sub(r'[^A-Za-z0-9_.,=+-]', '', short)[:80]}-{digest}"


def cells(
  grid: Sequence[str], methods: Sequence[str] = (), tasks: Sequence[str] = ()
) -> list[Cell]:
  """Every combination of a method, values from the grid's lists, and a task.

  `grid` and `tasks` are bindings such as "Optimizer.learning_rate = [1e-3, 1e-4]". The n-th task
  has the n-th value of each of its lists.
  """
  axes = _lists("--grid", grid, taken=[])
  columns = _lists("--tasks", tasks, taken=list(axes))
  if len({len(column) for column in columns.values()}) > 1:
    raise errors.InputError(f"--tasks: {' and '.join(columns)} need equally many values.")
  suite = list(zip(*columns.values(), strict=True))
  methods = list(dict.fromkeys(methods))
  if len({pathlib.Path(file).stem for file in methods}) < len(methods):
    raise errors.InputError("--method: the files name their folders, so give them different names.")
  points = itertools.product(methods or [""], itertools.product(*axes.values()), suite or [()])
  return list(dict.fromkeys(Cell(point, method, task) for method, point, task in points))


def _lists(flag: str, texts: Sequence[str], taken: Sequence[str]) -> dict[str, list[str]]:
  """For each key, a binding for each value in its list."""
  found: dict[str, list[str]] = {}
  for text in texts:
    for binding in reading.read((), [text], {}).bindings:
      if binding.key in (_SEED, *found, *taken):
        problem = "is set by --seeds" if binding.key == _SEED else "is given twice"
        raise errors.InputError(f"{flag}: {binding.key} {problem}.")
      if not isinstance(binding.value, list) or not binding.value:
        raise errors.InputError(
          f"{flag}: {binding.key} needs a list of values in square brackets, such as [1e-3, 1e-4]."
        )
      found[binding.key] = [f"{binding.key} = {values.as_text(value)}" for value in binding.value]
  return found


class Sweep:
  """Trains each cell with each seed, under `out/<cell>/seed-<n>`."""

  def __init__(self, base: Config, out: str, workers: int = 1, actors: int = 0):
    self._base, self._workers, self._actors = base, workers, actors
    self._out = ownership.checked(out) if files.is_url(out) else os.path.expanduser(out)
    self._running: dict[tuple[Cell, int], forks.TrainingFork] = {}
    self._ends: dict[tuple[Cell, int], tuple[int, str]] = {}  # Exit statuses and error messages.
    self._refused: dict[Cell, str] = {}
    self._stopping = False

  def run(self, points: Sequence[Cell], seeds: int, parallel: int) -> list[dict[str, Any]]:
    """Returns a summary of each cell. SIGINT or SIGTERM saves the runs under way, and stops."""
    for flag, value in {"seeds": seeds, "parallel": parallel}.items():
      if value < 1:
        raise errors.InputError(f"--{flag} is {value}, but must be at least 1.")
    for cell in points:
      self._config(cell, 0).check()
    before = {number: signal.signal(number, self._stop) for number in host.STOP_SIGNALS}
    try:
      for seed, cell in itertools.product(range(seeds), points):
        self._wait(at_most=parallel - 1)
        self._start(cell, seed)
    except BaseException:
      self._stop()
      raise
    finally:
      self._wait(at_most=0)
      for number, handler in before.items():
        signal.signal(number, handler)
    return self._summaries(points, seeds)

  def _config(self, cell: Cell, seed: int) -> Config:
    layers = (cell.method, *self._base.files) if cell.method else self._base.files
    params = (*self._base.params, *cell.task, *cell.bindings, f"{_SEED} = {seed}")
    return dataclasses.replace(self._base, files=layers, params=params)

  def _directory(self, cell: Cell, seed: int) -> str:
    return os.path.join(self._out, cell.name, f"seed-{seed}")

  def _stop(self, *_: object) -> None:
    self._stopping = True
    for fork in self._running.values():
      fork.process.terminate()

  def _start(self, cell: Cell, seed: int) -> None:
    """Starts a run, unless its end is known already."""
    config, directory = self._config(cell, seed), self._directory(cell, seed)
    if _has_finished(config, directory):
      self._ends[cell, seed] = errors.EXIT_DONE, ""
    elif cell in self._refused:  # Another seed would be refused too.
      self._ends[cell, seed] = errors.EXIT_BAD_INPUT, self._refused[cell]
    elif self._stopping:
      self._ends[cell, seed] = errors.EXIT_PREEMPTED, ""
    else:
      print(f"Training {directory}", file=sys.stderr, flush=True)
      if (self._workers, self._actors) == (1, 0):  # Or the fork only supervises.
        # One method's own classes may have the names of those that another imports from us.
        forks.preload(Config() if cell.method else config)
      words = [f"--run_dir={directory}", f"--workers={self._workers}", f"--actors={self._actors}"]
      words += [f"--gin_file={file}" for file in config.files]
      words += [f"--gin_param={param}" for param in config.params]
      self._running[cell, seed] = forks.TrainingFork(words)
      if self._stopping:  # The signal came while it was being started.
        self._stop()

  def _wait(self, at_most: int) -> None:
    """Returns once no more than so many runs are under way."""
    while len(self._running) > at_most:
      # With a time limit, since an orphan of a run that was killed may keep its sentinel open.
      sentinels = [fork.process.sentinel for fork in self._running.values()]
      multiprocessing.connection.wait(sentinels, timeout=1)
      for job in [job for job, fork in self._running.items() if not fork.process.is_alive()]:
        code, output = self._running.pop(job).result()
        if code and self._stopping:
          code = errors.EXIT_PREEMPTED
        failed = code not in (errors.EXIT_DONE, errors.EXIT_PREEMPTED)
        said = output.rpartition("Error: ")[2].strip()[-1000:] if failed else ""
        self._ends[job] = code, said
        if code == errors.EXIT_BAD_INPUT:
          self._refused[job[0]] = said

  def _summaries(self, points: Sequence[Cell], seeds: int) -> list[dict[str, Any]]:
    done = [job for job, (code, _) in self._ends.items() if code == errors.EXIT_DONE]
    last = {job: status.rows(urls.local(self._directory(*job), RESULTS))[-1] for job in done}

    def scored(rows: Sequence[dict[str, Any]]) -> list[str]:
      return [tag for tag in SCORES if rows and all(row.get(tag) is not None for row in rows)]

    summaries, common = [], scored(list(last.values()))
    for cell in points:
      ends = [self._ends[cell, seed] for seed in range(seeds)]
      summary: dict[str, Any] = {
        "path": os.path.join(self._out, cell.name),
        "method": cell.method,
        "bindings": list(cell.bindings),
        "task": comparison.task_name(text.partition(" = ")[2] for text in cell.task),
        "statuses": [code for code, _ in ends],
        "errors": sorted({said for _, said in ends} - {""}),
      }
      rows = [last[cell, seed] for seed in range(seeds) if (cell, seed) in last]
      for tag in (common or scored(rows))[:1] if rows else ():
        scores = [row[tag] for row in rows]
        summary |= {"tag": tag, "mean": statistics.fmean(scores), "scores": scores}
      summaries.append(summary)
    return summaries


def _has_finished(config: Config, place: str) -> bool:
  if files.is_url(place) and not urls.is_run(place):
    return False
  return status.finished(config, urls.local(place, RESULTS))


def exit_status(summaries: Sequence[dict[str, Any]]) -> int:
  statuses = {code for summary in summaries for code in summary["statuses"]} - {errors.EXIT_DONE}
  if errors.EXIT_PREEMPTED in statuses:
    return errors.EXIT_PREEMPTED
  return errors.EXIT_FAILED if statuses - {errors.EXIT_BAD_INPUT} else max(statuses, default=0)


def render(summaries: Sequence[dict[str, Any]]) -> str:
  """A line for each cell, and then the table of a suite whose runs have a score in common."""
  lines, scores = [], dict[str, dict[str, list[float]]]()
  for summary in summaries:
    method = [pathlib.Path(summary["method"]).stem] if summary["method"] else []
    label = ", ".join([*method, *summary["bindings"]]) or "base"
    scores.setdefault(label, {})[summary["task"]] = summary.get("scores", [])
    line = f"{label} on {summary['task']}: " if summary["task"] else f"{label}: "
    line += f"{summary['statuses'].count(errors.EXIT_DONE)} of {len(summary['statuses'])} done"
    if "tag" in summary:
      each = ", ".join(f"{score:.4g}" for score in summary["scores"])
      line += f", {summary['tag']} {summary['mean']:.4g} ({each})"
    lines += [line, *(f"  {error}" for error in summary["errors"])]
  tags = {summary["tag"] for summary in summaries if "tag" in summary}
  if len(tags) == 1 and len({summary["task"] for summary in summaries}) > 1:
    lines += ["", aggregates.table(tags.pop(), scores, aggregates.of_suite(scores))]
  return "\n".join(lines)
