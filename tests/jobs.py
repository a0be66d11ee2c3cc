"""`trainer.main` in a new process, with one of this module's functions in place of its job."""

import functools
import signal
import subprocess
import sys

from tools import runs
from trainer import main
from trainer.run import api


def train(job, run_dir, *arguments):
  """Returns the exit status."""
  flags = runs.command(run_dir, *arguments)[3:]
  command = [sys.executable, "-m", __name__, job.__name__, *flags]
  return subprocess.run(command, cwd=runs.ROOT, check=False).returncode


def plain(configuration, run_dir, task):
  from trainer.run import job

  return job.run(configuration, run_dir, task)


def two_devices(configuration, run_dir, task):
  """Splits the CPU of each worker in two."""
  task.strategy = functools.partial(task.strategy, devices=2)
  return plain(configuration, run_dir, task)


def stopped_in_an_update(configuration, run_dir, task):
  def report(phase, report=task.report):
    report(phase)
    if phase == "update" and not task.stop_requested:
      signal.raise_signal(signal.SIGTERM)

  task.report = report
  return plain(configuration, run_dir, task)


def with_kernels_for_a_gpu(configuration, run_dir, task):
  from tools.gpu import kernels

  with kernels.watching() as on_a_gpu:
    status = plain(configuration, run_dir, task)
  assert on_a_gpu.checked and not on_a_gpu.failing, on_a_gpu.failing
  return status


if __name__ == "__main__":
  api.JOB = f"tests.jobs:{sys.argv.pop(1)}"
  main.main()
