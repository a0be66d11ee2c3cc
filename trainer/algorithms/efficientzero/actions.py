"""All that differs between discrete and continuous actions."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from trainer import config, errors
from trainer.data import specs
from trainer.losses.soft import choice_entropy
from trainer.networks import distributions

_EDGE = 0.999


class PolicyTarget(NamedTuple):
  """What searches found at [...] positions, each with C choices.

  Attributes:
    policy: [..., C] the improved policy.
    choice: [...] the one that the search would take.
    candidates: [..., C, D] the sampled actions. D is 0 if actions are discrete.
  """

  policy: tf.Tensor
  choice: tf.Tensor
  candidates: tf.Tensor


@gin.configurable(denylist=["classes"])
@dataclasses.dataclass
class DiscreteActions:
  """How EfficientZero handles one discrete action.

  Attributes:
    classes: the number of actions.
    one_hot: feed the action to the dynamics one-hot, not as the scalar action / number of actions.
  """

  classes: int
  one_hot: bool = True

  def __post_init__(self) -> None:
    self.encoded_size, self.policy_size = self.classes if self.one_hot else 1, self.classes

  def encode(self, action: tf.Tensor) -> tf.Tensor:
    """[...] actions as the search has them -> [..., encoded_size] inputs of the model."""
    if self.one_hot:
      return tf.one_hot(action, self.classes)
    return tf.cast(action, tf.float32)[..., None] / self.classes

  def from_data(self, action: tf.Tensor) -> tf.Tensor:
    """[B, T, ...] recorded actions -> as the search has them."""
    return tf.cast(tf.reshape(action, action.shape[:2]), tf.int32)

  def to_data(self, action: tf.Tensor) -> tf.Tensor:
    return action

  def from_uniform(self, uniform: tf.Tensor) -> tf.Tensor:
    """[..., encoded_size] samples from [0, 1) -> random actions."""
    return tf.minimum(tf.cast(uniform[..., 0] * self.classes, tf.int32), self.classes - 1)

  def loss(self, outputs: tf.Tensor, target: PolicyTarget) -> tf.Tensor:
    """The [...] loss of the policy's [..., policy_size] outputs."""
    return -tf.reduce_sum(target.policy * tf.nn.log_softmax(outputs), axis=-1)

  def entropy(self, outputs: tf.Tensor) -> tf.Tensor:
    return choice_entropy(outputs)


@gin.configurable(denylist=["low", "high"])
@dataclasses.dataclass
class SampledActions:
  """How EfficientZero handles continuous actions: it searches over samples from the policy.

  The model sees actions in [-1, 1]. The methods are those of `DiscreteActions`, and two for
  sampling.

  Attributes:
    low: [D] the lower bounds in the data's units.
    high: the upper ones.
    family: the policy's distribution: a Gaussian "squashed" by a tanh, or "truncated" to the
      bounds.
    root_samples: number of actions sampled from the policy at the root.
    wide_samples: number of extra root actions, sampled from a widened policy while exploring.
    widening: factor on the policy's standard deviation for the `wide_samples`.
    inner_samples: number of actions sampled at each node below the root. Fewer give a deeper
      search.
    best_action_loss: train the policy on the search's chosen action alone, not on the improved
      policy over all candidates. By default, true if actions have more than one dimension.
  """

  low: np.ndarray
  high: np.ndarray
  family: Literal["squashed", "truncated"] = "squashed"
  root_samples: int = 4
  wide_samples: int = 12
  widening: float = 3.0
  inner_samples: int = 2
  best_action_loss: bool | None = None

  def __post_init__(self) -> None:
    check = config.Check(self)
    check.positive("root_samples", "widening", "inner_samples")
    check.not_negative("wide_samples")
    self.encoded_size, self.policy_size = len(self.low), 2 * len(self.low)
    self._centre, self._radius = (self.high + self.low) / 2, (self.high - self.low) / 2

  def encode(self, action: tf.Tensor) -> tf.Tensor:
    return action

  def from_data(self, action: tf.Tensor) -> tf.Tensor:
    action = tf.cast(tf.reshape(action, [*action.shape[:2], -1]), tf.float32)
    return tf.clip_by_value(tf.math.divide_no_nan(action - self._centre, self._radius), -1.0, 1.0)

  def to_data(self, action: tf.Tensor) -> tf.Tensor:
    return self._centre + self._radius * action

  def from_uniform(self, uniform: tf.Tensor) -> tf.Tensor:
    return 2 * uniform - 1

  def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The Gaussian's [..., D] mean and standard deviation."""
    x, y = tf.split(outputs, 2, axis=-1)
    limit = 5.0 if self.family == "squashed" else 1.0
    return limit * tf.tanh(x / limit), tf.nn.softplus(y + 1) + 0.1

  def sample(self, outputs: tf.Tensor, uniform: tf.Tensor, widen: bool = False) -> tf.Tensor:
    """[N, C, D] actions from as many uniform samples. `widen` is for a root's."""
    mean, std = self.moments(outputs[:, None])
    if widen:
      factors = [1.0] * self.root_samples + [self.widening] * self.wide_samples
      std *= np.array(factors, np.float32)[:, None]
    uniform = tf.clip_by_value(uniform, 1e-6, 1 - 1e-6)
    if self.family == "squashed":
      action = tf.tanh(mean + std * tf.math.ndtri(uniform))
    else:
      low, high = _shares_below_bounds(mean, std)
      action = mean + std * tf.math.ndtri(low + uniform * (high - low))
    return tf.clip_by_value(action, -_EDGE, _EDGE)

  def loss(self, outputs: tf.Tensor, target: PolicyTarget) -> tf.Tensor:
    if self.best_action_loss or (self.best_action_loss is None and self.encoded_size > 1):
      best = tf.gather(target.candidates, target.choice, batch_dims=target.choice.shape.rank)
      return -self._log_prob(outputs, best)
    log_prob = self._log_prob(outputs[..., None, :], target.candidates)
    return -tf.reduce_sum(target.policy * log_prob, axis=-1)

  def entropy(self, outputs: tf.Tensor) -> tf.Tensor:
    mean, std = self.moments(outputs)
    if self.family == "squashed":
      return distributions.SquashedGaussian(mean, std, 1, tf.zeros([]), tf.ones([])).entropy()
    low, high = _shares_below_bounds(mean, std)
    left, right = (z * tf.exp(-z * z / 2) for z in ((-1 - mean) / std, (1 - mean) / std))
    cut = tf.math.log(high - low) + (left - right) / (2 * math.sqrt(math.tau) * (high - low))
    return distributions.Gaussian(mean, std, 1).entropy() + tf.reduce_sum(cut, axis=-1)

  def _log_prob(self, outputs: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """A clipped action counts as lying where it was clipped, and not anywhere in the tail beyond.

    Fitted to the tail, the policy would widen without limit, by imitating its own wide samples.
    """
    mean, std = self.moments(outputs)
    if self.family != "squashed":
      low, high = _shares_below_bounds(mean, std)
      log_share = tf.reduce_sum(tf.math.log(high - low), axis=-1)
      return distributions.Gaussian(mean, std, 1).log_prob(action) - log_share
    action = tf.clip_by_value(action, -_EDGE, _EDGE)
    cost = tf.square((tf.atanh(action) - mean) / std) / 2 + tf.math.log(std * math.sqrt(math.tau))
    return -tf.reduce_sum(cost + tf.math.log1p(-tf.square(action)), axis=-1)


def _shares_below_bounds(mean: tf.Tensor, std: tf.Tensor) -> list[tf.Tensor]:
  """A Gaussian's cumulative distribution at -1 and at 1."""
  return [tf.math.erfc((mean - end) / (std * math.sqrt(2))) / 2 for end in (-1, 1)]


Actions = DiscreteActions | SampledActions


def of(spec: specs.Spec) -> Actions:
  """The kind that suits the data. Recorded actions without bounds get those that were seen."""
  if len(spec.action) == 1:
    ((path, field),) = spec.action.items()
    seen = spec.statistics.get(path)
    bounds: Any = (field.low, field.high) if field.low else seen and (seen.minimum, seen.maximum)
    if field.classes and field.size == 1:
      return DiscreteActions(field.classes[0])
    if bounds and not field.classes:
      low, high = (np.ravel(bound).astype(np.float32) for bound in bounds)
      return SampledActions(low, high)
  found = ", ".join(f"{path} of shape {field.shape}" for path, field in spec.action.items())
  raise errors.InputError(
    "Run.algorithm = @EfficientZero needs one discrete action, or one continuous array "
    f"with finite bounds, but there is {found or 'none'}. Wrap the environment to give it one."
  )
