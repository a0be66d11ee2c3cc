"""The loop of a collector whose moves are separate calls from Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.arena.referee import Play
from trainer.graph import keys
from trainer.stage import Stage


def play_moves(
  stage: Stage, move: Callable[[Play, tf.Tensor], Any], play: Play, key: Any, count: int
) -> tuple[Any, ...]:
  """Makes `count` moves in E games, with a heartbeat before each.

  Args:
    stage: the worker context.
    move: from a play and a key to the next play, followed by nests of [E, ...] tensors.
    play: the games as they stand.
    key: the int32[2] key of the first move. Later ones count on from it.
    count: the rollout length, T.

  Returns:
    The last play, followed by those nests as [E, T, ...] arrays.
  """
  moves = []
  for time in range(count):
    stage.progress()
    play, *made = move(play, tf.constant(keys.at(key[0], int(key[1]) + time)))
    moves.append(made)
  return play, *tf.nest.map_structure(lambda *parts: np.stack(parts, axis=1), *moves)
