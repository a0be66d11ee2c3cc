"""The commands that use a trained policy: `evaluate`, `collect` and `export`."""

import argparse
import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from absl import logging

from trainer import config, errors
from trainer.acting import evaluation
from trainer.acting.recorder import Recorder
from trainer.acting.return_judge import ReturnJudge
from trainer.algorithm import Algorithm
from trainer.cluster import gpus
from trainer.cluster.mirror import urls
from trainer.cluster.task import Task
from trainer.data import convert, specs
from trainer.learner.runtime import Runtime
from trainer.learner.settings import Run
from trainer.run import assemble, deployment
from trainer.rundir import export as export_lib
from trainer.rundir import portable
from trainer.stage import Stage
from trainer.system import durable, files, ledger


@contextlib.contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[tuple[Run, assemble.Stored, Algorithm]]:
  """The settings of a run, with any further bindings; the chosen weights; and its algorithm."""
  dataset = getattr(arguments, "dataset", None)
  saved = assemble.find(arguments.run_dir, arguments.checkpoint, dataset)
  spec, bindings = saved.spec, tuple(arguments.gin_param)
  if spec.acts_for != next(iter(spec.action_units), None):
    # The run's own environment takes the actions of its mixture's first dataset.
    bindings = "Run.environment = None", "Evaluation.environment = None", *bindings
  config.Config((str(saved.config),), bindings).load()
  with config.building():
    run = Run()
    if getattr(arguments, "seed", None) is not None:
      run.seed = arguments.seed
    yield run, saved, assemble.trained(run, saved)


def _settings(arguments: argparse.Namespace, **settings: Any) -> evaluation.Evaluation:
  if arguments.episodes is not None:
    settings["episodes"] = arguments.episodes
  if arguments.sample:
    settings["greedy"] = False
  return evaluation.Evaluation(**settings)


def _nothing_to_play(settings: evaluation.Evaluation, agent: Algorithm) -> errors.InputError:
  advice = "" if settings.episodes else " Give --episodes=N above 0."
  reason = assemble.why_no_evaluation(settings, agent)
  return errors.InputError(f"There is nothing to play: {reason}{advice}")


def stage_of(run: Run, saved: assemble.Stored) -> Stage:
  """Where a run is evaluated, for a command that plays there in its own way."""
  runtime = Runtime(jit=run.jit, eager=run.eager)
  return assemble.stage(run, saved.spec, runtime, Task.local(), evaluation.Evaluation())


def is_scripted(name: str) -> bool:
  """Whether it is a word that names nothing on disk, and so a scripted player of the game."""
  return name.isidentifier() and not os.path.exists(name)


def opponent(name: str, checkpoint: str = "best") -> Algorithm | str:
  """Another run, or the name of a scripted player."""
  return name if is_scripted(name) else assemble.other_run(name, checkpoint)


def evaluate(arguments: argparse.Namespace) -> dict[str, Any]:
  if arguments.video:
    ledger.check_marked(video_path := pathlib.Path(arguments.video).expanduser(), "--video")
  if arguments.games:
    ledger.check_marked(games_path := pathlib.Path(arguments.games).expanduser(), "--games")
  gpus.usable()
  with opened(arguments) as (run, saved, agent):
    settings = _settings(arguments, video_frames=1000 if arguments.video else 0)
    request: dict[str, Any] = {
      "opponent": opponent(arguments.opponent) if arguments.opponent else None
    }
    games: list[str] = []
    if arguments.games:
      request["save_game"] = lambda game: games.append(json.dumps(game | {"note": ledger.MARK}))
    runtime = Runtime(jit=run.jit, eager=run.eager)
    judge = assemble.judge(run, saved.spec, agent, runtime, Task.local(), settings, **request)
    if not judge:
      raise _nothing_to_play(settings, agent)
    for flag in ("opponent", "games"):
      if getattr(arguments, flag) and not judge.takes_opponent:
        raise errors.InputError(f"--{flag}: {type(agent).__name__} is not scored in a match.")
    config.check_all_used(params_only=True)
    metrics = judge.figures(judge.play(range(settings.episodes)))
    if arguments.games:
      durable.replace(games_path, "".join(f"{game}\n" for game in games).encode())
    if video := evaluation.take_video(judge):
      durable.replace(video_path, video)
    elif arguments.video:
      logging.warning("--video: the evaluation of %s records no video.", type(agent).__name__)
  return {"checkpoint": urls.shown(saved.path)} | metrics


def collect(arguments: argparse.Namespace) -> dict[str, Any]:
  gpus.usable()
  with opened(arguments) as (run, saved, agent):
    settings = _settings(arguments, video_frames=0)
    runtime = Runtime(jit=run.jit, eager=run.eager)
    stage = assemble.stage(run, saved.spec, runtime, Task.local(), settings)
    if not (stage.environment and settings.episodes and agent.can_act):
      raise _nothing_to_play(settings, agent)
    # A policy trained on these episodes is then evaluated on others.
    stage = dataclasses.replace(stage, seed=stage.seed + 1)
    judge = ReturnJudge(stage, settings.trial(), agent, saved.spec, runtime)
    config.check_all_used(params_only=True)
    environment = stage.environment
    out = files.normal(arguments.out)
    spec = specs.Spec(environment.fields, {}, environment.metadata)
    with convert.collecting(out), contextlib.closing(Recorder(out, spec)) as recorder:
      tally = judge.play(range(settings.episodes), recorder=recorder)
  return {"checkpoint": urls.shown(saved.path), "dataset": arguments.out} | judge.figures(tally)


def export(arguments: argparse.Namespace) -> dict[str, Any]:
  if arguments.format in portable.FILES:  # LiteRT has no 16-bit kernels. Weights are float32.
    arguments.gin_param = [*arguments.gin_param, 'Run.precision = "float32"']
  with opened(arguments) as (run, saved, agent):
    default = "export" if arguments.format == "saved_model" else f"export_{arguments.format}"
    default += f"_{arguments.dataset}" if arguments.dataset else ""
    if isinstance(saved, export_lib.Export) and not arguments.out:
      raise errors.InputError(f"{saved.path} is an export already. Give OUT, or its run.")
    out = os.path.expanduser(
      arguments.out or os.path.join(urls.shown(saved.config.parent), default)
    )
    interface = deployment.interface(run, saved.spec)
    config.check_all_used(params_only=True)
    with urls.exporting(out) as folder:
      export_lib.write(agent, saved, folder, arguments.format, interface, arguments.gin_param)
  return {"checkpoint": urls.shown(saved.path), "export": out}
