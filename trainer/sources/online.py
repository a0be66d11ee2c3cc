"""What every source that acts has in common: environments, actors, normalisation and recording."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from trainer import config, errors
from trainer.acting import collectors, episodes, remote_actors
from trainer.acting.recorder import Recorder
from trainer.algorithm import Algorithm
from trainer.data import specs, store
from trainer.data.lanes import Lanes
from trainer.data.specs import Arrays
from trainer.envs.base import Environment
from trainer.graph import keys
from trainer.loop.source import Setup, Source
from trainer.rundir.saver import SourceState
from trainer.sources.normalization import Normalization
from trainer.stage import Collector, Review
from trainer.tally import Tally

_SHORT_ROUND_SECONDS = 1.0  # A stop waits for the end of a round that is collected this quickly.


class Online(Source):
  """Collects a round at a time: `unroll` steps in each of `num_envs` environments.

  Attributes:
    lanes: the run's lanes, or one for each environment if those are fewer.
    envs: this worker's environments.
    rows: theirs, among the rows of all workers' rollouts. Each has `rows_per_env`.
    rounds: how many have been collected.
    collected: the steps in them, over all workers.
  """

  def __init__(self, setup: Setup, num_envs: int, unroll: int, record: bool, record_every: int):
    name, task, environment = type(self).__name__, setup.task, setup.run.environment
    rule = f"must be an environment, such as @Gym() with its brackets, for @{name}"
    config.require(isinstance(environment, Environment), "Run.environment", environment, rule)
    least = max(task.workers, task.actors)
    rule = f"must be at least {least}, to give each worker and actor one"
    config.require(num_envs >= least, f"{name}.num_envs", num_envs, rule)
    config.require(unroll > 0, f"{name}.unroll", unroll, "must be positive")
    fits = record_every == 1 or (record and record_every > 1)
    rule = f"must be positive, and needs {name}.record = True"
    config.require(fits, f"{name}.record_every", record_every, rule)
    self.setup, self.num_envs, self.unroll = setup, num_envs, unroll
    self.lanes = Lanes(min(setup.lanes.count, num_envs), setup.lanes.rank, setup.lanes.workers)
    self.envs = self.lanes.of_worker(num_envs)
    self.spec = specs.Spec(environment.fields, dict(environment.statistics), environment.metadata)
    for path in environment.text:
      logging.warning("The policy does not see %s, which is text.", path)
    self.identity = {"environment": environment.name}
    self.rounds = self.collected = self._time = 0
    self.normalization, self._actors = Normalization(), remote_actors.Actors()
    self._stage = collectors.stage_of(
      task, setup.runtime, environment, setup.run.seed, "collect", lambda: self._may_abandon
    )
    self._collects_slowly, self._may_abandon, self._seconds = True, False, 0.0
    self.collector: Collector | None = None
    self._feed: remote_actors.ActorQueue | None = None
    self._record, self._record_every = record, record_every
    self._unreported = {episodes.info_tag("train", key) for key in environment.info_keys}
    self._recorder: Recorder | None = None
    self._rewound: Arrays | None = None

  def serve(self, algorithm: Algorithm) -> None:
    """Runs this task as an actor, until the run ends."""
    discount = self.normalization.discount
    remote_actors.serve(self.setup, self._actors, algorithm, self.num_envs, self.unroll, discount)

  def rollout_signature(self, algorithm: Algorithm) -> dict[str, Any]:
    """The tensors of this worker's rollouts. Call it first: it sets `rows`."""
    runtime, actors = self.setup.runtime, self.setup.task.actors
    # With actors, it is as small as any of theirs, so that it refuses whatever they would.
    envs = range(self.num_envs // actors) if actors else self.envs
    self.collector = collectors.make(self._stage, algorithm, runtime, envs, self.unroll)
    steps, each = self.collector.step_spec, self.collector.rows
    self.rows_per_env = each
    self.rows = range(self.envs.start * each, self.envs.stop * each)
    self._episodes = episodes.EpisodeTracker(self.rows, self.normalization.discount)
    rule = f"needs episodes, and {type(algorithm).__name__} collects single examples"
    episodic = episodes.are_in(steps)
    config.require(episodic or not self._record, f"{type(self).__name__}.record", True, rule)
    return {
      path: tf.TensorSpec([len(self.rows), self.unroll, *step.shape], step.dtype)
      for path, step in steps.items()
    }

  def begin_acting(self, algorithm: Algorithm) -> None:
    """Call this once the learner has been made, and has frozen what it must."""
    setup = self.setup
    self.normalization.attach(algorithm)
    if setup.task.actors:
      self.close()
      self.collector = None
      self._feed = remote_actors.ActorQueue(setup, self._actors, algorithm, len(self.rows))
      return
    assert self.collector
    self.collector.start()
    collect = self.collector.collect
    self._collect = setup.runtime.function(collect) if self.collector.in_graph else collect

  def acting_key(self) -> np.ndarray:
    return keys.at(keys.digest(self.setup.run.seed, "act", self.envs.start), self._time)

  def metrics(self, rollout: Mapping[str, Any]) -> Tally:
    """The sums for the rollout that this worker has just collected."""
    assert self.collector
    return episodes.rollout_tally(self.collector, self._episodes, rollout)

  def collect(self, step: int, needed: bool = True) -> tuple[Mapping[str, Any], Tally] | None:
    """The next rollout, and its metrics. All workers call this together.

    Returns None if the run is stopping, or if none is `needed` and the actors have none ready.
    """
    if self._feed:
      with self.setup.stopwatch.phase("input"):
        self._feed.publish(step)
        return self._feed.take(step) if self._feed.ready(wait=needed) else None
    with self.setup.stopwatch.phase("collect"):
      if not (needed and self.collector):
        return None
      started, abandonable = time.monotonic(), self._collects_slowly and not self.collector.in_graph
      rollout = self._collect_or_rewind() if abandonable else self._collect(self.acting_key())
      self._seconds = time.monotonic() - started
      return rollout, self.metrics(rollout)

  def stop_if_asked(self, acting: Arrays) -> None:
    """Raises StopRequestedError on all workers if one is asked, to save at this `acting_state`."""
    task = self.setup.task
    with self.setup.stopwatch.phase("wait"):
      stopping = task.coordinator.reduce("part of a round", int(task.stop_requested))
    if stopping:
      self._rewound = acting
      raise errors.StopRequestedError

  def _collect_or_rewind(self) -> Mapping[str, Any]:
    acting, self._may_abandon = self.acting_state(), True
    with contextlib.suppress(errors.StopRequestedError):  # The other workers must hear of it.
      rollout = self._collect(self.acting_key())
    self._may_abandon = False
    self.stop_if_asked(acting)
    return rollout

  def end_round(self, rollout: Mapping[str, Any], mine: Tally, tally: Tally) -> int:
    """Counts a rollout that has been used, and moves the normalisers. All workers call this.

    Returns the steps in all their rollouts.
    """
    with self.setup.stopwatch.phase("collect"):
      sums = {
        "steps": int(np.count_nonzero(rollout["weight"])),
        "moments": self.normalization.measure(rollout),
        "slow": int(self._seconds > _SHORT_ROUND_SECONDS),
      }
      if self._record:
        name = f"round-{self.rounds:09d}-worker-{self.lanes.rank}"
        self._recorder = self._recorder or Recorder(
          self.setup.run_dir / "rollouts" / name, self.spec, self._record_every
        )
        self._recorder.add(rollout, continues=not self._feed)
    with self.setup.stopwatch.phase("wait"):
      everyone, sums = mine.merged_with(sums, self.setup.task.coordinator, "round")
    self.normalization.absorb(sums["moments"], everyone)
    self._collects_slowly = bool(sums["slow"])
    tally.add(everyone)
    self._unreported -= {tag for tag, (_, count) in everyone.means.items() if count}
    self.rounds += 1
    self._time += self.unroll
    self.collected += sums["steps"]
    self.experience += sums["steps"]
    return sums["steps"]

  def end_epoch(self, review: Review) -> dict[str, float]:
    if review.epoch == 1 and self._unreported and self.setup.task.is_chief:
      missing = ", ".join(sorted(self._unreported))
      logging.warning("No step of the first epoch reported %s. Check `info_keys`.", missing)
    return {"train/environment_steps": self.collected}

  def start_afresh(self) -> None:
    self._cut_recordings()

  def acting_state(self) -> Arrays:
    """Where this worker's episodes stand."""
    return self._episodes.save() | self.collector.save() if self.collector else {}

  def save(self) -> SourceState:
    if self._recorder:  # A checkpoint vouches for the rollouts before it, so they must be whole.
      self._recorder.close()
      self._recorder = None
    arrays = self.acting_state() if self._rewound is None else self._rewound
    state = {"rounds": self.rounds, "collected": self.collected, "time": self._time}
    return SourceState(
      state | {"rows": self.rows_per_env, "returns": self.normalization.save()}, arrays
    )

  def restore(
    self, state: dict[str, Any], arrays: Mapping[str, np.ndarray], chunk: Callable[[str], Arrays]
  ) -> None:
    if (rows := state["rows"]) != self.rows_per_env:
      raise errors.InputError(
        f"{self.setup.run_dir} cannot resume: each environment gave {rows} row(s) of data, and now "
        f"gives {self.rows_per_env}, as when other seats learn. Undo that change, or take the "
        "weights to a new --run_dir with Run.init_from."
      )
    self.rounds, self.collected = state["rounds"], state["collected"]
    self._time = state["time"]
    self.normalization.restore(state["returns"])
    self._cut_recordings()
    if self.collector:
      self._episodes.restore(arrays, first=self.collector.restore(arrays))

  def close(self) -> None:
    if self.collector:
      self.collector.close()

  def _cut_recordings(self) -> None:
    """Removes those from after the checkpoint, which are about to be made again."""
    if self.setup.task.is_chief:
      for path in (self.setup.run_dir / "rollouts").glob("round-*-worker-*"):
        ours = re.fullmatch(r"round-(\d+)-worker-\d+", path.name)
        if ours and int(ours[1]) >= self.rounds:
          store.remove(path)
