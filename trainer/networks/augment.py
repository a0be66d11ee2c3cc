"""Random changes to pictures in training. All frames of one sequence get the same change."""

from collections.abc import Callable, Sequence
from typing import Any

import gin
import tensorflow as tf

from trainer.algorithm import Context
from trainer.data import specs
from trainer.data.batch import widen

Augmentation = Callable[[tf.Tensor, Context], tf.Tensor]


@gin.configurable(allowlist=["pixels"])
def random_shift(pictures: tf.Tensor, context: Context, pixels: int = 4) -> tf.Tensor:
  """Moves [B, ..., H, W, C] pictures by up to `pixels` each way, repeating the edge."""
  shifts = tf.cast(context.uniform([2]) * (2 * pixels + 1), tf.int32) - pixels
  for column, axis in enumerate([pictures.shape.rank - 3, pictures.shape.rank - 2]):
    size = pictures.shape[axis]
    sources = tf.clip_by_value(tf.range(size) + shifts[:, column, None], 0, size - 1)
    pictures = tf.gather(pictures, sources, axis=axis, batch_dims=1)
  return pictures


@gin.configurable(allowlist=["scale"])
def random_intensity(pictures: tf.Tensor, context: Context, scale: float = 0.05) -> tf.Tensor:
  """Multiplies [B, ...] pictures by 1 + `scale` times a normal draw that is clipped to 2."""
  factor = 1 + scale * tf.clip_by_value(context.normal(), -2, 2)
  return tf.cast(pictures, tf.float32) * widen(factor, pictures.shape.rank)


def augment(
  observation: Any, spec: specs.Spec, augmentations: Sequence[Augmentation], context: Context
) -> Any:
  """Applies each augmentation to each picture in a [B, T, ...] observation, in training only."""
  flat = specs.flatten(observation, specs.OBSERVATION)
  for path in sorted(flat):
    if context.training and spec.fields[path].is_picture:
      pictures = flat[path][..., None] if spec.fields[path].is_planar else flat[path]
      for augmentation in augmentations:
        pictures = augmentation(pictures, context)
      flat[path] = tf.reshape(pictures, flat[path].shape)
  return specs.part(flat, specs.OBSERVATION)
