"""Makes the parts that Gin names, for training and for the commands that use a finished run."""

import dataclasses
import pathlib
from typing import Any

import gin
import keras
import tensorflow as tf

from trainer import config, errors
from trainer.acting import collectors, environments, inference
from trainer.acting.evaluation import Evaluation, with_pulse
from trainer.acting.return_judge import ReturnJudge
from trainer.algorithm import Algorithm
from trainer.cluster.mirror import urls
from trainer.cluster.task import Task
from trainer.data.specs import Spec
from trainer.graph import architectures, keys, variables
from trainer.learner.runtime import Runtime
from trainer.learner.settings import Run
from trainer.loop.source import Setup, Source
from trainer.rundir import export
from trainer.rundir.checkpoint import Checkpoint
from trainer.stage import Judge, Stage

Stored = Checkpoint | export.Export


def source(setup: Setup) -> Source:
  made = setup.run.source(setup)
  rule = "must make a source, as @Records, @OnPolicy and @OffPolicy do"
  config.require(isinstance(made, Source), "Run.source", type(made).__name__, rule)
  return made


def algorithm(run: Run, spec: Spec) -> Algorithm:
  """A new algorithm, whose weights follow from the seed."""
  keras.utils.set_random_seed(keys.digest(run.seed, "weights"))
  return _build(run, spec)


def _build(run: Run, spec: Spec) -> Algorithm:
  keras.config.set_dtype_policy(run.precision)
  with architectures.kept_in(spec.architectures):
    made = run.algorithm(dataclasses.replace(spec, environment=run.environment))
  rule = "must make a subclass of trainer.Algorithm"
  config.require(isinstance(made, Algorithm), "Run.algorithm", type(made).__name__, rule)
  for part in variables.parts(made).values():
    if isinstance(part, Algorithm):  # One from another run has a count of its own already.
      part.__dict__.setdefault("step_counter", made.step_counter)
  if made.can_act and made.has_lazy_layers:  # This builds those that acting needs.
    inference.CompiledPolicy(
      made, spec, Runtime(tf.distribute.get_strategy(), False, run.eager), count=1
    )
  if run.jit and not run.eager and tf.config.list_logical_devices("GPU"):
    for path, variable in variables.named(made).items():
      if variable.dtype == "int32":
        raise errors.InputError(
          f"Run.algorithm: the variable {path} is int32, which TensorFlow cannot keep on a GPU. "
          "Give it dtype=tf.int64."
        )
  return made


def find(path: str | pathlib.Path, checkpoint: str = "best", dataset: str | None = None) -> Stored:
  """The export at `path`, or a checkpoint as `Checkpoint.find` would choose it.

  After training on a mixture, it acts in the units of `dataset`.
  """
  path = urls.local(path)
  if not export.is_export(path):
    return dataclasses.replace(Checkpoint.find(path, checkpoint), dataset=dataset)
  found = export.Export(path)
  found.spec = found.spec.acting_for(dataset)
  return found


def trained(run: Run, saved: Stored) -> Algorithm:
  """An algorithm with stored weights."""
  made = _build(run, saved.spec)
  variables.write(variables.named(made), saved.variables(), saved.path)
  made.step_counter.assign(saved.step if isinstance(saved, export.Export) else saved.state["step"])
  return made


@gin.configurable("Trained")
def other_run(path: str = gin.REQUIRED, checkpoint: str = "best") -> Algorithm:
  """Another run's algorithm, built from that run's own configuration, with its weights.

  Args:
    path: its run directory, one of its checkpoints, or its export. It may be a URL.
    checkpoint: in a run directory: "best", "last" or a checkpoint's name.
  """
  precision = keras.config.dtype_policy()
  try:
    saved = find(path, checkpoint)
    with config.apart(), config.building():
      config.Config((str(saved.config),)).load()
      variables.mark_borrowed(made := trained(Run(), saved))
      return made
  except errors.InputError as error:
    raise errors.InputError(f"Trained.path = {path!r}: {error}") from None
  finally:
    keras.config.set_dtype_policy(precision)


def stage(run: Run, spec: Spec, runtime: Runtime, task: Task, settings: Evaluation) -> Stage:
  """Where evaluation happens. Its environment is None if there is nowhere."""
  environment = environments.for_evaluation(settings.environment or run.environment, spec)
  seed = keys.digest(run.seed, "evaluate")
  place = collectors.stage_of(task, runtime, environment, seed, "evaluate")
  return with_pulse(place, task) if task.role == "evaluator" else place


def judge(
  run: Run,
  spec: Spec,
  agent: Algorithm,
  runtime: Runtime,
  task: Task,
  settings: Evaluation,
  **request: Any,
) -> Judge | None:
  """What evaluates the algorithm, unless evaluation is off or has nowhere to happen.

  `request` has further fields of its `Trial`.
  """
  if not settings.episodes:
    return None
  place, trial = stage(run, spec, runtime, task, settings), settings.trial(**request)
  if own := agent.make_judge(place, trial):
    return own
  return (
    ReturnJudge(place, trial, agent, spec, runtime) if place.environment and agent.can_act else None
  )


def why_no_evaluation(settings: Evaluation, agent: Algorithm) -> str:
  """Why no episode can be played, and what to set."""
  if not settings.episodes:
    return "Evaluation.episodes is 0."
  if not agent.can_act:
    return f"{type(agent).__name__} has no `policy` and no `act` method."
  return (
    "the run names no environment. For a Gymnasium one, add both of these: "
    "--gin_param='Evaluation.environment = @Gym()' --gin_param='Gym.id = \"NAME\"'"
  )
