"""The settings of a whole run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import gin

from trainer import config
from trainer.cluster import task


@gin.configurable
@config.fixed_on_resume("seed", because="the weights and the order of the data so far came from it")
@config.fixed_on_resume(
  "lanes", because="saved positions, environments and replay are divided by it"
)
@config.fixed_on_resume(
  "algorithm",
  "source",
  "freeze",
  because="the checkpoint holds state for the old one; take its weights with Run.init_from",
)
@config.fixed_on_resume("init_from", because=config.AT_START)
@dataclasses.dataclass
class Run:
  """What to train, on what, and for how long.

  Attributes:
    algorithm: makes the `Algorithm` from a `Spec`, such as `@Imitation`.
    source: where batches come from: `@Records`, `@OnPolicy` or `@OffPolicy`.
    environment: what online sources act in and evaluation scores in, such as `@Gym()`.
    epochs: the number of epochs to train for; None for no end.
    steps_per_epoch: gradient updates in an epoch; None for the source's default.
    seed: the random seed of weights, data order, actions and environments.
    batch_size: the minibatch size in sequences, summed over workers; None for a whole on-policy
      rollout.
    lanes: logical data shards of each batch, and so the most replicas that the run can ever
      use. By default 8, or the first launch's replica count if that is larger.
    micro_batches: gradient accumulation: the parts that each replica's batch is split into.
    sync_every: updates between exchanges among workers. 1 sums every gradient exactly. With more,
      each worker trains alone until an outer step averages their changes (DiLoCo). That suits
      slow links, but results then depend on the number of workers.
    exchange: the all-reduce: `@pairwise_sum`, `@ring_sum`, or your own. None chooses by the size of
      the gradient, the number of workers and their devices.
    updates_per_call: the most updates from files that go into one compiled call.
    precision: the Keras dtype policy. Weights, heads and losses are always float32.
    jit: compile with XLA. On a CPU, a loop over updates that have convolutions stays outside it,
      which is up to 20 times faster.
    eager: build no graph at all, so that breakpoints work.
    init_from: warm start: a checkpoint to take weights from, or a run directory for its best one.
    freeze: parts that do not learn, by path, such as "policy/network".
    profile_steps: the (first, last) updates to trace for TensorBoard, counting from 1.
    histogram_epochs: epochs between histograms of the weights; 0 for never.
    trackers: functions that pass each epoch's row on, as "module:function"; see docs/training.md.
    log_early_steps: log the terms of every update below 128, and of updates 2^k - 1.
    slow_step_seconds: an update that takes more seconds than this is logged as a warning.
    timeout_seconds: the longest wait for a task that sends no heartbeat, or for Redis.
    stall_seconds: the longest that a live task may make no progress before it is restarted.
    max_restarts: how many restarts in a row may pass without a new checkpoint.
  """

  algorithm: Callable[..., Any] = gin.REQUIRED
  source: Callable[..., Any] = gin.REQUIRED
  environment: Any = None
  epochs: int | None = 10
  steps_per_epoch: int | None = None
  seed: int = 0
  batch_size: int | None = 256
  lanes: int | None = None
  micro_batches: int = 1
  updates_per_call: int = 64
  precision: Literal["float32", "mixed_bfloat16", "mixed_float16"] = "float32"
  jit: bool = True
  eager: bool = False
  init_from: str | None = None
  freeze: Sequence[str] = ()
  profile_steps: tuple[int, int] | None = None
  histogram_epochs: int = 10
  trackers: Sequence[str] = ()
  log_early_steps: bool = False
  slow_step_seconds: float = 60.0
  timeout_seconds: float = task.TIMEOUT_SECONDS
  stall_seconds: float = task.STALL_SECONDS
  max_restarts: int = task.MAX_RESTARTS
  sync_every: int = 1
  exchange: Callable[..., Any] | None = None

  def __post_init__(self) -> None:
    check = config.Check(self)
    check.positive("steps_per_epoch", "batch_size", "lanes", "micro_batches", "updates_per_call")
    check.positive("sync_every", "slow_step_seconds", "timeout_seconds", "stall_seconds")
    check.not_negative("epochs", "seed", "histogram_epochs", "max_restarts")
    first, last = self.profile_steps or (1, 1)
    check("profile_steps", 1 <= first <= last, "must be (first, last) with 1 <= first <= last")

  @property
  def profiled(self) -> range:
    """The updates to trace, each named by the number made before it."""
    return (
      range(self.profile_steps[0] - 1, self.profile_steps[1]) if self.profile_steps else range(0)
    )
