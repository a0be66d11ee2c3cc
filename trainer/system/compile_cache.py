"""Keeps XLA's compiled CPU code between runs.

TensorFlow can load and save executables in a folder, but a damaged file or a full disk there ends
the run. So it is given a temporary folder of this process's own. Entries whose checksum is right
are copied into that from the cache, and new ones are copied back as far as the disk allows.

TensorFlow finds an entry by its whole computation, so an entry cannot change a result. The cache
adds what the computation leaves out: the processor, the version, XLA's flags and the threads.
"""

import atexit
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pathlib
import platform
import shutil
import tempfile
import threading
from collections.abc import Iterator

import google_crc32c
import psutil

from trainer.system import host, xla_options

VARIABLE = "LOCKSTEP_COMPILE_CACHE"  # A folder, or "off".
PROGRAM_BYTES = 128 << 20  # A start reads all of one program's entries.
TOTAL_BYTES = 2 << 30

_FLAG = "--tf_xla_persistent_cache_directory="
_PREFIX = "lockstep-xla-"
_SAVE_SECONDS = 2.0

# The folder that TensorFlow was told of, while no program is using it.
_idle_staging: list[pathlib.Path] = []


@contextlib.contextmanager
def using(program: str) -> Iterator[None]:
  """After `enable`, reuses what was compiled under the name `program`, and keeps what is new."""
  folder = None
  with contextlib.suppress(OSError, RuntimeError):  # There may be no home, or a read-only one.
    folder = _folder(program) if _idle_staging else None
  if not folder:
    yield
    return
  staging = _idle_staging.pop()
  known, done = _load(folder, staging), threading.Event()

  def keep_saving() -> None:  # So that a process that is killed has not compiled in vain.
    while not done.wait(_SAVE_SECONDS):
      _save(staging, folder, known)

  saver = threading.Thread(target=keep_saving, daemon=True)
  saver.start()
  try:
    yield
  finally:
    done.set()
    saver.join()
    _save(staging, folder, known)
    shutil.rmtree(staging, ignore_errors=True)  # TensorFlow makes it again if it needs to.
    _idle_staging.append(staging)


@functools.cache
def enable() -> None:
  """Tells TensorFlow of the temporary folder, unless the cache is off or the user has their own.

  TensorFlow reads its flags once and for good. So call this before it is imported, and only in a
  process that is Lockstep's own.
  """
  flags = os.environ.get("TF_XLA_FLAGS", "").split()
  flags = [flag for flag in flags if _PREFIX not in flag]  # That one is a parent process's.
  os.environ["TF_XLA_FLAGS"] = " ".join(flags)
  if os.environ.get(VARIABLE) == "off" or any(flag.startswith(_FLAG) for flag in flags):
    return
  if shutil.disk_usage(tempfile.gettempdir()).free < 8 * PROGRAM_BYTES:
    return
  for stale in pathlib.Path(tempfile.gettempdir()).glob(f"{_PREFIX}{_process_space()}-*-*"):
    if not psutil.pid_exists(int(stale.name.split("-")[3])):
      shutil.rmtree(stale, ignore_errors=True)
  private = pathlib.Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{_process_space()}-{os.getpid()}-"))
  atexit.register(shutil.rmtree, private, ignore_errors=True)
  flags += [f"{_FLAG}{private / 'entries'}", "--tf_xla_persistent_cache_device_types=CPU"]
  os.environ["TF_XLA_FLAGS"] = " ".join(flags)
  _idle_staging.append(private / "entries")


def _process_space() -> str:
  """Tells apart the users, hosts and containers that share a temporary folder."""
  namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
  return _digest(os.getuid(), platform.node(), namespace)[:8]


def _folder(program: str) -> pathlib.Path | None:
  """The program's part of the cache, which only this user can write to, as it holds code."""
  named = os.environ.get(VARIABLE) or os.path.join(host.cache_home(), "xla")
  root = pathlib.Path(named, "v1").expanduser()
  root.mkdir(0o700, parents=True, exist_ok=True)
  if root.stat().st_uid != os.getuid() or root.stat().st_mode & 0o022:
    return None
  settings = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_NUM_INTRAOP_THREADS")]
  settings += [xla_options.GENERAL, xla_options.SERIAL]
  folder = root / _digest(program, _machine(), host.cores(), settings)
  folder.mkdir(exist_ok=True)
  folder.touch()  # The programs that were started longest ago are the first to go.
  return folder


@functools.cache
def _machine() -> list[str]:
  lines = pathlib.Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
  processor = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU "))]
  return [*processor, importlib.metadata.version("tensorflow")]


def _digest(*parts: object) -> str:
  return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _seal(content: bytes) -> str:
  return f".{google_crc32c.value(content):08x}"


def _load(folder: pathlib.Path, staging: pathlib.Path) -> set[str]:
  """Copies the sound entries, removes the damaged ones, and returns the names of the former."""
  staging.mkdir(exist_ok=True)
  known = set()
  for entry in folder.glob("*.pb.*"):
    with contextlib.suppress(OSError):  # Another run may be trimming the cache.
      if _seal(content := entry.read_bytes()) != entry.suffix:
        entry.unlink()
        continue
      (staging / "copying").write_bytes(content)
      (staging / "copying").replace(staging / entry.stem)
      known.add(entry.stem)
  return known


def _save(staging: pathlib.Path, folder: pathlib.Path, known: set[str]) -> None:
  """Copies new entries into the cache. One that a crash cuts short fails its checksum."""
  new = [entry for entry in staging.glob("*.pb") if entry.name not in known]
  known.update(entry.name for entry in new)
  with contextlib.suppress(OSError):
    for entry in new:
      content = entry.read_bytes()
      (folder / (entry.name + _seal(content))).write_bytes(content)
    if new:
      _trim(folder)


def _trim(folder: pathlib.Path) -> None:
  """Removes the program's oldest entries, and then whole programs, until both limits hold."""
  size = 0
  for entry in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
    if (size := size + entry.stat().st_size) > PROGRAM_BYTES:
      entry.unlink()
  size = 0
  for program in sorted(folder.parent.glob("[0-9a-f]" * 24), key=os.path.getmtime, reverse=True):
    if (size := size + sum(map(os.path.getsize, program.iterdir()))) > TOTAL_BYTES:
      shutil.rmtree(program)
