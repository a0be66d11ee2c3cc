"""From observations in the data's units to what a network wants."""

from collections.abc import Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from trainer import config, errors
from trainer.data import specs
from trainer.data.statistics import mix
from trainer.graph import variables


class Moments(tf.Module):
  """The mean and variance of one field. They are variables, so they are saved with the weights."""

  trainable = True  # Freezing a part clears this, which stops running updates.

  def __init__(self, shape: tuple[int, ...], statistics: specs.Statistics | None):
    mean, variance, count = np.zeros(shape), np.ones(shape), 0
    if statistics:
      mean, variance, count = statistics.mean, statistics.variance, statistics.count
    self.mean = tf.Variable(np.reshape(mean, shape), trainable=False, dtype=tf.float32)
    self.variance = tf.Variable(np.reshape(variance, shape), trainable=False, dtype=tf.float32)
    self.count = tf.Variable(count, trainable=False, dtype=tf.float64)

  def absorb(self, count: float, total: Any, squares: Any) -> None:
    """Takes in `count` more values, given their sum and their sum of squares."""
    if not count:
      return
    mean = np.asarray(total) / count
    new = mean, np.maximum(np.asarray(squares) / count - mean**2, 0)
    old = self.mean.numpy().astype(np.float64), self.variance.numpy()
    fraction = count / (self.count.numpy() + count)
    mean, variance = mix(old, new, fraction)
    self.mean.assign(mean)
    self.variance.assign(variance)
    self.count.assign(self.count.numpy() + count)


def _range_of(field: specs.Field) -> tf.Variable:
  """[2, ...] bounds. They are saved with the weights, whose meaning depends on them."""
  low, high = bounds = np.array(field.bounds, np.float32)
  # A flag stays 0 or 1. Centred like pixels, the many that are off would drown the rest.
  saved = tf.Variable(bounds - np.float32(0.5) * (high - low == 1), trainable=False)
  full_range = np.array([np.zeros(field.shape), np.full(field.shape, 255)], np.float32)
  return variables.with_default(saved, full_range)


def _resize_matrix(old: int, new: int) -> np.ndarray:
  """[new, old] weights of an antialiased linear resize; XLA has no op for one."""
  centres = (np.arange(new) + 0.5) * old / new - 0.5
  weights = np.maximum(0, 1 - np.abs(np.arange(old) - centres[:, None]) / max(1, old / new))
  return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@gin.configurable(denylist=["spec"])
@config.fixed_on_resume("clip", "min_std", "picture_size")
@config.fixed_on_resume("normalize", because=config.AT_START)
class Inputs(tf.Module):
  """Standardises numbers, makes discrete values one-hot, and scales and resizes images.

  A uint8 image or board is scaled to ±0.5 by its field's range, which by default is 0 to 255.
  Where that range has only two values, they become 0 and 1. Text and action masks are left out.

  Args:
    spec: the data's fields and statistics.
    normalize: standardise numeric observations by the mean and variance of the recorded data.
    min_std: the least standard deviation to divide by, so that an almost constant input is not
      blown up into noise.
    clip: the largest absolute value of a standardised observation, in standard deviations.
    picture_size: the (height, width) in pixels that images are resized to; None keeps their size.
  """

  def __init__(
    self,
    spec: specs.Spec,
    normalize: bool = True,
    min_std: float = 0.01,
    clip: float = 10.0,
    picture_size: tuple[int, int] | None = None,
  ):
    self._fields = {p: f for p, f in spec.observation.items() if not specs.is_under(p, specs.MASK)}
    if not self._fields:
      raise errors.InputError(
        "The data has no numeric or image observation to learn from. Check Records.observation "
        "against the fields that `lockstep inspect` lists."
      )
    spec.require_pictures("Inputs.picture_size", picture_size)
    self._min_std, self._clip, self._picture_size = min_std, clip, picture_size
    self.moments = {
      path: Moments(field.shape, spec.statistics.get(path) if normalize else None)
      for path, field in self._fields.items()
      if not field.is_picture and not field.classes
    }
    self.ranges = {p: _range_of(f) for p, f in self._fields.items() if f.is_picture and f.limits}

  def __call__(self, observation: Mapping[str, tf.Tensor]) -> Any:
    """Maps [N, ...] tensors by path to float32: one tensor, or a dictionary if there are more."""
    prepared = {path: self.prepare(path, observation[path]) for path in self._fields}
    if len(prepared) == 1:
      return next(iter(prepared.values()))
    return specs.part(prepared, specs.OBSERVATION)

  def prepare(self, path: str, value: tf.Tensor) -> tf.Tensor:
    """One field's [N, ...] values. An image becomes [N, H, W, C]."""
    field = self._fields[path]
    if field.is_picture:
      if path in self.ranges:
        low, high = tf.unstack(self.ranges[path])
        value = (tf.cast(value, tf.float32) - low) * (255 / tf.maximum(high - low, 1))
      return self._image(value[..., None] if field.is_planar else value)
    if field.classes:
      hot = tf.one_hot(tf.cast(value, tf.int32), max(field.classes))
      return tf.reshape(hot, [-1, field.size * max(field.classes)])
    moments = self.moments[path]
    scale = tf.math.rsqrt(tf.maximum(moments.variance, self._min_std**2))
    # Without statistics the values are in the user's units, where the clip means nothing.
    limit = tf.where(moments.count > 0, self._clip, tf.float32.max)
    return tf.clip_by_value((tf.cast(value, tf.float32) - moments.mean) * scale, -limit, limit)

  def _image(self, value: tf.Tensor) -> tf.Tensor:
    """[N, frames..., H, W, C] -> [N, H', W', frames * C], with 0..255 as -0.5..0.5."""
    height, width, channels = value.shape[-3:]
    frames = value.shape[1:-3].num_elements()
    value = tf.transpose(tf.reshape(value, [-1, frames, height, width, channels]), [0, 2, 3, 1, 4])
    value = tf.cast(tf.reshape(value, [-1, height, width, frames * channels]), tf.float32)
    if self._picture_size:
      value = tf.einsum("nhwc,yh->nywc", value, _resize_matrix(height, self._picture_size[0]))
      value = tf.einsum("nywc,xw->nyxc", value, _resize_matrix(width, self._picture_size[1]))
    return value / 255 - 0.5
