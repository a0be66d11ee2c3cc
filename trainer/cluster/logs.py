"""Logging to stderr and to RUN_DIR/logs/TASK.log."""

import contextlib
import logging
import os
import pathlib
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from absl import logging as absl_logging

from trainer import errors
from trainer.cluster import run_directory
from trainer.cluster.heartbeat import Outcome

_file: TextIO | None = None


class _Console(logging.Handler):
  """Writes plain lines to stderr, above the progress bar if there is one."""

  def emit(self, record: logging.LogRecord) -> None:
    # TensorFlow logs through absl's logger too, as it saves a model.
    chatter = record.levelno < logging.WARNING and "/tensorflow/" in record.pathname
    if chatter or getattr(record, "file_only", False):
      return
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    above_bar = tqdm.external_write_mode(sys.stderr) if tqdm else contextlib.nullcontext()
    # The terminal may be gone, or the reader of a pipe, and the run must still be saved.
    with contextlib.suppress(OSError), above_bar:
      sys.stderr.write(self.format(record) + "\n")
      sys.stderr.flush()


class _File(logging.StreamHandler):
  def handleError(self, record: logging.LogRecord) -> None:
    if not isinstance(sys.exception(), OSError):  # Whoever saves next reports a full disk.
      super().handleError(record)


@contextlib.contextmanager
def kept(
  run_dir: pathlib.Path, name: str, label: bool = False, quiet: bool = False
) -> Iterator[TextIO]:
  """Sends our logging, and other libraries' warnings, to stderr and the task's file. Yields that.

  Args:
    run_dir: the run directory.
    name: the task. A parent and its child append to the same file.
    label: whether lines on stderr begin with the task's name.
    quiet: whether stderr gets only warnings and errors.
  """
  global _file
  path = run_dir / "logs" / f"{run_directory.file_name(name)}.log"
  file = path.open("a", encoding="utf-8", errors="backslashreplace")
  to_file = _File(file)
  to_file.setFormatter(logging.Formatter("%(asctime)s %(levelname).1s %(message)s"))
  console = _Console(logging.WARNING if quiet else logging.INFO)
  console.setFormatter(logging.Formatter(f"[{name}] " * label + "%(message)s"))
  ours, root = absl_logging.get_absl_logger(), logging.root
  before = _file, ours.handlers, ours.propagate, root.handlers
  verbosity, levels = absl_logging.get_verbosity(), {ours: ours.level, root: root.level}
  _file, ours.handlers, ours.propagate = file, [console, to_file], False
  absl_logging.set_verbosity(absl_logging.INFO)  # TensorFlow resets the level to this as it saves.
  ours.setLevel(logging.INFO)
  root.handlers = [*(root.handlers or [console]), to_file]
  try:
    yield file
  finally:
    _file, ours.handlers, ours.propagate, root.handlers = before
    absl_logging.set_verbosity(verbosity)
    for logger, level in levels.items():
      logger.setLevel(level)
    with contextlib.suppress(OSError):
      file.close()


def detail(message: str) -> None:
  """Logs to the file alone."""
  absl_logging.info("%s", message, extra={"file_only": True})


def describe(outcome: Outcome) -> str:
  if not outcome.failed:
    return outcome.message
  where = f" on {outcome.task}" if outcome.task else ""
  gap = "\n" if outcome.message.startswith("Traceback") else " "
  return f"Error{where}:{gap}{outcome.message}"


def describe_error(error: Exception) -> str:
  task = error.task if isinstance(error, errors.LockstepError) else ""
  return describe(Outcome.of_error(error, task))


def stderr_to_file() -> contextlib.AbstractContextManager[None]:
  """Diverts stderr to the log file, for native libraries that no setting silences as they load."""
  return _stderr_to(_file) if _file else contextlib.nullcontext()


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
  """For a command with no log. Another process filters stderr, so a crash's last words get out."""
  words = "grep", "-av", "-e", "^I0000 ", "-e", "^WARNING: All log messages before"
  with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=2) as grep, _stderr_to(grep.stdin):
    yield


@contextlib.contextmanager
def _stderr_to(file: Any) -> Iterator[None]:
  sys.stderr.flush()
  original = os.dup(2)
  os.dup2(file.fileno(), 2)
  try:
    yield
  finally:
    with contextlib.suppress(OSError):
      sys.stderr.flush()
    os.dup2(original, 2)
    os.close(original)
