"""Runs the command that the arguments name, prints its result, and exits."""

import argparse
import ast
import contextlib
import io
import json
import pathlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from absl import logging

from trainer import errors
from trainer.cli import comparison, flags, plot, preview, sweep, train
from trainer.cluster import logs
from trainer.cluster.mirror import folder, urls
from trainer.config import Config
from trainer.data import catalog, summary
from trainer.rundir import status
from trainer.system import shipped, stack


def main(argv: Sequence[str] | None = None) -> NoReturn:
  """`argv` holds the arguments, without the program's name."""
  if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a path's characters.
    sys.stdout.reconfigure(errors="backslashreplace")
  stack.own_process = True
  try:
    arguments = flags.parse(sys.argv[1:] if argv is None else argv)
    logging.use_python_logging(quiet=True)
    if arguments.command == "train":
      sys.exit(train.run(arguments))
    result, text = _run(arguments)
  except errors.LockstepError as error:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(error.exit_status)
  except KeyboardInterrupt:
    sys.exit("Interrupted. A dataset that was being collected holds the steps so far.")
  with contextlib.suppress(BrokenPipeError):  # As when piped into `head`.
    print(json.dumps(result, indent=2) if arguments.json else text, flush=True)
  sys.exit(sweep.exit_status(result) if arguments.command == "sweep" else errors.EXIT_DONE)


def _describe_data(arguments: argparse.Namespace) -> dict[str, Any]:
  try:
    field_map = ast.literal_eval(arguments.field_map or "None")
  except (ValueError, SyntaxError):
    raise errors.InputError(
      "--field_map should be a dictionary, such as \"{'action': 'a'}\"."
    ) from None
  names = arguments.observation, arguments.action
  options = catalog.ImportOptions(*names, field_map, arguments.skip_damaged, arguments.encoding)
  if arguments.command == "import":
    return summary.describe([catalog.import_to(arguments.paths, arguments.out, options)])
  if arguments.preview:
    preview.check(out := pathlib.Path(arguments.preview).expanduser())
  elif arguments.episode is not None:
    raise errors.InputError("--episode chooses what to draw. Give --preview=FILE too.")
  cache = arguments.cache_dir
  datasets = catalog.resolve(arguments.paths, options=options, cache_dir=cache, setting="inspect")
  if arguments.preview:
    preview.save(datasets, arguments.episode or 0, out)
  return summary.describe(datasets)


def _sweep(arguments: argparse.Namespace) -> list[dict[str, Any]]:
  base = Config(tuple(arguments.gin_file), tuple(arguments.gin_param))
  runs = sweep.Sweep(base, arguments.out, arguments.workers, arguments.actors)
  cells = sweep.cells(arguments.grid, arguments.method, arguments.tasks)
  return runs.run(cells, arguments.seeds, arguments.parallel)


def _is_run(place: str) -> bool:
  return urls.is_run(place) or status.is_run(pathlib.Path(place).expanduser())


def _run(arguments: argparse.Namespace) -> tuple[Any, str]:
  """A command's result, and its form as text."""
  result: Mapping[str, Any]
  if arguments.command == "sweep":
    summaries = _sweep(arguments)
    return summaries, sweep.render(summaries)
  if arguments.command == "configs":
    result = shipped.configs()
  elif arguments.command == "plot":
    runs = comparison.find_runs(arguments.paths)
    groups = comparison.groups(runs, arguments.ignore, arguments.task, arguments.label)
    result = plot.draw(groups, arguments.out, arguments.tag, arguments.x, arguments.normalize)
    return result, plot.render(result)
  elif arguments.command == "inspect" and _is_run(arguments.paths[0]):
    if arguments.preview:
      raise errors.InputError("--preview draws data. For a run, use `evaluate --video`.")
    result = status.describe(urls.local(arguments.paths[0], folder.RESULTS))
  elif arguments.command in ("inspect", "import"):
    result = _describe_data(arguments)
    return result, summary.render(result)
  else:
    stack.check()
    with logs.without_chatter(), stack.importing():
      from trainer.cli import commands, play, tournament  # They take seconds to import.

    if arguments.command == "tournament":
      result = tournament.run(arguments)
      return result, tournament.render(result)
    command = play.run if arguments.command == "play" else getattr(commands, arguments.command)
    result = command(arguments)
  return result, _render(result)


def _render(result: Mapping[str, Any], indent: str = "") -> str:
  width, lines = max(map(len, result), default=0) + 2, []
  for name, value in result.items():
    if isinstance(value, Mapping):
      lines += [indent + name, _render(value, indent + "  ")] if value else []
    else:
      value = ", ".join(value) if isinstance(value, list) else value
      lines.append(
        f"{indent}{name:<{width}}{f'{value:.6g}' if isinstance(value, float) else value}"
      )
  return "\n".join(lines)
