"""The `train` command."""

import argparse
import contextlib
import gc
import os
import signal
import sys

from trainer import errors
from trainer.cluster import launch, logs
from trainer.config import Config
from trainer.run import api
from trainer.system import compile_cache, stack


def run(arguments: argparse.Namespace) -> int:
  """Returns the exit status."""
  tasks = {name: getattr(arguments, name) for name in ("workers", "actors", "evaluator")}
  if arguments.dry_run:
    stack.check()
    launch.check_counts(arguments.workers, arguments.actors)
    config = Config(tuple(arguments.gin_file), tuple(arguments.gin_param))
    config.check()
    with logs.without_chatter(), stack.importing():
      from trainer.cli import dry_run  # It takes seconds, so bad syntax is reported first.

    print(dry_run.describe(config, **tasks), end="")
    return errors.EXIT_DONE

  signal.signal(signal.SIGINT, lambda *_: os._exit(errors.EXIT_FAILED))  # For a second Ctrl-C.
  compile_cache.enable()
  gc.freeze()  # Then `train` leaves TensorFlow's modules frozen too, and the exit is quicker.
  places = {"run_dir": arguments.run_dir, "redis_url": arguments.redis_url}
  try:
    finished = api.train(arguments.gin_file, arguments.gin_param, **places, **tasks).finished
  except KeyboardInterrupt:
    finished = False
  except Exception as error:
    with contextlib.suppress(OSError):  # The terminal may be gone.
      print(logs.describe_error(error), file=sys.stderr)
    return error.exit_status if isinstance(error, errors.LockstepError) else errors.EXIT_FAILED
  return errors.EXIT_DONE if finished else errors.EXIT_PREEMPTED
