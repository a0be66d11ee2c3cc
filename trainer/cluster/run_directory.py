"""The run directory's locks, its record of the current generation, and its process ids."""

import contextlib
import errno
import fcntl
import json
import os
import pathlib
import re
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

from absl import logging

from trainer import errors

_RECORD = "generation.json"
_VERSION = 1
# The processes of a launch that was killed a moment ago may still be going.
_LOCK_WAIT_SECONDS = 2.0


def prepare(path: str | None) -> pathlib.Path:
  """Makes the directory, or without a path a fresh one under runs/, and returns it as absolute."""
  if path and re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", path):
    raise errors.InputError(
      f"--run_dir is a {path.partition('://')[0]}:// URL, but must be a path on a file system that "
      "all workers share. Mount the storage, and give the mount's path."
    )
  try:
    if not path:
      os.makedirs("runs", exist_ok=True)
      path = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    run_dir = pathlib.Path(path).expanduser().absolute()
    (run_dir / "logs" / "pids").mkdir(parents=True, exist_ok=True)
    (run_dir / "logs" / "locks").mkdir(exist_ok=True)
    tempfile.TemporaryFile(dir=run_dir).close()
  except OSError as error:
    raise errors.InputError(
      f"The run directory {path or 'runs/'} cannot be written: {error.strerror}. Give another "
      "--run_dir."
    ) from None
  return run_dir


def file_name(task: str) -> str:
  """Returns a task's name as files spell it, since many tools stumble over a colon."""
  return task.replace(":", "-")


@contextlib.contextmanager
def lock(run_dir: pathlib.Path, name: str = "run", patience: float = 0.0) -> Iterator[None]:
  """Holds the whole run, or one task's place in it. The system frees a dead process's lock.

  A network file system frees a dead machine's only when its lease ends, so a lock that is held from
  another host is waited for, for `patience` seconds.

  Raises:
    InputError: if a live process holds it.
  """
  descriptor = os.open(run_dir / "logs" / "locks" / file_name(name), os.O_RDWR | os.O_CREAT, 0o666)
  try:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while not _try_lock(descriptor, run_dir):
      holder = os.pread(descriptor, 300, 0).decode(errors="replace") or "another process"
      remote = " on " in holder and not holder.endswith(f" on {socket.gethostname()}")
      if time.monotonic() > deadline + remote * patience:
        raise errors.InputError(
          f"{run_dir} is in use by a live run ({holder}). Stop that, or give another --run_dir."
        )
      time.sleep(0.05)
    with contextlib.suppress(OSError):
      os.ftruncate(descriptor, 0)
      os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    yield
  finally:
    os.close(descriptor)


def _try_lock(descriptor: int, run_dir: pathlib.Path) -> bool:
  try:
    # Unlike flock, this is not inherited by forked environments, which may outlive us.
    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
  except OSError as error:
    if error.errno in (errno.EACCES, errno.EAGAIN):
      return False
    logging.warning("%s has no file locks, so a second launch would not be refused.", run_dir)
  return True


def current_generation(run_dir: pathlib.Path) -> str | None:
  return _read_record(run_dir).get("generation")


def claim_generation(run_dir: pathlib.Path) -> str:
  """Records a new generation, after which no older one can commit, and returns its name."""
  starts = _read_record(run_dir).get("starts", 0)
  generation = f"{starts}-{uuid.uuid4().hex[:12]}"
  _write_record(run_dir, generation, starts)
  return generation


def count_start(run_dir: pathlib.Path, generation: str) -> int:
  """Records that the generation's workers are starting. Returns how many did so before."""
  starts = _read_record(run_dir).get("starts", 0)
  _write_record(run_dir, generation, starts + 1)
  return starts


def _read_record(run_dir: pathlib.Path) -> dict[str, Any]:
  try:
    os.listdir(run_dir)  # Makes an NFS client forget what it has cached of the directory.
    record = json.loads((run_dir / _RECORD).read_bytes())
  except (FileNotFoundError, ValueError):
    return {}  # A damaged record costs only the count of restarts.
  if not isinstance(record, dict) or not isinstance(record.get("starts"), int):
    return {}
  if record.get("version") != _VERSION:
    raise errors.InputError(
      f"{run_dir / _RECORD} has version {record.get('version')}, but this Lockstep reads version "
      f"{_VERSION}. Upgrade Lockstep, or give another --run_dir."
    )
  return record


def _write_record(run_dir: pathlib.Path, generation: str, starts: int) -> None:
  try:
    _replace(run_dir / _RECORD, {"generation": generation, "starts": starts})
  except OSError as error:
    raise errors.LockstepError(f"Cannot write {run_dir / _RECORD}: {error.strerror}.") from None


def _replace(path: pathlib.Path, content: dict[str, Any]) -> None:
  draft = path.with_name(f".{path.name}.tmp")
  draft.write_text(json.dumps({"version": _VERSION} | content) + "\n")
  draft.replace(path)


class PidFile:
  """logs/pids/NAME.json, which says what a live task's processes are and what they are doing."""

  def __init__(self, run_dir: pathlib.Path, name: str):
    self._path = run_dir / "logs" / "pids" / f"{file_name(name)}.json"
    self._fixed = {"name": name, "host": socket.gethostname()}
    self._written: dict[str, Any] = {}
    self._due = 0.0

  def update(self, phase: str = "", **fields: Any) -> None:
    """Writes changed fields at once, but a changed phase at most twice a second."""
    content = fields | {"phase": phase}
    if content == self._written:
      return
    if content == self._written | {"phase": phase} and time.monotonic() < self._due:
      return
    self._written, self._due = content, time.monotonic() + 0.5
    with contextlib.suppress(OSError):  # It is a courtesy, and no reason to stop a run.
      _replace(self._path, self._fixed | content)

  def remove(self) -> None:
    with contextlib.suppress(OSError):
      self._path.unlink()
