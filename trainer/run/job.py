"""One task's work, from its configuration to its exit status."""

import contextlib
import math
import pathlib
from typing import Any

from absl import logging

from trainer import config, errors
from trainer.acting import environments, evaluation
from trainer.cluster import run_directory
from trainer.cluster.task import Task
from trainer.data.lanes import Lanes
from trainer.graph import variables
from trainer.learner.learner import Learner
from trainer.learner.runtime import Runtime
from trainer.learner.settings import Run
from trainer.loop import progress
from trainer.loop.epochs import Epochs
from trainer.loop.source import Setup, Source
from trainer.loop.stopwatch import Stopwatch
from trainer.run import assemble, deployment
from trainer.rundir import export, metrics_writer, resume, status
from trainer.rundir.checkpoint import Checkpoint
from trainer.rundir.saver import Checkpoints
from trainer.sources.online import Online
from trainer.system import durable

_DEFAULT_LANES = 8


def run(configuration: config.Config, run_dir: pathlib.Path, task: Task) -> int:
  """Trains, acts or evaluates, as the task's role says."""
  configuration.load()
  with config.building(), contextlib.ExitStack() as cleanup:
    cleanup.callback(environments.release)
    agreed = {"the configuration": configuration.digest()} | resume.versions()
    task.coordinator.reduce("their configuration and versions", agreed, "same")
    strategy = task.strategy()  # Before an environment in the settings can run a TensorFlow op.
    environments.probe_seed.set(task.index)
    settings = Run()
    runtime = Runtime(strategy, settings.jit, settings.eager, settings.exchange)
    if task.role != "worker":
      _assist(Setup(settings, run_dir, task, runtime, Lanes(1), Stopwatch(task.report)))
      return errors.EXIT_DONE
    checkpoints = Checkpoints(run_dir, task)
    if saved := checkpoints.latest():
      settings.environment = environments.as_trained(settings.environment, saved.spec)
    lanes = choose_lanes(settings, runtime.replicas, task, saved)
    setup = Setup(settings, run_dir, task, runtime, lanes, Stopwatch(task.report))
    stamps = task.coordinator.reduce("data stamps", [status.data_stamp(configuration)], "join")
    identity = {"config_sha256": configuration.digest(), "data_stamps": sorted(set(stamps) - {""})}
    with contextlib.suppress(errors.StopRequestedError):
      source = cleanup.enter_context(contextlib.closing(assemble.source(setup)))
    if task.coordinator.reduce("opening the data", int(task.stop_requested)):
      return errors.EXIT_PREEMPTED
    task.coordinator.reduce("their data", source.identity, "same")
    return _train(identity, setup, source, checkpoints, saved)


def choose_lanes(settings: Run, replicas: int, task: Task, saved: Checkpoint | None) -> Lanes:
  count = saved.state["lanes"] if saved else settings.lanes or max(_DEFAULT_LANES, replicas)
  if replicas > count:
    raise errors.InputError(
      f"This run has {count} lanes (Run.lanes, fixed at its first launch), too few for "
      f"{replicas} replicas. Use fewer, or start a new run with more lanes."
    )
  return Lanes(count, task.rank, task.workers)


def _assist(setup: Setup) -> None:
  """The work of an actor or the evaluator."""
  source = assemble.source(setup)
  with contextlib.suppress(errors.InputError, OSError):  # Its weights come from the workers.
    source.spec.architectures.update(Checkpoint.find(setup.run_dir, "last").spec.architectures)
  algorithm = assemble.algorithm(setup.run, source.spec)
  if setup.task.role == "actor":
    assert isinstance(source, Online)
    source.serve(algorithm)
    return
  task, settings = setup.task, evaluation.Evaluation()
  if judge := assemble.judge(setup.run, source.spec, algorithm, setup.runtime, task, settings):
    evaluation.serve(task, settings, judge, algorithm)


def build(setup: Setup, source: Source, checkpoints: Checkpoints) -> tuple[Learner, Epochs]:
  """Makes the rest of a worker, and checks that every binding has had an effect."""
  settings, task = setup.run, setup.task
  with setup.runtime.creating_variables():
    algorithm = assemble.algorithm(settings, source.spec)
  learner = source.attach(algorithm)
  scoring = evaluation.Evaluation()
  judge = assemble.judge(settings, source.spec, algorithm, setup.runtime, task, scoring)
  if task.has_evaluator and not judge:
    raise errors.InputError("The evaluator has nothing to do: set Evaluation.environment.")
  if not judge:
    logging.info("There is no evaluation: %s", assemble.why_no_evaluation(scoring, algorithm))
  evaluator = evaluation.Evaluator(setup, scoring, judge, algorithm) if judge else None
  epochs = Epochs(setup, source, learner, checkpoints, evaluator)
  config.check_all_used()
  return learner, epochs


def _train(
  identity: dict[str, Any],
  setup: Setup,
  source: Source,
  checkpoints: Checkpoints,
  saved: Checkpoint | None,
) -> int:
  task, run_dir = setup.task, setup.run_dir
  task.report("build")
  if saved:
    with resume.naming_changes(saved, config.bindings()):
      resume.refuse_other_fields(saved, source.spec)
    source.spec.architectures.update(saved.spec.architectures)
  learner, epochs = build(setup, source, checkpoints)
  if task.is_chief and export.is_possible(learner.algorithm):
    export.check_destination(run_dir / "export")
  epochs.start(saved, config.dump(), config.bindings())
  if task.is_chief:
    (run_dir / status.RESULT).unlink(missing_ok=True)
    run_directory.claim(run_dir, "config.gin")
    durable.replace(run_dir / "config.gin", config.dump().encode())
    size = sum(math.prod(v.shape) for v in learner.trained.values())
    logging.info(
      "%s has %s trainable parameters, and makes %s updates an epoch on %d replica(s).",
      *(
        type(learner.algorithm).__name__,
        f"{size:,}",
        f"{source.steps_per_epoch:,}",
        setup.runtime.replicas,
      ),
    )

  if not epochs.run():
    logging.info("Saved at step %d.", epochs.counters.step)
    if task.stopped_by_callback:
      _export(setup, learner)
    return errors.EXIT_PREEMPTED
  digest = variables.sha256(variables.read(learner.weights))
  task.coordinator.reduce("their final weights", digest, "same")
  if task.is_chief:
    _conclude(identity, setup, learner, epochs, digest)
  task.coordinator.barrier("finish")
  return errors.EXIT_DONE


def _conclude(
  identity: dict[str, Any], setup: Setup, learner: Learner, epochs: Epochs, digest: str
) -> None:
  """Exports the best checkpoint, and writes the result, which marks the run as finished."""
  run_dir, row, best = setup.run_dir, epochs.counters.row, epochs.stopping.state
  if epochs.stopping.exhausted:
    logging.info("Stopped early: nothing improved for %d epochs.", best["stale"])
  _export(setup, learner)
  result = {
    "version": status.VERSION,
    "epochs": row["epoch"],
    "step": row["step"],
    "restarts": setup.task.restarts,
    "weights_sha256": digest,
    "metrics": row,
    "stopped_early": epochs.stopping.exhausted,
    "best_checkpoint": best["best"],
    "best_metrics": best["row"],
    **identity,
    "traces": max((f.experimental_get_tracing_count() for f in setup.runtime.functions), default=0),
  }
  setup.task.check_current()
  run_directory.claim(run_dir, status.RESULT)
  durable.replace(run_dir / status.RESULT, metrics_writer.to_json(result, indent=2).encode())
  logging.info("Finished after %d epochs: %s", row["epoch"], progress.headline(row))


def _export(setup: Setup, learner: Learner) -> None:
  """Exports the best checkpoint, if the algorithm can act."""
  if not export.is_possible(learner.algorithm):
    return
  run_dir = setup.run_dir
  setup.task.report("export")
  try:
    chosen = Checkpoint.find(run_dir)
  except errors.InputError as error:
    logging.warning("%s Exporting the last one.", error)
    chosen = Checkpoint.find(run_dir, "last")
  setup.task.check_current()
  algorithm, interface = (
    assemble.trained(setup.run, chosen),
    deployment.interface(setup.run, chosen.spec),
  )
  export.write(algorithm, chosen, run_dir / "export", interface=interface)
  logging.info("Exported epoch %d to %s.", chosen.state["epoch"] - 1, run_dir / "export")
