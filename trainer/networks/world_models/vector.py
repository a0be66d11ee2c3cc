"""EfficientZero V2's networks for vectors. The defaults are the paper's sizes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gin
import keras
from keras import layers

from trainer import config
from trainer.networks.world_models.base import WorldModel, normalization


@gin.configurable(denylist=["sizes"])
@dataclasses.dataclass(eq=False)
class VectorModel(WorldModel):
  """EfficientZero's world model for vectors: a residual MLP with layer normalisation.

  Attributes:
    latent: size of the latent state.
    hidden: hidden width of the residual blocks in the encoder and the dynamics.
    encoder_blocks: number of residual blocks in the encoder, after its first layer.
    dynamics_blocks: number of residual blocks in the dynamics, after the one that takes the action.
    head_block: hidden width of the residual block that begins each head; 0 for none.
    pictures: a network with which the encoder begins, such as `@ConvNet`, for an image. A search in
      a vector costs far less than one in `ImageModel`'s grid.
    action_gate: multiply the dynamics' first hidden layer by a linear function of the action (Oh et
      al. 2015). This learns sooner what an action does where that depends on the state.
  """

  latent: int = 128
  hidden: int = 256
  encoder_blocks: int = 2
  dynamics_blocks: int = 2
  head_block: int = 128
  pictures: Callable[[], keras.Layer] | None = None
  action_gate: bool = False

  def __post_init__(self) -> None:
    check = config.Check(self)
    check.at_least(1, "latent", "hidden")
    check("pictures", len(self.sizes.observation) == 3 or not self.pictures, "needs an image")
    check.at_least(0, "encoder_blocks", "dynamics_blocks", "head_block")
    super().__post_init__()

  def _encode(self, observation: Any) -> Any:
    x = layers.Dense(self.latent)((self.pictures or layers.Flatten)()(observation))
    x = keras.ops.tanh(normalization("layer")(x))
    for _ in range(self.encoder_blocks):
      x = self._block(x, x, self.hidden)
    return x

  def _advance(self, latent: Any, action: Any) -> Any:
    gate = None
    if self.action_gate:
      start = keras.initializers.RandomNormal(stddev=1.0)
      gate = layers.Dense(self.hidden, kernel_initializer=start)(action)
    x = self._block(latent, layers.Concatenate()([latent, self._embed(action)]), self.hidden, gate)
    for _ in range(self.dynamics_blocks):
      x = self._block(x, x, self.hidden)
    return x

  def _neck(self, latent: Any) -> Any:
    x = self._block(latent, latent, self.head_block) if self.head_block else latent
    return normalization("layer")(x)

  def _block(self, shortcut: Any, x: Any, width: int, gate: Any = None) -> Any:
    x = layers.Dense(width, "relu")(normalization("layer")(x))
    x = x if gate is None else layers.Multiply()([x, gate])
    return layers.Add()([shortcut, layers.Dense(self.latent)(x)])
