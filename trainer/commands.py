"""The commands that use a trained policy: `evaluate`, `collect` and `export`."""

import argparse
import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

from trainer import assemble, config, errors
from trainer.acting import evaluation
from trainer.acting.recorder import Recorder
from trainer.cluster.task import Task
from trainer.data import specs
from trainer.loop import durable
from trainer.loop import export as export_lib
from trainer.loop.checkpoint import Checkpoint
from trainer.loop.runtime import Runtime
from trainer.loop.settings import Run


@contextlib.contextmanager
def _opened(arguments: argparse.Namespace) -> Iterator[tuple[Run, Checkpoint]]:
  """The settings of a run, with any further bindings, and the chosen checkpoint."""
  saved = Checkpoint.find(arguments.run_dir, arguments.checkpoint)
  files = (str(saved.path.parent.parent / "config.gin"),)
  config.Config(files, tuple(arguments.gin_param)).load()
  with config.building():
    yield Run(), saved


def _player(
  run: Run, saved: Checkpoint, arguments: argparse.Namespace, **settings: Any
) -> evaluation.Player:
  if arguments.episodes is not None:
    settings["episodes"] = arguments.episodes
  if arguments.sample:
    settings["greedy"] = False
  if arguments.seed is not None:
    run.seed = arguments.seed
  agent, runtime = assemble.trained(run, saved), Runtime(jit=run.jit, eager=run.eager)
  chosen = evaluation.Evaluation(**settings)
  player = assemble.player(run, saved.spec, agent, runtime, Task.local(), chosen)
  if not player:
    raise errors.InputError(
      "There is nothing to play. Give --episodes=N above 0 and, if the run has no environment, "
      "--gin_param='Evaluation.environment = @Gym()' --gin_param='Gym.id = \"NAME\"'."
    )
  config.check_all_used(params_only=True)
  return player


def evaluate(arguments: argparse.Namespace) -> dict[str, Any]:
  with _opened(arguments) as (run, saved):
    player = _player(run, saved, arguments, video_frames=1000 if arguments.video else 0)
    figures = evaluation.figures(player.play(range(player.settings.episodes)))
    if player.video:
      durable.replace(pathlib.Path(arguments.video), player.video)
  return {"checkpoint": str(saved.path)} | figures


def collect(arguments: argparse.Namespace) -> dict[str, Any]:
  with _opened(arguments) as (run, saved):
    player = _player(run, saved, arguments, video_frames=0)
    player.seed += 1  # A policy trained on these episodes is then evaluated on others.
    environment = player.environment
    recorder = Recorder(arguments.out, specs.Spec(environment.fields, {}, environment.metadata))
    with contextlib.closing(recorder):
      tally = player.play(range(player.settings.episodes), recorder)
  return {"checkpoint": str(saved.path), "dataset": arguments.out} | evaluation.figures(tally)


def export(arguments: argparse.Namespace) -> dict[str, Any]:
  with _opened(arguments) as (run, saved):
    default = "export" if arguments.format == "saved_model" else f"export_{arguments.format}"
    out = pathlib.Path(arguments.out or saved.path.parent.parent / default).expanduser()
    agent = assemble.trained(run, saved)
    config.check_all_used(params_only=True)
    export_lib.write(agent, saved.spec, out, saved.name, arguments.format)
  return {"checkpoint": str(saved.path), "export": str(out)}
