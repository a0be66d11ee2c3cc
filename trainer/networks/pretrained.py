"""Image encoders with pretrained weights, through KerasHub."""

import math
from collections.abc import Sequence
from typing import Any

import gin
import keras
import numpy as np

from trainer import config, errors
from trainer.graph import architectures, variables
from trainer.system import extras

_CHANNELS = 32  # That are kept at each place of the backbone's output.


@config.keras_layer
@gin.configurable
@config.fixed_on_resume("preset", "frozen", "mean", "std")
class Pretrained(keras.Layer):
  """A pretrained backbone and a small new head that keeps positions: [N, H, W, C] -> [N, features].

  The backbone always runs in inference mode, so its batch normalisation keeps its statistics.

  Args:
    preset: a KerasHub image backbone: a preset's name, "hf://owner/model" or a preset's folder.
    frozen: train only the head.
    learning_rate_scale: unless it is frozen, the backbone's learning rate as a fraction of the
      optimiser's.
    features: the size of the dense output layer, in units.
    mean: each colour's mean that the backbone expects, for pixels from 0 to 1. None takes the
      preset's own normalisation.
    std: each colour's standard deviation, if `mean` is given.
  """

  def __init__(
    self,
    preset: str = "hf://timm/resnet18.a1_in1k",
    frozen: bool = False,
    learning_rate_scale: float = 0.1,
    features: int = 128,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
  ):
    super().__init__()
    rule = "must be positive. To stop the backbone learning, set Pretrained.frozen"
    config.require(
      learning_rate_scale > 0, "Pretrained.learning_rate_scale", learning_rate_scale, rule
    )
    config.require(features > 0, "Pretrained.features", features, "must be positive")
    if mean or std:
      fits = mean and std and len(mean) == len(std) == 3 and min(std) > 0
      config.require(fits, "Pretrained.std", std, "must be 3 positive numbers, with 3 in `mean`")
    self._preset = preset
    self.backbone, normalization = _load(preset)
    if mean and std:
      normalization = 1 / (255 * np.array(std)), -np.array(mean) / std
    rule = f"must be set with Pretrained.std, as {preset} does not say how to normalise pixels"
    config.require(normalization, "Pretrained.mean", mean, rule)
    self._scale, self._offset = (np.float32(part) for part in normalization)
    self.backbone.trainable = not frozen
    variables.scale_learning_rate(self.backbone, learning_rate_scale)
    self.reduce = keras.layers.Dense(_CHANNELS, activation="relu")
    self.dense = keras.layers.Dense(features)
    self.norm = keras.layers.LayerNormalization(epsilon=1e-5)

  def build(self, shape: Any) -> None:
    size, wanted = tuple(shape[1:3]), tuple(self.backbone.inputs[0].shape[1:3])
    rule = (
      f"takes images of {wanted}, but gets {size}. Set Inputs.picture_size, allowing for a crop"
    )
    config.require(None in wanted or wanted == size, "Pretrained.preset", self._preset, rule)
    rule = f"takes RGB or grey images, but gets {shape[-1]} channels"
    config.require(shape[-1] in (1, 3), "Pretrained.preset", self._preset, rule)

  def call(self, x: Any) -> Any:
    # `Inputs` gives -0.5 to 0.5, perhaps grey. A mask's 0 and 1 become white on grey.
    pixels = keras.ops.minimum(x + 0.5, 1.0) * 255 * np.ones(3, np.float32)
    inputs = keras.tree.pack_sequence_as(self.backbone.input, [pixels * self._scale + self._offset])
    places = self.reduce(self.backbone(inputs, training=False))
    return self.norm(self.dense(keras.ops.reshape(places, [-1, math.prod(places.shape[1:])])))


def _load(preset: str) -> tuple[keras.Model, Any]:
  """The backbone, and the (scale, offset) of its pixels from 0 to 255, if the preset has those."""
  hub = extras.need("keras_hub", "pretrained")
  if stored := architectures.stored(preset):
    return keras.saving.deserialize_keras_object(stored["backbone"]), stored["normalization"]
  try:
    backbone = hub.models.Backbone.from_preset(preset)
  except Exception as error:  # Each hub's client has errors of its own.
    raise errors.InputError(f"Pretrained.preset = {preset!r} cannot be loaded: {error}") from None
  takes_images = [len(tensor.shape) for tensor in backbone.inputs] == [4]
  rule = "must be a backbone from one image to one output"
  config.require(takes_images and len(backbone.outputs) == 1, "Pretrained.preset", preset, rule)
  normalization = _normalization(hub, preset)
  described = keras.saving.serialize_keras_object(backbone)
  architectures.keep(preset, {"backbone": described, "normalization": normalization})
  return backbone, normalization


def _normalization(hub: Any, preset: str) -> Any:
  try:
    converter = hub.layers.ImageConverter.from_preset(preset)
  except FileNotFoundError:
    return None
  return converter and [converter.scale or 1.0, converter.offset or 0.0]
