"""Other libraries' methods, for side-by-side benchmarks. Each is installed in a venv of its own."""

import contextlib
import json
import os
import pathlib
import subprocess
import sys
import venv
from collections.abc import Callable, Iterator
from typing import Any

_HERE = pathlib.Path(__file__).resolve().parent
_VENVS = _HERE.parent.parent / "build" / "peers"
# Its loader needs little of what it asks for, and runs on a newer PyTorch than it allows.
_WITHOUT_DEPENDENCIES = {"lerobot": "lerobot==0.4.4"}
# Small operations are often faster on one thread, under PyTorch and under XLA.
_SERIAL = {
  "OMP_NUM_THREADS": "1",
  "XLA_FLAGS": "--xla_cpu_enable_concurrency_optimized_scheduler=false "
  "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=10000000",
}


def measure(name: str, method: str, *arguments: str) -> float:
  """Runs the script `<name>_<method>.py`, and returns the steps per second that it reports."""
  return float(report(name, method, *arguments)["steps_per_second"])


def report(name: str, method: str, *arguments: str) -> dict[str, float]:
  """Runs that script, and returns all that it reports."""
  ended = subprocess.run(command(name, method, *arguments), check=True, stdout=subprocess.PIPE)
  return json.loads(ended.stdout.splitlines()[-1])


@contextlib.contextmanager
def warmed(name: str, method: str, serial_too: bool = True) -> Iterator[Callable[..., float]]:
  """Keeps a script that serves `timing` running, so that it compiles only once.

  Yields a function from the seconds to spend, and the script's arguments, to steps per second.
  With `serial_too` that is the better of two processes, of which one has `_SERIAL`.
  """
  options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
  with contextlib.ExitStack() as cleanup:
    processes = [
      cleanup.enter_context(
        subprocess.Popen(command(name, method), env=os.environ | own, **options)
      )
      for own in ([{}, _SERIAL] if serial_too else [{}])
    ]
    yield lambda seconds, **arguments: max(
      _ask(process, arguments | {"seconds": seconds}) for process in processes
    )


def _ask(process: subprocess.Popen[str], request: dict[str, Any]) -> float:
  print(json.dumps(request), file=process.stdin, flush=True)
  for line in process.stdout or ():
    if line.startswith("steps_per_second"):
      return float(line.split()[1])
  raise subprocess.CalledProcessError(process.wait(), process.args)


def command(name: str, method: str, *arguments: str) -> list[str]:
  """The command for the script `<name>_<method>.py`, whose peer is installed if need be."""
  names = sorted(path.stem for path in _HERE.glob("*.txt"))
  if name not in names:
    raise ValueError(f"There is no peer {name!r}. Choose from {', '.join(names)}.")
  return [str(_install(name)), str(_HERE / f"{name}_{method}.py"), *arguments]


def _install(name: str) -> pathlib.Path:
  """Returns the peer's interpreter, installing it unless its requirements are there already."""
  home, requirements = _VENVS / name, _HERE / f"{name}.txt"
  python, installed = home / "bin" / "python", home / "installed.txt"
  if not (python.exists() and installed.exists()) or (
    installed.read_bytes() != requirements.read_bytes()
  ):
    print(f"Installing {name} in {home}", file=sys.stderr)
    venv.create(home, clear=True, symlinks=True, with_pip=True)
    pip = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "-r", requirements], check=True)
    if name in _WITHOUT_DEPENDENCIES:
      subprocess.run([*pip, "--no-deps", _WITHOUT_DEPENDENCIES[name]], check=True)
    installed.write_bytes(requirements.read_bytes())  # Last, so a broken install is done again.
  return python
