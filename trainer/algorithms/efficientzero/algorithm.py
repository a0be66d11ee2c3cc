"""EfficientZero V2 (Wang et al. 2024): acting by search, and the loss that trains its model."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import gin
import numpy as np
import tensorflow as tf

from trainer import config
from trainer.algorithm import MAIN, Algorithm, Context, Loss, Metric, Priority, Terms
from trainer.algorithms.efficientzero import actions, target_metrics
from trainer.algorithms.efficientzero.frames import Frames, FrameWindow
from trainer.algorithms.efficientzero.planner import Planner
from trainer.algorithms.efficientzero.reanalysis import Reanalysis, lambda_returns
from trainer.data import specs
from trainer.data.batch import Batch
from trainer.data.specs import Tensors
from trainer.graph import keys
from trainer.losses.supports import Support, TwoHot
from trainer.networks import augment
from trainer.networks.world_models import ImageModel, Sizes, VectorModel, WorldModel
from trainer.search import tree
from trainer.stage import Review

_HISTOGRAM_SAMPLES = 64


@gin.configurable(denylist=["spec"])
@config.changes_scores("search")
@dataclasses.dataclass(eq=False)
class EfficientZero(Algorithm):
  """EfficientZero V2 (Wang et al. 2024): tree search in a learned model, with reanalysis.

  Attributes:
    spec: the data's fields.
    model: the world model; by default `@ImageModel` if there is an image observation, else
      `@VectorModel`.
    search: the tree search: `@GumbelSearch` or `@PUCTSearch`. Bindings in the scope `reanalysis/`,
      of it and of `SampledActions`, apply only to the search that makes targets.
    search_value: a search's value of its root: the "mean" return of its simulations, as in the
      paper, or the mean of the tried actions' Q-values under its improved "policy". A small search
      tries good and bad actions alike, so the first is too low.
    values: output encoding of values: `@TwoHot` or `@Symlog`, configured in the scope `value/`.
    rewards: output encoding of rewards: `@TwoHot` or `@Symlog`, configured in the scope `reward/`.
    discount: discount factor (gamma) per agent step, so raise it to the power of any action repeat.
    frames: number of stacked observations that the model sees.
    unroll_steps: number of steps that the model is unrolled for in training (K in the paper).
    prefix_steps: horizon of the value prefix, in steps, after which its LSTM is reset. It is capped
      at `unroll_steps`, since longer sums are never trained.
    edge_steps: action repeat inside the search: model steps for each edge of the tree.
    value_bounds: (low, high) range to which predicted values are clipped; None for no clipping.
    terminal_flag: name of a boolean observation, such as a lost life, that targets treat as a
      termination.
    reward_weight: coefficient of the reward loss.
    value_weight: coefficient of the value loss, which is also weighted by `expectile` (by default,
      halved).
    policy_weight: coefficient of the policy loss.
    consistency_weight: coefficient of the temporal consistency loss between predicted and encoded
      latent states.
    entropy_weight: coefficient of the entropy bonus; by default 0.05 for continuous actions and 0
      for discrete ones.
    expectile: expectile of the value loss: the weight on underestimates, while overestimates get 1
      minus this.
    augmentations: image augmentations in training; by default `[@random_shift, @random_intensity]`.
    target_steps: updates between refreshes of the target network, which lags by one to two such
      periods.
    cooling_steps: length of pUCT's temperature schedule, in updates: 1, then 0.5 from half way, and
      0.25 from three quarters. With None the temperature stays at 1.
    reset_epochs: reinitialise the value and policy heads every this many epochs; None for never.
    histogram_epochs: log histograms of a replay sample's targets and policies every this many
      epochs; None for never.
  """

  spec: specs.Spec
  model: Callable[[Sizes], WorldModel] | None = None
  search: Callable[[], tree.Rule] = tree.GumbelSearch
  search_value: Literal["mean", "policy"] = "mean"
  values: Callable[[], Support] = TwoHot
  rewards: Callable[[], Support] = TwoHot
  discount: float = 0.997
  frames: int = 1
  unroll_steps: int = 5
  prefix_steps: int = 5
  edge_steps: int = 1
  value_bounds: tuple[float, float] | None = None
  terminal_flag: str | None = None
  reward_weight: float = 1.0
  value_weight: float = 0.5
  policy_weight: float = 1.0
  consistency_weight: float = 2.0
  entropy_weight: float | None = None
  expectile: float = 0.5
  augmentations: Sequence[augment.Augmentation] | None = None
  target_steps: int = 200
  cooling_steps: int | None = None
  reset_epochs: int | None = None
  histogram_epochs: int | None = None

  reads = (*Algorithm.reads[:-1], "extra/policy", "extra/search_value")
  records_state = has_lazy_layers = False
  overlaps = True

  def __post_init__(self) -> None:
    with gin.config_scope("value"):
      values = self.values()
    with gin.config_scope("reward"):
      rewards = self.rewards()
    self.actions, self.reanalysis, rule = actions.of(self.spec), Reanalysis(), self.search()
    self._continuous = isinstance(self.actions, actions.SampledActions)
    self._check(rule)
    self.prefix_steps = min(self.prefix_steps, self.unroll_steps)
    self.planner = Planner(
      rule,
      self.actions,
      values,
      rewards,
      discount=self.discount,
      value_bounds=self.value_bounds,
      prefix_steps=self.prefix_steps,
      edge_steps=self.edge_steps,
      search_value=self.search_value,
    )
    with gin.config_scope("reanalysis"):
      rule, kind = self.search(), actions.of(self.spec)
    for name in ("one_hot", "family", "best_action_loss"):
      ours, theirs = getattr(self.actions, name, None), getattr(kind, name, None)
      setting = f"reanalysis/{type(kind).__name__}.{name}"
      config.require(ours == theirs, setting, theirs, "is not for the search alone: drop the scope")
    self._replanner = dataclasses.replace(self.planner, rule=rule, actions=kind)
    self.stacker = Frames(self.spec, self.frames, self.terminal_flag)
    self.sequence_length = self.frames - 1 + self.reanalysis.steps(self.unroll_steps)
    sizes = Sizes(
      observation=self.stacker.shape,
      action=self.actions.encoded_size,
      policy=self.actions.policy_size,
      value=values.size,
      reward=rewards.size,
      continuous=self._continuous,
    )
    make = self.model or (ImageModel if self.spec.has_pictures else VectorModel)
    self.online, self.next_target, self.target = make(sizes), make(sizes), make(sizes)
    self.projector, self.predictor = self.online.make_projector()
    self._seed = random.getrandbits(31)  # Python's generator is seeded for making the weights.

  @property
  def state_size(self) -> int:
    return self.stacker.state_size

  def objectives(self) -> Mapping[str, Any]:
    return {MAIN: [self.online, self.projector, self.predictor]}

  def act(
    self, observation: Any, state: tf.Tensor, key: tf.Tensor | None, step: Any = None
  ) -> tuple[Any, tf.Tensor, Tensors]:
    flat = specs.flatten(observation, specs.OBSERVATION)
    frames, state = self.stacker.push(flat, state)
    latent = self.online.encode(self.stacker.stacks(frames))
    uniform = None if key is None else tree.draws(key, tf.shape(latent)[0])
    legal = self.stacker.legal(flat)
    plan = self.planner(self.online, latent, legal, uniform, self.temperature(step))
    extra = {"value": plan.value, "search_value": plan.search_value}
    if not self._continuous:
      extra["policy"] = plan.target.policy
    ((path, field),) = self.spec.action.items()
    action = tf.reshape(self.actions.to_data(plan.action), [-1, *field.shape])
    return specs.part({path: action}, specs.ACTION), state, extra

  def temperature(self, step: Any) -> tf.Tensor:
    done = tf.cast(step, tf.float32) / (self.cooling_steps or np.inf)
    return tf.where(done < 0.5, 1.0, tf.where(done < 0.75, 0.5, 0.25))

  def initial_priorities(self, rollout: Batch) -> tf.Tensor:
    """Each row's largest error, by the values that were seen when acting."""
    value, terminated = rollout["extra/value"], self.stacker.terminated(rollout)
    # A successor that was never acted on has no value, so the step's own stands in.
    following = tf.where(rollout.truncated, value, tf.concat([value[:, 1:], value[:, -1:]], axis=1))
    next_value, continues = tf.where(terminated, 0.0, following), ~terminated & ~rollout.truncated
    td_steps = self.reanalysis.td_steps
    error = tf.abs(
      value - lambda_returns(rollout.reward, next_value, continues, self.discount, td_steps)
    )
    return tf.broadcast_to(tf.reduce_max(error * rollout.weight, 1, keepdims=True), value.shape)

  def add_targets(self, batch: Batch, context: Context) -> Batch:
    target = self.reanalysis(
      self.target, self._replanner, self.stacker, self.unroll_steps, context.step, batch, context
    )
    return batch.with_extra(target=target)

  def loss(self, batch: Batch, context: Context) -> Terms:
    steps, training, model = self.unroll_steps, context.training, self.online
    window, target = self.stacker.window(batch), batch["extra/target"]
    live, absorbed = window.live[:, : steps + 1], window.absorbed[:, : steps + 1]
    latents = self._unroll(window, context)
    values, policies = model.predict(tf.concat(latents, axis=0), training)
    values, policies = _by_step(values, steps + 1), _by_step(policies, steps + 1)
    rewards = model.predict_reward(
      latents[1:], model.initial_lstm_state(live.shape[0]), training, self.prefix_steps
    )[0]
    reward_target = self._reward_target(window.reward[:, :steps])
    policy_target = actions.PolicyTarget(*(target[name] for name in actions.PolicyTarget._fields))
    entropy_weight = 0.05 * self._continuous if self.entropy_weight is None else self.entropy_weight
    known = live | absorbed  # Past a termination, targets are an absorbing state's.
    parts = {
      "reward_loss": (
        self.planner.rewards.loss(_by_step(rewards, steps), reward_target),
        known[:, :-1],
        self.reward_weight,
      ),
      "value_loss": (self._value_loss(values, target["value"]), known, self.value_weight),
      "policy_loss": (self.actions.loss(policies, policy_target), live, self.policy_weight),
      "entropy": (self.actions.entropy(policies), live, -entropy_weight),
      "consistency_loss": (
        self._consistency_loss(latents[1:], window, context),
        live[:, :-1] & ~absorbed[:, 1:],
        self.consistency_weight,
      ),
    }
    real, terms, total = live[:, 0], dict[str, Any](), 0.0
    for name, (each, counts, weight) in parts.items():
      summed = tf.reduce_sum(tf.where(counts, each, 0.0), axis=1)
      terms[name], total = Loss(summed, real, weight / steps), total + weight * summed
    error = tf.abs(self.planner.value(values[:, 0]) - target["value"][:, 0])
    mean_error = tf.math.divide_no_nan(
      tf.reduce_sum(tf.where(real, error, 0.0)), tf.math.count_nonzero(real, dtype=tf.float32)
    )
    return {
      **terms,
      # A root that is yet to be collected, or never will be, should be neither lost nor favoured.
      "priority": Priority(tf.where(real, error, mean_error)),
      "value_error": Metric(error, real),
      "total_loss": Metric(total, real),
      "weighted_loss": Metric(total * batch.flat.get("importance", 1.0), real),
      **target_metrics.of_targets("reward", reward_target, known[:, :-1], self.planner.rewards),
      **target_metrics.of_targets("value", target["value"], known, self.planner.values),
      **target_metrics.of_search(target, live),
    }

  def begin_run(self) -> None:
    self.next_target.copy(self.online)
    self.target.copy(self.online)

  def after_update(self, context: Context) -> None:
    def move_targets() -> None:
      self.target.copy(self.next_target)
      self.next_target.copy(self.online)

    tf.cond(tf.equal((context.step + 1) % self.target_steps, 0), move_targets, lambda: None)
    self.online.resample_noise(context.shared_key())
    self.target.resample_noise(context.shared_key())

  def begin_epoch(self, review: Review) -> None:
    if self.reset_epochs and review.epoch > 1 and (review.epoch - 1) % self.reset_epochs == 0:
      review.forget(self.online.reset_heads(keys.digest(self._seed, review.epoch)))

  def review_epoch(self, review: Review) -> Mapping[str, float]:
    target_metrics.check_range("reward", self.planner.rewards, review.metrics)
    target_metrics.check_range("value", self.planner.values, review.metrics)
    if self.histogram_epochs and review.epoch % self.histogram_epochs == 0:
      self._show_sample(review)
    cools = isinstance(self.planner.rule, tree.PUCTSearch)
    step = self.step_counter.read()
    return {"train/temperature": float(self.temperature(step))} if cools else {}

  def _unroll(self, window: FrameWindow, context: Context) -> list[tf.Tensor]:
    """The root's latent, and the K that the model imagines from it."""
    steps, kind = self.unroll_steps, self.actions
    taken = kind.encode(kind.from_data(window.action[:, :steps]))
    # Past the episode's end the data has no actions of its own, and any must lead nowhere.
    any_action = kind.encode(kind.from_uniform(context.uniform(taken.shape[1:])))
    latents = [self._encode(window, slice(0, self.frames), context)]
    for action in tf.unstack(tf.where(window.live[:, :steps, None], taken, any_action), axis=1):
      latent = self.online.advance(latents[-1], action, context.training)
      latents.append((latent + tf.stop_gradient(latent)) / 2)  # This halves the gradient.
    return latents

  def _encode(self, window: FrameWindow, span: slice, context: Context) -> tf.Tensor:
    """The online latents of some of a window's frames, all changed by one random draw."""
    augmentations = self.augmentations
    augmentations = (
      (augment.random_shift, augment.random_intensity) if augmentations is None else augmentations
    )
    frames = specs.part({path: x[:, span] for path, x in window.frames.items()}, specs.OBSERVATION)
    frames = specs.flatten(
      augment.augment(frames, self.spec, augmentations, context), specs.OBSERVATION
    )
    return self.online.encode(self.stacker.stacks(frames), context.training)

  def _reward_target(self, reward: tf.Tensor) -> tf.Tensor:
    """[B, K] the rewards, or with a value prefix their sums since it last started."""
    if not self.online.prefix_memory:
      return reward
    starts = range(0, self.unroll_steps, self.prefix_steps)
    return tf.concat([tf.cumsum(reward[:, i : i + self.prefix_steps], 1) for i in starts], axis=1)

  def _value_loss(self, outputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """The [B, K + 1] mean over the heads of [B, K + 1, E, size] outputs."""
    support, weight = self.planner.values, self.expectile
    target = tf.broadcast_to(target[..., None], outputs.shape[:3])
    if weight != 0.5:
      weight = tf.where(support.decode(outputs) > target, 1 - weight, weight)
    return tf.reduce_mean(weight * support.loss(outputs, target), axis=2)

  def _consistency_loss(
    self, imagined: list[tf.Tensor], window: FrameWindow, context: Context
  ) -> tf.Tensor:
    """[B, K] minus the cosine between each latent's prediction and what was then seen."""
    steps, training = self.unroll_steps, context.training
    seen = self._encode(window, slice(1, self.frames + steps), context)
    goal = tf.stop_gradient(tf.cast(self.projector(seen, training=training), tf.float32))
    prediction = self.predictor(
      self.projector(tf.concat(imagined, axis=0), training=training), training
    )
    pair = _by_step(prediction, steps), tf.reshape(goal, [-1, steps, goal.shape[-1]])
    prediction, goal = (tf.math.l2_normalize(x, axis=-1, epsilon=1e-10) for x in pair)
    return -tf.reduce_sum(prediction * goal, axis=-1)

  def _show_sample(self, review: Review) -> None:
    if (sample := review.sample(_HISTOGRAM_SAMPLES, self.sequence_length or 1)) is None:
      return
    key = tf.constant(keys.at(self._seed, int(self.step_counter.read())))
    context = Context(False, key, tf.range(_HISTOGRAM_SAMPLES), _HISTOGRAM_SAMPLES, {})
    batch = self.add_targets(Batch({p: tf.constant(x) for p, x in sample.items()}), context)
    window = self.stacker.window(batch)
    live = window.live[:, : self.unroll_steps + 1]
    shown = {name: v for name, v in sample.items() if name in ("priority", "importance", "age")}
    shown["new_priority"] = self.loss(batch, context)["priority"].values
    shown["mask"] = tf.cast(live, tf.float32)
    shown["target_policy"] = batch["extra/target/policy"][live]
    if isinstance(self.actions, actions.SampledActions):
      outputs = self.online.predict(self._encode(window, slice(0, self.frames), context))[1]
      shown["policy_mean"], shown["policy_std"] = self.actions.moments(outputs)
    for name, values in shown.items():
      review.add_histogram(f"replay/sample_{name}", np.asarray(values))

  def _check(self, rule: tree.Rule) -> None:
    check = config.Check(self)
    check.positive("frames", "unroll_steps", "prefix_steps", "edge_steps", "target_steps")
    check.positive("cooling_steps", "reset_epochs", "histogram_epochs")
    check.not_negative("reward_weight", "value_weight", "policy_weight")
    check.not_negative("consistency_weight", "entropy_weight")
    check.from_0_to_1("discount")
    check("expectile", 0 < self.expectile < 1, "must lie between 0 and 1")
    low, high = self.value_bounds or (0, 1)
    check("value_bounds", low < high, "must be (low, high)")
    self.spec.require_pictures("EfficientZero.augmentations", self.augmentations)
    counts_visits = isinstance(rule, tree.PUCTSearch)
    check("cooling_steps", counts_visits or not self.cooling_steps, "needs @PUCTSearch")
    fraction, words = self.reanalysis.share, "must be 1 for continuous actions"
    config.require(fraction == 1 or not self._continuous, "Reanalysis.share", fraction, words)


def _by_step(x: tf.Tensor, steps: int) -> tf.Tensor:
  """[steps * B, ...] -> [B, steps, ...]."""
  return tf.experimental.numpy.swapaxes(tf.reshape(x, [steps, -1, *x.shape[1:]]), 0, 1)
