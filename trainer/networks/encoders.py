"""Keras layers that turn prepared observations into one feature vector each."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import gin
import keras
import numpy as np

from trainer import config, errors


def _dense_initializer(orthogonal: bool) -> Any:
  return keras.initializers.Orthogonal(math.sqrt(2)) if orthogonal else "glorot_uniform"


def _activation(name: str, setting: str) -> keras.Layer:
  try:
    return keras.layers.Activation(name)
  except ValueError:
    raise errors.InputError(
      f"{setting} = {name!r} is not a Keras activation. Try 'relu', 'tanh' or 'gelu'."
    ) from None


@config.keras_layer
@gin.configurable
@config.fixed_on_resume("activation")
@config.fixed_on_resume("orthogonal", because=config.AT_START)
class MLP(keras.Layer):
  """Dense layers, each followed by normalisation, the activation and dropout: [N, F] -> [N, F'].

  Args:
    hidden: the size of each hidden layer, in units.
    activation: the activation function, by its Keras name, such as "relu" or "tanh".
    normalization: normalisation after each dense layer: "layer", "batch" or None.
    dropout: the dropout rate: the fraction of units dropped in training.
    orthogonal: start from orthogonal weights, as policy gradients usually do.
  """

  def __init__(
    self,
    hidden: Sequence[int] = (256, 256),
    activation: str = "relu",
    normalization: Literal["layer", "batch"] | None = None,
    dropout: float = 0.0,
    orthogonal: bool = False,
  ):
    super().__init__()
    config.require(all(width > 0 for width in hidden), "MLP.hidden", hidden, "must be positive")
    config.require(0 <= dropout < 1, "MLP.dropout", dropout, "must be at least 0 and below 1")
    self.dense = [
      keras.layers.Dense(width, kernel_initializer=_dense_initializer(orthogonal))
      for width in hidden
    ]
    norms = {"layer": keras.layers.LayerNormalization, "batch": keras.layers.BatchNormalization}
    self.norms = [norms[normalization](epsilon=1e-5) for _ in hidden] if normalization else []
    self.activation = _activation(activation, "MLP.activation")
    self.dropout = keras.layers.Dropout(dropout) if dropout else None

  def call(self, x: Any, training: bool = False) -> Any:
    for index, dense in enumerate(self.dense):
      x = dense(x)
      if self.norms:
        x = self.norms[index](x, training=training)
      x = self.activation(x)
      if self.dropout:
        x = self.dropout(x, training=training)
    return x


@config.keras_layer
@gin.configurable
@config.fixed_on_resume("layers", "activation", "padding", "keypoints")
class ConvNet(keras.Layer):
  """Strided convolutions and a dense layer: [N, H, W, C] -> [N, features].

  Args:
    layers: (filters, kernel size, stride) for each convolution.
    features: the size of the dense output layer, in units.
    activation: the activation function, by its Keras name, such as "relu" or "tanh".
    padding: "same" pads each convolution's input with zeros; "valid" does not, as in DQN's network.
    keypoints: reduce each channel to its peak and its centre of mass, in place of flattening. Where
      a few small objects matter, what is learned in one place then holds in all.
  """

  def __init__(
    self,
    layers: Sequence[tuple[int, int, int]] = ((16, 4, 4), (32, 3, 2), (32, 3, 2)),
    features: int = 128,
    activation: str = "relu",
    padding: Literal["same", "valid"] = "same",
    keypoints: bool = False,
  ):
    super().__init__()
    self._keypoints = keypoints
    self.convolutions = [keras.layers.Conv2D(*layer, padding=padding) for layer in layers]
    self.dense = keras.layers.Dense(features)
    self.activation = _activation(activation, "ConvNet.activation")

  def build(self, shape: Any) -> None:
    size = np.array(shape[1:3])
    for convolution in self.convolutions:
      lost = np.subtract(convolution.kernel_size, 1) * (convolution.padding == "valid")
      size = np.ceil((size - lost) / convolution.strides)
    rule = f"leaves nothing of an image of {shape[1:3]}. Use 'same', or fewer or smaller layers"
    config.require(size.min() > 0, "ConvNet.padding", "valid", rule)

  def call(self, x: Any) -> Any:
    for convolution in self.convolutions:
      x = self.activation(convolution(x))
    return self.activation(self.dense(_flatten(_to_keypoints(x) if self._keypoints else x)))


def _to_keypoints(x: Any) -> Any:
  """[N, H, W, C] -> [N, 3, C]: each channel's peak, and its centre's row and column within ±1."""
  parts = [keras.ops.max(x, axis=(1, 2))]
  for across in (2, 1):
    mass = keras.ops.sum(keras.ops.relu(x), axis=across)
    places = np.linspace(-1, 1, mass.shape[1], dtype=np.float32)[:, None]
    # The constant draws a channel that sees almost nothing to the middle.
    parts.append(keras.ops.sum(mass * places, axis=1) / (keras.ops.sum(mass, axis=1) + 0.1))
  return keras.ops.stack(parts, axis=1)


def _flatten(x: Any) -> Any:
  return keras.ops.reshape(x, [-1, math.prod(x.shape[1:])])


@config.keras_layer
@gin.configurable
class Encoder(keras.Layer):
  """Encodes one array or a dictionary of them: each image alone, then everything together.

  Args:
    pictures: makes the encoder of each [N, H, W, C] image.
    torso: makes the layer for the joined [N, F] features.
  """

  def __init__(
    self, pictures: Callable[[], keras.Layer] = ConvNet, torso: Callable[[], keras.Layer] = MLP
  ):
    super().__init__()
    self._make_pictures = pictures
    self.pictures: dict[str, keras.Layer] = {}
    self.torso = torso()

  def build(self, inputs_shape: Any) -> None:
    for name, shape in _named(inputs_shape):
      if len(shape) == 4:
        self.pictures[name] = self._make_pictures()

  def call(self, inputs: Any, training: bool = False) -> Any:
    parts = [
      self.pictures[name](x, training=training) if name in self.pictures else _flatten(x)
      for name, x in _named(inputs)
    ]
    return self.torso(keras.ops.concatenate(parts, axis=-1), training=training)


def _named(inputs: Any) -> list[tuple[str, Any]]:
  return sorted(inputs.items()) if isinstance(inputs, Mapping) else [("observation", inputs)]
