"""EfficientZero V2's networks for vectors. The defaults are the paper's sizes."""

import dataclasses
from collections.abc import Sequence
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
    convolutions: channels of unpadded 3 x 3 convolutions with which the encoder begins, for a small
      image. A search in a vector costs far less than one in `ImageModel`'s grid.
  """

  latent: int = 128
  hidden: int = 256
  encoder_blocks: int = 2
  dynamics_blocks: int = 2
  head_block: int = 128
  convolutions: Sequence[int] = ()

  def __post_init__(self) -> None:
    check = config.Check(self)
    check.at_least(1, "latent", "hidden", "convolutions")
    *grid, _ = self.sizes.observation or [0]
    fits = len(grid) == 2 and min(grid) > 2 * len(self.convolutions)
    rule = "needs an image, with sides of more than two pixels for each convolution"
    check("convolutions", fits or not self.convolutions, rule)
    check.at_least(0, "encoder_blocks", "dynamics_blocks", "head_block")
    super().__post_init__()

  def _encode(self, observation: Any) -> Any:
    for channels in self.convolutions:
      observation = layers.Conv2D(channels, 3, activation="relu")(observation)
    x = layers.Dense(self.latent)(layers.Flatten()(observation))
    x = keras.ops.tanh(normalization("layer")(x))
    for _ in range(self.encoder_blocks):
      x = self._block(x, x, self.hidden)
    return x

  def _advance(self, latent: Any, action: Any) -> Any:
    x = self._block(latent, layers.Concatenate()([latent, self._embed(action)]), self.hidden)
    for _ in range(self.dynamics_blocks):
      x = self._block(x, x, self.hidden)
    return x

  def _neck(self, latent: Any) -> Any:
    x = self._block(latent, latent, self.head_block) if self.head_block else latent
    return normalization("layer")(x)

  def _block(self, shortcut: Any, x: Any, width: int) -> Any:
    x = layers.Dense(width, "relu")(normalization("layer")(x))
    return layers.Add()([shortcut, layers.Dense(self.latent)(x)])
