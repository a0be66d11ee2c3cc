"""A batch of games in which all players move once and together, each among a few candidates.

There are N games of P players. Each player has C slots for candidates, and an action is U numbers.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

# [N, M, P, U] joint actions and [N, M] seats -> [N, M] what each joint action pays its seat.
Payoffs = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
# [N, P, C] policies and an iteration's number -> [N, P, C] what each candidate earns against them.
Evaluate = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_WIDE = 32  # From this many terms on, a matrix product beats a fused sum.


class Solution(NamedTuple):
  """What a solver finds. Empty slots hold zeros.

  Attributes:
    policy: [N, P, C] what every player is taken to play.
    action_values: [N, P, C] what each candidate earns against the others.
    values: [N, P] what each player earns.
    play: [N, P, C] what a player should play itself: `policy`, unless the solver tells them apart.
    joint: [N, J, P, U] the highest-weight joint actions if the solver lets players correlate, or
      ().
    joint_weights: [N, J] their weights, which sum to 1.
  """

  policy: tf.Tensor
  action_values: tf.Tensor
  values: tf.Tensor
  play: tf.Tensor
  joint: Any = ()
  joint_weights: Any = ()


@dataclasses.dataclass(frozen=True)
class OneStep:
  """The games.

  Attributes:
    payoffs: all that is known of their rules.
    actions: [N, P, C, U] the candidates. Empty slots are scored too, so they must be legal.
    mask: [N, P, C] which slots are filled; at least one for each player.
    resample: where `payoffs` only estimates an expectation over chance, a function from a key to
      payoffs with fresh chance outcomes. Each iteration of a solver then gets its own.
  """

  payoffs: Payoffs
  actions: tf.Tensor
  mask: tf.Tensor
  resample: Callable[[tf.Tensor], Payoffs] | None = None

  def joint(self, slots: tf.Tensor) -> tf.Tensor:
    """[N, S, P] slots -> the [N, S, P, U] joint actions in them."""
    chosen = tf.gather(self.actions, tf.transpose(slots, [0, 2, 1]), batch_dims=2)
    return tf.transpose(chosen, [0, 2, 1, 3])

  def draw(self, policy: tf.Tensor, key: tf.Tensor, count: int) -> tf.Tensor:
    """[N, count, P] slots, which players draw independently from their [N, P, C] policies."""
    games, players, slots = policy.shape
    return pick(policy[:, None], noise([games, count, players, slots], key))

  def play(self, policy: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """One [N, P, U] joint action, drawn in the same way."""
    return self.joint(self.draw(policy, key, 1))[:, 0]

  def deviations(self, own: tf.Tensor, seats: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """What a player earns if it alone leaves a joint action.

    Args:
      own: [N, V, M, U] actions to try for each of V players.
      seats: [N, V] who those are.
      others: [N, S, P, U] joint actions, or [N, V, S, P, U] to give each of the V its own.

    Returns:
      [N, V, M, S] payoffs.
    """
    others = others[:, None] if others.shape.rank == 4 else others
    shape, (players, units) = [*own.shape[:3], others.shape[2]], others.shape[3:]
    seats = tf.broadcast_to(seats[:, :, None, None], shape)
    mine = seats[..., None, None] == tf.range(players)[:, None]
    joint = tf.where(mine, own[:, :, :, None, None], others[:, :, None])
    flat = tf.reshape(joint, [shape[0], -1, players, units]), tf.reshape(seats, [shape[0], -1])
    return tf.reshape(self.payoffs(*flat), shape)

  def against(self, others: tf.Tensor) -> tf.Tensor:
    """[N, P, C, S] `deviations` of every player to every one of its candidates."""
    games, players = self.mask.shape[:2]
    seats = tf.broadcast_to(tf.range(players), [games, players])
    return self.deviations(self.actions, seats, others)

  def exact(self) -> Evaluate:
    """Expectations, from a table of all P * C^P payoffs that is filled once."""
    games, players, slots, units = self.actions.shape
    combinations = list(itertools.product(range(slots), repeat=players - 1))
    places = tf.constant([[[*c[:p], 0, *c[p:]] for c in combinations] for p in range(players)])
    others = self.joint(tf.tile(tf.reshape(places, [1, -1, players]), [games, 1, 1]))
    return Table(self.against(tf.reshape(others, [games, players, -1, players, units])))

  def sampled(self, key: tf.Tensor, iterations: int) -> Evaluate:
    """Estimates, from one joint action and P * C payoffs in each iteration."""
    draws, chance_keys = noise([iterations, *self.mask.shape], key), split(key, iterations)

    def evaluate(policy: tf.Tensor, iteration: tf.Tensor) -> tf.Tensor:
      game = self
      if self.resample:
        game = dataclasses.replace(self, payoffs=self.resample(tf.gather(chance_keys, iteration)))
      return game.against(self.joint(pick(policy, tf.gather(draws, iteration))[:, None]))[..., 0]

    return evaluate

  def evaluator(self, key: tf.Tensor, iterations: int) -> Evaluate:
    """Whichever of `exact` and `sampled` asks for fewer payoffs.

    Estimates never go into a table, since a solver would exploit their errors.
    """
    _, players, slots = self.mask.shape
    if self.resample or slots ** (players - 1) > iterations:
      return self.sampled(key, iterations)
    return self.exact()


def from_table(table: tf.Tensor) -> Evaluate:
  """Expectations in games given as [N, C, ..., C, P]: an axis for each player, then who is paid."""
  games, *_, slots, players = table.shape
  own_first = [tf.experimental.numpy.moveaxis(table[..., p], 1 + p, 1) for p in range(players)]
  return Table(tf.reshape(tf.stack(own_first, axis=1), [games, players, slots, -1]))


@dataclasses.dataclass(frozen=True)
class Table:
  """An `Evaluate` that takes exact expectations.

  Attributes:
    payoffs: [N, P, C, C^(P-1)] each candidate against every choice of the others, in seat order.
  """

  payoffs: tf.Tensor

  def __call__(self, policy: tf.Tensor, iteration: tf.Tensor) -> tf.Tensor:
    games, players, _, choices = self.payoffs.shape
    others = [[other for other in range(players) if other != p] for p in range(players)]
    probs = tf.ones([games, players, 1])
    for seats in zip(*others, strict=True):
      theirs = tf.stack([policy[:, seat] for seat in seats], axis=1)
      probs = tf.reshape(probs[..., None] * theirs[:, :, None], [games, players, -1])
    if choices < _WIDE:  # Term by term, since XLA on a CPU is slow to reduce a short last axis.
      return tf.add_n([self.payoffs[..., k] * probs[:, :, None, k] for k in range(choices)])
    return tf.linalg.matvec(self.payoffs, probs)


def noise(shape: list[int], key: tf.Tensor) -> tf.Tensor:
  """Positive, finite samples from the exponential distribution, for `pick`."""
  return -tf.math.log(tf.random.stateless_uniform(shape, key, 1e-9, 1 - 1e-6, alg="philox"))


def pick(weights: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
  """[..., C] weights and `noise` -> [...] indices, sampled in proportion to the weights."""
  return tf.argmax(weights / draws, axis=-1, output_type=tf.int32)


def split(key: tf.Tensor, count: int) -> tf.Tensor:
  """[count, 2] unrelated keys."""
  return tf.random.stateless_uniform([count, 2], key, None, None, tf.int32, alg="philox")


def softmax(logits: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
  """Over the last axis, with 0 where `mask` is False."""
  return tf.nn.softmax(tf.where(mask, logits, tf.float32.min))
