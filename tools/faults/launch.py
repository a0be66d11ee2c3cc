"""Watching the processes of one run from outside."""

import abc
import contextlib
import json
import math
import os
import pathlib
import random
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tools import runs
from trainer.cluster.heartbeat import Heartbeat

PATIENCE_SECONDS = 600
# Each moment, with the phases that it stands for.
MOMENTS = {
  "start-up": ("",),
  "update": ("update", "collect"),
  "save": ("checkpoint", "barrier save", "barrier commit"),
  "barrier": ("barrier",),
  "validation": ("validate", "evaluate"),
}

Pids = dict[str, Any]


class WatchedRun(abc.ABC):
  """One run, and the commands that are working on it.

  Attributes:
    faults: each fault, with how many of it there are in a deck.
    moments: those at which a fault may strike.
    name: the run's.
    workers: how many it has.
    output: the file to which all commands print.
    ended: the children that a fault has ended, or is about to.
  """

  faults: ClassVar[dict[str, int]]
  moments: ClassVar[dict[str, tuple[str, ...]]] = MOMENTS

  def __init__(self, folder: pathlib.Path, workers: int):
    self.name, self.workers, self.output = folder.name, workers, folder.with_suffix(".txt")
    self.ended: set[int] = set()
    self._folder = folder
    self._commands: dict[int, subprocess.Popen] = {}
    self._give_up = math.inf

  @abc.abstractmethod
  def status(self) -> int | None:
    """None until the run has ended."""

  @abc.abstractmethod
  def strike(self, fault: str, rank: int, pids: Pids, dice: random.Random) -> None:
    """Causes a fault, and returns once what a scheduler or an operator would repair is repaired."""

  @abc.abstractmethod
  def results(self) -> pathlib.Path:
    """Checks what the finished run has left, and returns the folder of its rows and result."""

  @abc.abstractmethod
  def _run_dir(self, rank: int) -> pathlib.Path:
    """A worker's, as this process sees it."""

  def close(self) -> None:
    for command in self._commands.values():
      kill(command)

  def pids(self, rank: int, name: str = "") -> Pids:
    path = self._run_dir(rank) / "logs" / "pids" / f"{name or f'worker-{rank}'}.json"
    try:
      return json.loads(path.read_text())
    except FileNotFoundError:
      return {}

  def until(self, condition: Callable[[], Any], pause: float = 0.02) -> Any:
    """The condition's first true value, or None if the run ends first."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while self.status() is None and time.monotonic() < self._give_up:
      if value := condition():
        return value
      assert time.monotonic() < deadline, f"The run hangs. See {self.output}."
      time.sleep(pause)
    return None

  def reach(self, rank: int, phases: tuple[str, ...]) -> tuple[Pids, Heartbeat] | None:
    """Waits for a worker to be in one of some phases, following it through restarts."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while found := self.until(lambda: self._child(rank)):
      assert time.monotonic() < deadline, f"No worker comes to {phases}. See {self.output}."
      heartbeat, recheck = found[1], min(time.monotonic() + 0.5, self._give_up)
      while time.monotonic() < recheck:
        if heartbeat.phase.startswith(phases):
          return found
        time.sleep(0.001)
    return None

  def trains(self) -> bool:
    """Waits until the chief has finished an update, with any tracing and compiling before it."""
    while found := self.reach(0, ("update",)):
      if self._moves_on(*found):
        return True
    return False

  def starts_for(self, seconds: float) -> None:
    """Waits that long, or until it trains. With its compiled code kept, that may be much sooner."""
    self._give_up = time.monotonic() + seconds
    self.trains()
    self._give_up = math.inf

  def _moves_on(self, pids: Pids, heartbeat: Heartbeat) -> bool:
    ticks = heartbeat.ticks
    self.until(lambda: heartbeat.ticks != ticks or not self._is_live(pids["child"]), 0.005)
    return self._is_live(pids["child"])

  def _child(self, rank: int) -> tuple[Pids, Heartbeat] | None:
    pids = self.pids(rank)
    with contextlib.suppress(OSError, ValueError):
      if pids.get("child") and self._is_live(pids["child"]):
        with open(pids["heartbeat"], "r+b") as file:
          return pids, Heartbeat.attach(file.fileno())
    return None

  def _is_live(self, child: int) -> bool:
    sessions = {command.pid for command in self._commands.values()}
    with contextlib.suppress(ProcessLookupError):
      return child not in self.ended and os.getsid(child) in sessions
    return False

  def _start(self, key: int, command: Sequence[str], **variables: str) -> None:
    with self.output.open("a") as output:
      self._commands[key] = subprocess.Popen(
        command,
        cwd=runs.ROOT,
        env=os.environ | variables,
        stdout=output,
        stderr=output,
        start_new_session=True,
      )


def kill(command: subprocess.Popen) -> None:
  """Ends a command, and all that it has started."""
  with contextlib.suppress(ProcessLookupError):
    os.killpg(command.pid, signal.SIGKILL)
  command.wait()
