"""The maths of soft actor-critic (Haarnoja et al. 2018) and of HSD-3 (Gehring et al. 2021)."""

import math
from typing import Any

import tensorflow as tf


def squash(mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
  """A reparameterised sample from a tanh-squashed Gaussian.

  Args:
    mean: [..., A] of the Gaussian.
    log_std: [..., A].
    noise: [..., A] standard normal noise.

  Returns:
    The [..., A] sample, within ±1, and the log-density of each of its elements.
  """
  u = mean + tf.exp(log_std) * noise
  gaussian = -0.5 * (tf.square(noise) + math.log(2 * math.pi)) - log_std
  return tf.tanh(u), gaussian - log_tanh_slope(u)


def log_tanh_slope(u: tf.Tensor) -> tf.Tensor:
  """log(1 - tanh(u)^2), in a form that stays finite where the tanh rounds to 1."""
  return 2 * (math.log(2) - u - tf.nn.softplus(-2 * u))


def backup(
  reward: tf.Tensor, ended: tf.Tensor, next_value: tf.Tensor, discount: float
) -> tf.Tensor:
  """[B] one-step targets, which are constants to the gradient. `ended` stops the bootstrap."""
  reward.shape.assert_is_compatible_with(next_value.shape)
  return tf.stop_gradient(reward + discount * tf.where(ended, 0.0, next_value))


def temperature_loss(alpha: tf.Tensor, entropy: tf.Tensor, target: float) -> tf.Tensor:
  """Lowers the temperature while the entropy is above the target, and else raises it."""
  return alpha * tf.stop_gradient(entropy - target)


def n_step_rewards(
  reward: tf.Tensor,
  terminated: tf.Tensor,
  truncated: tf.Tensor,
  discount: float,
  phase: tf.Tensor | int = 0,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
  """Sums each sequence's rewards, up to its end or its episode's.

  Args:
    reward: [B, T].
    terminated: [B, T], where an episode terminates.
    truncated: [B, T], where an episode is truncated.
    discount: discount factor per step.
    phase: [B] int32: end this many steps early, such as at the next high-level choice.

  Returns:
    [B] each of: the discounted sum, the index of the last step in it, and the factor on the value
    of that step's successor.
  """
  times = tf.range(reward.shape[1])
  stops = terminated | truncated | (times + tf.reshape(phase, [-1, 1]) >= reward.shape[1] - 1)
  last = tf.reduce_min(tf.where(stops, times, reward.shape[1] - 1), axis=1)
  discounted = reward * discount ** tf.cast(times, tf.float32)
  total = tf.reduce_sum(tf.where(times <= last[:, None], discounted, 0.0), axis=1)
  over = tf.gather(terminated, last, batch_dims=1)
  return total, last, tf.where(over, 0.0, discount ** tf.cast(last + 1, tf.float32))


def at_step(sequences: Any, index: tf.Tensor) -> Any:
  """[B, T, ...] tensors, perhaps nested -> [B, ...], each row at its own index."""
  return tf.nest.map_structure(
    lambda x: x[:, 0] if x.shape[1] == 1 else tf.gather(x, index, batch_dims=1), sequences
  )


def choice_entropy(logits: tf.Tensor) -> tf.Tensor:
  """The [...] entropy of categorical distributions with [..., n] logits."""
  return -tf.reduce_sum(tf.nn.softmax(logits) * tf.nn.log_softmax(logits), axis=-1)


def hierarchical_value(
  logits: tf.Tensor, q: tf.Tensor, goal_log_prob: tf.Tensor, alpha: tf.Tensor, beta: tf.Tensor
) -> tf.Tensor:
  """The [B] soft value of choosing among n goal spaces, and then a goal.

  Args:
    logits: [B, n] of the choice.
    q: [B, n], the value of a goal sampled in each space.
    goal_log_prob: [B, n], its log-density divided by its number of features.
    alpha: [n] temperatures of the goals.
    beta: the temperature of the choice.
  """
  expected = tf.reduce_sum(tf.nn.softmax(logits) * (q - alpha * goal_log_prob), axis=1)
  return expected + beta * (choice_entropy(logits) - math.log(logits.shape[1]))
