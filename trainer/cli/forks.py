"""Runs `train` commands in forks of this process, so that TensorFlow is imported only once.

A fork starts from the state that a new command has after its imports. So it gives that command's
result, finds the code that earlier forks compiled, and leaves nothing behind in memory.
"""

import atexit
import functools
import multiprocessing
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

from trainer.cli import flags, train
from trainer.cluster import logs
from trainer.config import Config
from trainer.run import api
from trainer.system import host, stack


def preload(config: Config) -> None:
  """Imports what a run needs. That starts none of TensorFlow's threads, which a fork lacks."""
  _import_job()
  with host.lasting_objects():
    config.preload()


@functools.cache
def _import_job() -> None:
  stack.check()
  with logs.without_chatter(), stack.importing():
    pkgutil.resolve_name(api.JOB)


class TrainingFork:
  """One `train` command, with its output kept."""

  def __init__(self, arguments: Sequence[str]):
    self._output = host.memory_file()
    self.process = multiprocessing.get_context("fork").Process(target=self._train, args=[arguments])
    # The fork must not run our handlers, so signals wait until it has dropped them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, host.STOP_SIGNALS)
    try:
      self.process.start()
    finally:
      signal.pthread_sigmask(signal.SIG_SETMASK, mask)

  def result(self) -> tuple[int, str]:
    """Waits, and returns the exit status and the output."""
    self.process.join()
    with self._output as output:
      output.seek(0)
      return self.process.exitcode or 0, output.read().decode(errors="replace")

  def _train(self, arguments: Sequence[str]) -> None:
    os.setpgid(0, 0)  # Or Ctrl-C would reach it twice, and end it unsaved.
    for stream in (1, 2):
      os.dup2(self._output.fileno(), stream)
    for number in host.STOP_SIGNALS:
      signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, host.STOP_SIGNALS)
    status = train.run(flags.parse(["train", *arguments]))
    atexit._run_exitfuncs()  # A fork would skip them, and trackers flush there.
    sys.exit(status)
