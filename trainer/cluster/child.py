"""Runs the job: as a supervisor's child, or alone in the process that the user started."""

import contextlib
import dataclasses
import faulthandler
import functools
import os
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

from absl import logging

from trainer import errors
from trainer.cluster import callback, logs, mirroring, process, run_directory, spare
from trainer.cluster.heartbeat import Heartbeat, Outcome
from trainer.cluster.plan import TaskPlan
from trainer.cluster.store import RedisStore
from trainer.cluster.task import Task
from trainer.system import compile_cache, host, stack

STACKS_SIGNAL = signal.SIGUSR1
STOPPING = "Asked to stop; saving first. A second Ctrl-C ends the run without that."
STOPPED = "Stopped on request. Run the same command with --run_dir={} to go on."

OnRow = Callable[[callback.Row], bool] | None


def run_alone(plan: TaskPlan, heartbeat: Heartbeat, log: TextIO, on_row: OnRow) -> Outcome:
  """Runs a new generation of a job that has no other task. The caller holds the run's lock."""
  generation = run_directory.claim_generation(plan.run_dir)
  restarts = run_directory.count_start(plan.run_dir, generation)
  ended = threading.Event()
  watcher = threading.Thread(target=_watch, args=(plan, heartbeat, log, ended), daemon=True)
  watcher.start()
  try:
    plan = dataclasses.replace(plan, generation=generation, restarts=restarts)
    with _stacks_to(log):
      return _run_job(plan, heartbeat, on_row, store=None)
  finally:
    ended.set()
    watcher.join()


def _watch(plan: TaskPlan, heartbeat: Heartbeat, log: TextIO, ended: threading.Event) -> None:
  """Reports a stall. It ends nothing, since a lone process may be sitting at a breakpoint."""
  pid_file = run_directory.PidFile(plan.run_dir, plan.layout.name)
  clock, ticks, since = process.Clock(), -1, 0.0
  stopping = False
  while True:
    if heartbeat.stop and not stopping:
      stopping = True
      logging.warning(STOPPING)
    pid_file.update(heartbeat.phase, parent=None, child=os.getpid())
    now = clock.tick()
    if heartbeat.ticks != ticks:
      ticks, since = heartbeat.ticks, now
    elif now - since > plan.stall_seconds:
      since = float("inf")
      logging.warning(
        "No progress for %g s (Run.stall_seconds) during %r. The stacks are in %s.",
        *(plan.stall_seconds, heartbeat.phase, log.name),
      )
      faulthandler.dump_traceback(log)
    if ended.wait(0.5):
      return pid_file.remove()


@contextlib.contextmanager
def _stacks_to(log: TextIO) -> Iterator[None]:
  """Has a crash or STACKS_SIGNAL log the stacks, unless the program handles them itself."""
  with contextlib.ExitStack() as undo:
    if not faulthandler.is_enabled():
      faulthandler.enable(log)
      undo.callback(faulthandler.disable)
    if not callable(signal.getsignal(STACKS_SIGNAL)):
      faulthandler.register(STACKS_SIGNAL, log)
      undo.callback(faulthandler.unregister, STACKS_SIGNAL)
    yield


def _import_job(plan: TaskPlan, heartbeat: Heartbeat) -> Callable[..., int]:
  heartbeat.report("importing")
  with logs.stderr_to_file(), stack.importing():
    return pkgutil.resolve_name(plan.job)


def _run_job(
  plan: TaskPlan, heartbeat: Heartbeat, on_row: OnRow, store: RedisStore | None
) -> Outcome:
  task = Task(
    plan.layout,
    heartbeat,
    plan.generation,
    plan.restarts,
    plan.timeout_seconds,
    plan.run_dir,
    store,
    shares_machine=plan.launched,
    on_row=on_row,
  )
  job = _import_job(plan, heartbeat)
  program = plan.config.files, plan.layout.name, task.workers
  with compile_cache.using(repr(program)), mirroring.publishing(plan, task):
    task.report("starting")
    status = job(plan.config, plan.run_dir, task)
  # A worker that left while the chief was still exporting would look dead to TensorFlow.
  task.coordinator.barrier("the end")
  return Outcome(status, STOPPED.format(plan.place) if status == errors.EXIT_PREEMPTED else "")


def _run_supervised(plan: TaskPlan, heartbeat: Heartbeat) -> Outcome:
  stack.own_process = True
  compile_cache.enable()
  is_chief = plan.layout.name == plan.layout.chief
  quiet = plan.launched and not is_chief
  on_row = functools.partial(callback.ask, plan.callback, heartbeat) if plan.callback else None
  with logs.kept(plan.run_dir, plan.layout.name, label=quiet, quiet=quiet) as log, _stacks_to(log):
    _import_job(plan, heartbeat)
    with host.lasting_objects():
      plan.config.preload()
      mirroring.preload(plan)
    plan = spare.forks(plan, heartbeat)
    # One request may carry a large model's weights over a slow link.
    socket_seconds = max(3.0, plan.timeout_seconds / 4)
    prefix = f"{plan.run}:{plan.generation}"
    store = RedisStore(plan.redis_url, prefix, plan.timeout_seconds, socket_seconds)
    return _run_job(plan, heartbeat, on_row, store)


if __name__ == "__main__":
  process.run_as_child(_run_supervised)
