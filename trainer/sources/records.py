"""The source that trains on recorded rollouts."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from absl import logging

from trainer import config, errors
from trainer.algorithm import Algorithm
from trainer.data import catalog, specs
from trainer.data.episode_set import EpisodeSet
from trainer.data.format import Dataset
from trainer.data.pipeline import Pipeline
from trainer.data.plan import BatchPlan, Sampling
from trainer.data.specs import Arrays, Tensors
from trainer.data.survey import Surveyor
from trainer.graph import keys
from trainer.learner.learner import Learner
from trainer.learner.schedules import Position
from trainer.loop.source import Setup, Source
from trainer.networks.policy import Policy
from trainer.rundir.actions import FlatPolicy
from trainer.rundir.checkpoint import Checkpoint
from trainer.rundir.saver import SourceState
from trainer.sources import rewards
from trainer.sources.action_units import Method
from trainer.sources.mixture import Component, ComponentSettings, Resolve
from trainer.sources.recorded_data import RecordedData
from trainer.sources.records_learner import RecordsLearner, of_component
from trainer.tally import Tally

Stacks = Iterator[tuple[tf.Tensor, Tensors]]


@gin.configurable(denylist=["setup"])
class Records(Source):
  """Offline data: shuffled passes over files, with validation on held-out episodes.

  Args:
    setup: supplied by the loop.
    paths: a path or glob, or a list of them, in any format of `docs/data.md`. A list of
      dictionaries, each with "paths" and a sampling "weight", is a mixture of datasets.
    validation_paths: the validation data, given like `paths`. Without it, the data's own validation
      split is used if there is one, and otherwise random episodes of `paths` are held out.
    validation_share: the fraction of episodes held out for validation, rounded up; 0 for none.
    observation: the name, or names, of the observations to use; None for all.
    action: the name, or names, of the actions to use; None for all.
    field_map: which column, array or feature is which part of a step, if the names do not say.
    skip_damaged: go on past damaged records, and report how much was lost.
    cache_dir: the directory for converted datasets, and for the statistics of large ones.
    shuffle_megabytes: the size of the shuffle buffer, in MiB of stored steps, over all workers.
    epoch_share: the length of an epoch, in passes over the training data.
    overfit_one_batch: train on the first batch again and again, to debug a model.
    encoding: the text encoding of CSV files and saved games, such as "cp1252" or "utf-16".
    rename: new paths for fields of the data, as {"observation/camera": "observation/image_0"}.
    action_normalization: what a mixture aligns, to bring each dataset's continuous actions into
      the units of the first: the 1st and 99th percentiles ("quantile"), the mean and standard
      deviation ("standard"), or the minimum and maximum ("range"). None leaves them as they are.
    discrete_actions: whether integer actions that declare no classes or bounds are discrete. By
      default they are if they run from 0 to below 32, and larger ones are refused as ambiguous.
    allow_extrapolation: train an algorithm such as SAC from files alone, although nothing then
      stops it from overvaluing actions that the data lacks (extrapolation error).
    allow_zero_rewards: take a dataset whose rewards are all 0 as episodes that earned nothing. By
      default an algorithm such as IQL refuses it, since missing rewards are stored as 0 too.
  """

  def __init__(
    self,
    setup: Setup,
    paths: str | Sequence[str | Mapping[str, Any]] = gin.REQUIRED,
    validation_paths: str | Sequence[str] | None = None,
    validation_share: float = 0.05,
    observation: str | Sequence[str] | None = None,
    action: str | Sequence[str] | None = None,
    field_map: Mapping[str, Any] | None = None,
    skip_damaged: bool = False,
    cache_dir: str | None = None,
    shuffle_megabytes: float = 32.0,
    epoch_share: float = 1.0,
    overfit_one_batch: bool = False,
    encoding: str = "utf-8",
    rename: Mapping[str, str] | None = None,
    action_normalization: Method | None = None,
    discrete_actions: bool | None = None,
    allow_extrapolation: bool = False,
    allow_zero_rewards: bool = False,
  ):
    size = shuffle_megabytes
    config.require(size > 0, "Records.shuffle_megabytes", size, "must be positive")
    config.require(epoch_share > 0, "Records.epoch_share", epoch_share, "must be positive")
    config.require(setup.run.batch_size, "Run.batch_size", None, "must be a number for files")
    if setup.task.actors:
      raise errors.InputError("Run.source = @Records has no use for actors. Leave out --actors.")
    self._setup, self._batch_size = setup, setup.run.batch_size or 0
    self._block_bytes, self._epoch_fraction = size * 2**20, epoch_share
    self._overfit, self._allow_zero_rewards = overfit_one_batch, allow_zero_rewards
    options = catalog.ImportOptions(observation, action, field_map, skip_damaged, encoding)
    entries = ComponentSettings(
      paths, validation_paths, validation_share, rename, options, action_normalization
    ).entries()
    self._observations_named = all(entry.options.observation is not None for entry in entries)
    resolve = functools.partial(catalog.resolve, cache_dir=cache_dir, progress=self._converting)
    self._holdout_seed, trained = _beginning(setup)
    self._began_before_checks = self._holdout_seed is None  # Such a run must still resume.
    self._may_extrapolate = allow_extrapolation or self._began_before_checks
    if self._began_before_checks:
      resolve = functools.partial(_resolve_as_trained, resolve, trained)
    self._data = RecordedData(
      [entry.open(resolve, self._holdout_seed) for entry in entries],
      Surveyor(catalog.cache_directory(cache_dir), self._converting),
      discrete_actions,
      self._began_before_checks,
    )
    self.spec, self.identity = self._data.spec, self._data.identity
    self._pass = self._batch = 0
    self._stacks: Stacks | None = None
    self._validation: list[tuple[Component, int, Stacks]] = []  # With the batches in a pass.

  def attach(self, algorithm: Algorithm) -> Learner:
    run, length = self._setup.run, algorithm.sequence_length
    if not algorithm.off_policy or length is None:
      raise errors.InputError(
        f"Run.source = @Records cannot feed {type(algorithm).__name__}, which needs fresh "
        "rollouts or whole rollouts. Use @OnPolicy, or set the algorithm's sequence_length."
      )
    if algorithm.needs_exploration and not self._may_extrapolate:
      raise errors.InputError(
        f"From files alone, {type(algorithm).__name__} overvalues actions that the data lacks, and "
        "can end far worse than the data. Use gin/iql.gin, or act in an environment with "
        "@OffPolicy and OffPolicy.preload. To train anyway, set Records.allow_extrapolation = True."
      )
    if algorithm.needs_rewards and not self._began_before_checks:
      rewards.require(self._data.training.datasets, "Records.paths", self._allow_zero_rewards)

    sampling = _sampling(algorithm, self.spec, length)
    reads = [*algorithm.reads, *sampling.offsets]
    rates = {d.metadata["fps"] for d in self._data.training.datasets if "fps" in d.metadata}
    if sampling.offsets and len(rates) > 1:
      logging.warning(
        "Records.paths mixes the frame rates %s. Windows count steps, so they differ in duration.",
        sorted(rates),
      )
    if sampling.in_order:
      reads.append(specs.OBSERVATION)
    self._check_text(algorithm, reads)

    data, lanes = self._data, self._setup.lanes

    def pipeline(episodes: EpisodeSet, seed: int | None, mixture: Sequence = ()) -> Pipeline:
      plan = BatchPlan(
        episodes, lanes, self._batch_size, sampling, self._block_bytes, seed, mixture
      )
      depth, text_bytes = run.updates_per_call, algorithm.text_bytes
      return Pipeline(plan, reads, depth, text_bytes, self.spec.fields, data.rescalings)

    mixture = [(len(component.training), component.weight) for component in data.components]
    self._pipeline = pipeline(data.training, keys.digest(run.seed, "shuffle"), mixture)
    plan = self._pipeline.plan
    self.steps_per_epoch = run.steps_per_epoch or math.ceil(plan.batches * self._epoch_fraction)
    validation = [(c, pipeline(c.held_out, None)) for c in data.components if c.held_out]
    for _, reader in validation:
      reader.depth = max(other.depth for _, other in validation)  # So that they compile once.
    self._validation = [(c, reader.plan.batches, reader.stacks()) for c, reader in validation]
    self.validation_batches = sum(batches for _, batches, _ in self._validation)
    logging.info("Training on %s; validating on %s.", *self.identity.values())
    if sampling.in_order and len(data.training) < self._batch_size:
      logging.info(
        "Each row of a batch follows whole episodes, so a Run.batch_size above %d is padding.",
        len(data.training),
      )
    with self._requiring_state(algorithm, sampling):
      self._learner = RecordsLearner(algorithm, self._setup, self._pipeline, data)
    self._pipeline.depth = min(self._pipeline.depth, self._setup.longest_call)
    return self._learner

  def train(self, position: Position, tally: Tally) -> int:
    limit = functools.partial(
      _longest_call, position, self._setup.run.profiled, self._setup.longest_call
    )
    if self._overfit:
      count, stack = min(self._pipeline.depth, limit(0)), self._first_batch
    else:
      self._stacks = self._stacks or self._pipeline.stacks(self._pass, self._batch, limit)
      count, stack = self._next(self._stacks)
      batches = self._pipeline.plan.batches_in(self._pass)
      passes, self._batch = divmod(self._batch + count, batches)
      self._pass += passes
    before = tally.sums.get("train/count", 0)
    with self._setup.stopwatch.phase("update"):
      self._learner.update(stack, count, position, tally)
    self.experience += tally.sums["train/count"] - before
    return count

  def validate(self) -> Iterator[tuple[int, Tally]]:
    done = 0
    for component, batches, stacks in self._validation:
      stop = done + batches
      while done < stop:
        count, stack = self._next(stacks, "validate")
        yield count, of_component(self._learner.validate(stack, count, done), component)
        done += count

  def save(self) -> SourceState:
    position = {"pass": self._pass, "batch": self._batch, "order": self._order()}
    return SourceState(position | {"holdout_seed": self._holdout_seed}, self._learner.save_states())

  def restore(
    self, state: dict[str, Any], arrays: Mapping[str, np.ndarray], chunk: Callable[[str], Arrays]
  ) -> None:
    self._pass, self._batch = state["pass"], state["batch"]
    if state["order"] == self._order():
      self._learner.restore_states(arrays)
    elif self._batch:
      logging.info("The data or its batching has changed, so a new pass over it begins.")
      self._pass, self._batch = self._pass + 1, 0

  def close(self) -> None:
    self._stacks, self._validation = None, []

  @contextlib.contextmanager
  def _requiring_state(self, algorithm: Algorithm, sampling: Sampling) -> Iterator[None]:
    """Refuses a loss, traced inside, that would restart a recurrent policy in mid-episode."""
    policy = algorithm.policy
    if self._began_before_checks or not (sampling.in_order and isinstance(policy, Policy)):
      yield
      return
    policy.called_without_state = False
    yield
    if policy.called_without_state:
      raise errors.InputError(
        f"Policy.memory: {type(algorithm).__name__} calls its policy without the recurrent state, "
        "so it would train on other states than it acts with. In `loss`, call "
        "self.policy(batch.observation, batch.first, batch.state, context.training)."
      )

  def _check_text(self, algorithm: Algorithm, reads: Sequence[str]) -> None:
    name = type(algorithm).__name__
    for path in self._data.texts:
      if algorithm.text_bytes and path in self.spec.fields and specs.closest(reads, path):
        self._data.require_text_fits(path, algorithm.text_bytes, name)
        continue
      left_out = self._observations_named and specs.is_under(path, "extra")
      if not left_out and not self._began_before_checks:
        self._data.require_text_constant(path, name)
      logging.info("%s does not read the text %s.", name, path)

  def _converting(self) -> None:
    self._setup.task.report("convert")
    if self._setup.task.stop_requested:  # The conversion will resume.
      raise errors.StopRequestedError

  def _order(self) -> list[Any]:
    """All that decides which steps a position in a pass stands for."""
    plan = self._pipeline.plan
    return [
      self.identity["training data"],
      plan.batch_size,
      plan.block_batches,
      vars(plan.sampling),
    ]

  @functools.cached_property
  def _first_batch(self) -> Tensors:
    stack = self._next(self._pipeline.stacks())[1]
    return {path: tf.gather(value, [0] * self._pipeline.depth) for path, value in stack.items()}

  def _next(self, stacks: Stacks, phase: str = "input") -> tuple[int, Tensors]:
    with self._setup.stopwatch.phase(phase):
      try:
        count, stack = next(stacks)
      except tf.errors.OpError as error:
        for dataset in (d for component in self._data.components for d in component.datasets):
          dataset.verify()  # TensorFlow's message names neither the file nor the record.
        cause = error.message.split("}} ")[-1].splitlines()[0]
        raise errors.InputError(f"Records.paths: the data cannot be read: {cause}") from None
      return int(count), stack


def _sampling(algorithm: Algorithm, spec: specs.Spec, length: int) -> Sampling:
  if not algorithm.offsets:
    recurrent = algorithm.records_state and bool(FlatPolicy(algorithm, spec).initial)
    return Sampling(length, 1 if algorithm.overlaps else length, in_order=recurrent)
  name = type(algorithm).__name__
  config.require(length == 1, f"{name}.sequence_length", length, "must be 1 with `offsets`")
  offsets = {}
  for path, steps in algorithm.offsets.items():
    known = specs.under(spec.fields, path) or path == specs.NEXT + specs.OBSERVATION
    rule = f"must name fields of the data, which has {', '.join(spec.fields)}"
    config.require(known, f"{name}.offsets", path, rule)
    array = np.asarray(steps)
    whole = array.ndim == 1 and array.dtype.kind == "i" and array.size
    config.require(whole, f"{name}.offsets", steps, f"must list some whole numbers for {path}")
    offsets[path] = array.tolist()
  return Sampling(offsets=offsets)


def _longest_call(start: Position, profiled: range, most: int, done: int) -> int:
  """Calls stop at the end of an epoch, and profiled updates get one each, to be told apart."""
  step = start.step + done
  longest = min(most, start.steps_per_epoch - (start.epoch_step + done) % start.steps_per_epoch)
  return min(longest, max(1, profiled.start - step)) if step < profiled.stop else longest


def _beginning(setup: Setup) -> tuple[int | None, specs.Fields]:
  """The seed of the held-out episodes (None for the last ones), and any actions trained so far."""
  for saved in reversed(Checkpoint.all_in(setup.run_dir)):
    with contextlib.suppress(OSError, ValueError, KeyError):  # Damaged, or just retired.
      return saved.state["source"]["holdout_seed"], saved.spec.action
  return keys.digest(setup.run.seed, "hold out"), {}


def _resolve_as_trained(
  resolve: Resolve, trained: specs.Fields, paths: Any, options: catalog.ImportOptions, **more: Any
) -> list[Dataset]:
  """Reads files as a run's first launch did, if a new run would refuse or retype them."""
  try:
    datasets = resolve(paths, options=options, **more)
    actions = [
      (d.fields[p].for_training, trained[p]) for d in datasets for p in trained if p in d.fields
    ]
    if all(now.dtype == then.dtype for now, then in actions):
      return datasets
    difference = "Its actions would have another dtype."
  except errors.InputError as error:
    difference = str(error)
  datasets = resolve(paths, options=dataclasses.replace(options, as_released=True), **more)
  logging.warning("This run reads %s as it did before. In a new run: %s", paths, difference)
  return datasets
