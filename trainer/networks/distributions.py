"""Distributions over actions, in the data's units.

Each takes leading axes of any rank and sums its log-probability and entropy over the `rank`
axes of one action. They are written out because importing TensorFlow Probability would add a
third of a second to every run.
"""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.algorithm import Loss, Metric
from trainer.data import specs
from trainer.data.batch import Batch
from trainer.graph import keys
from trainer.losses.soft import log_tanh_slope

# The logit of an illegal action. Unlike -inf, it leaves entropies and gradients finite even where
# nothing is legal, and its probability is still exactly 0.
ILLEGAL = -1e9
# In rollouts where the agent sometimes has no choice to make: whether it had one.
ACTED = "extra/moves"
_LOG_ROOT_TAU = math.log(math.tau) / 2


class ActionTerms(NamedTuple):
  """What an action distribution contributes to a policy gradient loss.

  Attributes:
    log_prob: [B, T], of the action taken.
    old_log_prob: [B, T], the same under the behaviour policy.
    entropy: the entropy term, before it is scaled.
    weights: [B, T] mask of the steps that count in the policy loss; None for all.
    extra: the distribution's own losses and metrics.
  """

  log_prob: tf.Tensor
  old_log_prob: tf.Tensor
  entropy: Loss
  weights: tf.Tensor | None
  extra: dict[str, Loss | Metric]


class Distribution(abc.ABC):
  """One action field, whose elements are independent."""

  def __init__(self, rank: int):
    self._axes = list(range(-rank, 0))

  @abc.abstractmethod
  def log_prob(self, action: tf.Tensor) -> tf.Tensor: ...

  @abc.abstractmethod
  def entropy(self) -> tf.Tensor: ...

  @abc.abstractmethod
  def sample(self, key: tf.Tensor) -> tf.Tensor: ...

  @abc.abstractmethod
  def mode(self) -> tf.Tensor: ...

  def _total(self, per_element: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(per_element, self._axes)


class Categorical(Distribution):
  """Discrete actions from [..., classes] logits, of which only those in `legal` can be taken.

  An element with no legal action is idle: it takes action 0, as Gymnasium's `sample(mask)` does,
  and whatever was recorded for it has probability 1.
  """

  def __init__(self, logits: tf.Tensor, legal: tf.Tensor | None, rank: int):
    super().__init__(rank)
    self._idle = None
    if legal is not None:
      self._idle = ~tf.reduce_any(legal, -1)
      is_first = np.arange(logits.shape[-1]) == 0
      logits = tf.where((self._idle[..., None] & is_first) | legal, logits, ILLEGAL)
    self._logits = logits

  def log_prob(self, action: tf.Tensor) -> tf.Tensor:
    action = tf.cast(action, tf.int32)
    if self._idle is not None:
      action = tf.where(self._idle, 0, action)
    logits = self._logits
    if not (action.shape.is_fully_defined() and action.shape == logits.shape[:-1]):
      action += tf.zeros_like(logits[..., 0], tf.int32)  # The operator does not broadcast.
      logits += tf.zeros_like(action, logits.dtype)[..., None]
    return -self._total(tf.nn.sparse_softmax_cross_entropy_with_logits(action, logits))

  def entropy(self) -> tf.Tensor:
    log_probs = tf.nn.log_softmax(self._logits)
    return -self._total(tf.reduce_sum(log_probs * tf.exp(log_probs), -1))

  def sample(self, key: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(self._logits, [-1, self._logits.shape[-1]])
    drawn = tf.random.stateless_categorical(rows, 1, key, tf.int32)
    return tf.reshape(drawn, tf.shape(self._logits)[:-1])

  def mode(self) -> tf.Tensor:
    return tf.argmax(self._logits, -1, tf.int32)


class Gaussian(Distribution):
  """`std` may have any shape that broadcasts to the mean's."""

  def __init__(self, mean: tf.Tensor, std: tf.Tensor, rank: int):
    super().__init__(rank)
    self._mean, self._std = mean, std

  def log_prob(self, action: tf.Tensor) -> tf.Tensor:
    return self._total(self._log_density(tf.cast(action, tf.float32)))

  def entropy(self) -> tf.Tensor:
    return self._total(self._entropies())

  def sample(self, key: tf.Tensor) -> tf.Tensor:
    return self._mean + self._std * tf.random.stateless_normal(tf.shape(self._mean), key)

  def mode(self) -> tf.Tensor:
    return self._mean

  def _log_density(self, x: tf.Tensor) -> tf.Tensor:
    squares = tf.math.squared_difference(x / self._std, self._mean / self._std)
    return -0.5 * squares - (tf.math.log(self._std) + _LOG_ROOT_TAU)

  def _entropies(self) -> tf.Tensor:
    return tf.ones_like(self._mean) * (tf.math.log(self._std) + _LOG_ROOT_TAU + 0.5)


class SquashedGaussian(Gaussian):
  """`centre + radius * tanh(u)` for a Gaussian u, with the change of scale in its density."""

  # An action on a bound would have u at infinity. So the tail beyond this point is spread evenly
  # over the sliver that is left, which keeps the density finite and its total at 1.
  _EDGE = 0.999

  def __init__(
    self,
    mean: tf.Tensor,
    std: tf.Tensor,
    rank: int,
    centre: tf.Tensor,
    radius: tf.Tensor,
    greedy: str = "median",
  ):
    super().__init__(mean, std, rank)
    self._centre, self._radius, self._greedy = centre, radius, greedy

  def log_prob(self, action: tf.Tensor) -> tf.Tensor:
    unit = (tf.cast(action, tf.float32) - self._centre) / self._radius
    u = tf.atanh(tf.clip_by_value(unit, -self._EDGE, self._EDGE))
    inside = self._log_density(u) - self._log_slope(u)
    distance = tf.sign(u) * (self._mean - u) / self._std
    tail = _log_normal_cdf(distance) - tf.math.log((1 - self._EDGE) * self._radius)
    return self._total(tf.where(tf.abs(unit) < self._EDGE, inside, tail))

  def entropy(self) -> tf.Tensor:
    return self._total(self._entropies() + self._expected(self._log_slope))

  def _expected(self, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """The mean of a function of u by Gauss-Hermite quadrature, as there is no closed form."""
    points, weights = np.polynomial.hermite_e.hermegauss(12)
    shape = [-1] + [1] * self._mean.shape.rank
    u = self._mean + self._std * points.astype(np.float32).reshape(shape)
    shares = (weights / weights.sum()).astype(np.float32).reshape(shape)
    return tf.reduce_sum(shares * function(u), 0)

  def sample(self, key: tf.Tensor) -> tf.Tensor:
    return self._centre + self._radius * tf.tanh(super().sample(key))

  def mode(self) -> tf.Tensor:
    """The greedy action: the mean action, or the tanh of u's mean, which is the median."""
    unit = self._expected(tf.tanh) if self._greedy == "mean" else tf.tanh(self._mean)
    return self._centre + self._radius * unit

  def _log_slope(self, u: tf.Tensor) -> tf.Tensor:
    return log_tanh_slope(u) + tf.math.log(self._radius)


def _log_normal_cdf(x: tf.Tensor) -> tf.Tensor:
  """Far to the left, where erfc underflows, it uses Abramowitz and Stegun's series 26.2.12."""
  near, far = tf.maximum(x, -9.0), tf.minimum(x, -9.0)
  square = tf.square(far)
  series = tf.math.log((1 - (1 - 3 / square) / square) / -far) - square / 2 - _LOG_ROOT_TAU
  return tf.where(x > -9, tf.math.log(tf.math.erfc(-near / math.sqrt(2)) / 2), series)


class Actions:
  """The joint distribution of a whole action: one tensor, or a dictionary of independent ones.

  Attributes:
    parts: each field's distribution, by its whole path.
  """

  def __init__(self, parts: Mapping[str, Distribution]):
    self.parts = dict(parts)

  def log_prob(self, action: Any) -> tf.Tensor:
    flat = specs.flatten(action, specs.ACTION)
    return tf.add_n([part.log_prob(flat[path]) for path, part in self.parts.items()])

  def entropy(self) -> tf.Tensor:
    return tf.add_n([part.entropy() for part in self.parts.values()])

  def is_legal(self, batch: Batch) -> tf.Tensor | None:
    """[B, T], whether each recorded action's own mask allows it; None if there are no masks."""
    masked = [path for path in self.parts if specs.mask_of(path) in batch]
    if not masked:
      return None
    return tf.add_n([self.parts[path].log_prob(batch[path]) for path in masked]) > ILLEGAL / 2

  def policy_terms(self, batch: Batch, advantage: tf.Tensor) -> ActionTerms:
    log_prob = self.log_prob(batch.action)
    return ActionTerms(log_prob, batch["extra/log_prob"], Loss(self.entropy()), None, {})

  def sample(self, key: tf.Tensor) -> Any:
    flat = {path: part.sample(keys.fold(key, path)) for path, part in self.parts.items()}
    return specs.part(flat, specs.ACTION)

  def mode(self) -> Any:
    return specs.part({path: part.mode() for path, part in self.parts.items()}, specs.ACTION)
