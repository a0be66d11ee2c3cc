"""Soft actor-critic, for any task with bounded continuous actions."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import gin
import keras
import tensorflow as tf

from trainer import config
from trainer.algorithm import Algorithm, Context, Loss, Metric, Priority, Terms
from trainer.data.batch import Batch
from trainer.data.specs import Spec, Tensors
from trainer.losses import soft
from trainer.networks import actor_critic, encoders


@dataclasses.dataclass(eq=False)
class SoftActorCriticBase(Algorithm):
  """Base class of SAC, skill pre-training and HSD-3.

  Attributes:
    spec: the data's fields.
    network: constructor of the actor's and each critic's Keras network, from a dictionary of [N,
      ...] inputs to [N, F] features.
    discount: discount factor (gamma) per step.
    polyak: target-network averaging: target = polyak * target + (1 - polyak) * online. Equals 1 -
      tau.
    alpha: initial entropy temperature (alpha).
    learn_alpha: tune the temperature automatically towards the target entropy.
    target_entropy_factor: the target entropy is minus this times the action dimension, in nats.
    random_updates: act uniformly at random until this many updates have been made. With 1, that
      covers the first `OffPolicy.min_steps` steps.
  """

  spec: Spec
  network: actor_critic.Network = encoders.Encoder
  discount: float = 0.99
  polyak: float = 0.995
  alpha: float = 0.1
  learn_alpha: bool = True
  target_entropy_factor: float = 1.0
  random_updates: int = 1

  has_moving_targets = needs_exploration = needs_rewards = True

  def __post_init__(self) -> None:
    check = config.Check(self)
    check.from_0_to_1("discount")
    check("polyak", 0 <= self.polyak < 1, "must be at least 0 and below 1")
    check.positive("alpha")
    check.not_negative("random_updates")
    rule = "must make a network when called: bind @name, not @name()"
    check("network", not isinstance(self.network, keras.Layer), rule)
    self.critics: dict[str, actor_critic.Critics] = {}

  def begin_run(self) -> None:
    for critics in self.critics.values():
      critics.update_targets()

  def after_update(self, context: Context) -> None:
    for critics in self.critics.values():
      critics.update_targets(self.polyak)

  def _log_temperature(self, start: float, shape: tuple[int, ...] = ()) -> tf.Variable:
    return tf.Variable(tf.fill(shape, math.log(start)), trainable=self.learn_alpha)

  def _explore(
    self, mean: tf.Tensor, log_std: tf.Tensor, key: tf.Tensor | None, step: tf.Tensor
  ) -> tf.Tensor:
    """A sample within ±1, uniform during warm-up; or the squashed mean if there is no key."""
    if key is None:
      return tf.tanh(mean)
    noise = tf.random.stateless_normal(tf.shape(mean), key)
    uniform = tf.math.erf(noise / math.sqrt(2))
    sampled, _ = soft.squash(mean, log_std, noise)
    return tf.where(step < self.random_updates, uniform, sampled)


@gin.configurable(denylist=["spec"])
@dataclasses.dataclass(eq=False)
class SAC(SoftActorCriticBase):
  """Soft actor-critic (Haarnoja et al. 2018), with twin critics and a learned temperature.

  Attributes:
    return_steps: n of the critics' n-step return, which has no off-policy correction, and no
      entropy bonus before its end. `OffPolicy.train_ratio` counts all n steps of each sequence.
  """

  return_steps: int = 1

  overlaps = True
  reads: ClassVar[tuple[str, ...]] = Algorithm.reads[:-1]  # All but "extra".

  def __post_init__(self) -> None:
    super().__post_init__()
    config.Check(self).positive("return_steps")
    self.sequence_length = self.return_steps
    self.box = actor_critic.ActionBox(self.spec)
    self.inputs = actor_critic.ObservationEncoder(self.spec)
    self.actor = actor_critic.GaussianActor(self.network, self.inputs.example(), [self.box.size])
    self.critics["q"] = self._make_critics(count=2)
    self.log_alpha = self._log_temperature(self.alpha)

  def objectives(self) -> Mapping[str, Any]:
    parts = {"critic": self.critics["q"].online, "actor": self.actor}
    return parts | ({"temperature": self.log_alpha} if self.learn_alpha else {})

  def act(
    self, observation: Any, state: tf.Tensor, key: tf.Tensor | None, step: Any = None
  ) -> tuple[Any, tf.Tensor, Tensors]:
    unit = self._explore(*self.actor.gaussian(self.inputs(observation)), key, step)
    return self.box.from_unit(unit), state, {}

  def loss(self, batch: Batch, context: Context) -> Terms:
    step = Batch({path: v[:, 0] if v.shape.rank > 1 else v for path, v in batch.flat.items()})
    critics, alpha = self.critics["q"], self._alpha(step)
    reward, last, factor = soft.n_step_rewards(
      batch.reward, batch.terminated, batch.truncated, self.discount
    )
    inputs = self.inputs(step.observation)
    next_inputs = self.inputs(soft.at_step(batch.next_observation, last))

    next_action, next_log_prob = self._sample(next_inputs, context)
    next_inputs |= {"action": next_action}
    next_value = critics.minimum(next_inputs, target=True) - alpha * next_log_prob
    target = tf.stop_gradient(reward + factor * next_value)
    taken = inputs | {"action": self.box.to_unit(step.action)}
    q = critics(taken, context.training)
    error = q - target
    td_error = tf.reduce_mean(tf.abs(error), axis=0)

    action, log_prob = self._sample(inputs, context)
    value = critics.minimum(inputs | {"action": action}) - alpha * log_prob
    terms: dict[str, Loss | Metric | Priority] = {
      "critic_loss": Loss(tf.reduce_sum(tf.square(error), axis=0), objective="critic"),
      "actor_loss": Loss(-value, objective="actor"),
      "entropy": Metric(-log_prob),
      "alpha": Metric(alpha + tf.zeros_like(value)),
      "q": Metric(tf.reduce_mean(q, axis=0)),
      "td_error": Metric(td_error),
      "priority": Priority(td_error),
    }
    if self.learn_alpha:
      target_entropy = -self.target_entropy_factor * self.box.size
      loss = soft.temperature_loss(alpha, -log_prob, target_entropy)
      terms["temperature_loss"] = Loss(loss, objective="temperature")
    terms |= self._more_terms(batch, taken, next_inputs, td_error, context)
    real = step.weight > 0  # A sequence would otherwise count if any of its steps did.
    return {
      name: term if isinstance(term, Priority) else dataclasses.replace(term, weights=real)
      for name, term in terms.items()
    }

  def _alpha(self, step: Batch) -> tf.Tensor:
    """The temperature, or [B] of them."""
    return tf.exp(self.log_alpha)

  def _more_terms(
    self, batch: Batch, taken: Tensors, next_inputs: Tensors, td_error: tf.Tensor, context: Context
  ) -> dict[str, Loss | Metric | Priority]:
    """A subclass's terms, given the critics' inputs at each sequence's start and where it ends."""
    return {}

  def _make_critics(self, count: int) -> actor_critic.Critics:
    example = self.inputs.example() | {"action": tf.zeros([1, self.box.size])}
    return actor_critic.Critics(example, count=count, network=self.network)

  def _sample(self, inputs: Tensors, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
    """A reparameterised [B, A] action within ±1, and its [B] log-density."""
    mean, log_std = self.actor.gaussian(inputs, context.training)
    action, log_prob = soft.squash(mean, log_std, context.normal([self.box.size]))
    return action, tf.reduce_sum(log_prob, axis=1)
