"""The `Game` interface: rules for several players, as functions of a batch of positions.

Shapes use N positions, P players, U units (the choices that a player makes in one move; 1 in most
games) and K choices for each unit. In a game of turns, those who wait have no legal choice.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer import errors
from trainer.data import specs
from trainer.data.specs import Arrays, Tensors
from trainer.envs.base import Environment, VectorEnv

State = dict[str, Any]
# Graph code that plays S seats in N positions: from the state, those seats' [N, S, ...]
# observations and an int32 [2] key, to their [N, S, U] actions.
Agent = Callable[[State, Tensors, Any], tf.Tensor]
# From [M] indices of positions, which may repeat, their [M, P, U] actions and a key, to M results.
Stepper = Callable[[tf.Tensor, tf.Tensor, Any], State]

_RECORDED = "players", "rotated", "draw_vote"  # Attributes that recorded data carries as metadata.


class Outcomes(NamedTuple):
  """M positions that chance can lead to, as arrays or tensors.

  Attributes:
    state: [M, ...].
    source: [M] which of the given positions each comes from.
    probability: [M], summing to 1 for each source.
  """

  state: State
  source: Any
  probability: Any


class Recorded(NamedTuple):
  """M positions from saved games, from which play can start.

  Attributes:
    state: [M, ...] arrays. None of them is over.
    game: [M] int32, the number of the game that each is from.
    remaining: [M] int32, how many later positions of that game are here.
    winner: [M] int32, the seat that won that game, or -1 for a tie.
  """

  state: State
  game: np.ndarray
  remaining: np.ndarray
  winner: np.ndarray

  @classmethod
  def of(cls, games: Sequence[tuple[Sequence[Arrays], np.ndarray]]) -> "Recorded":
    """From each game's positions in order, and its [P] final scores. Not all may be empty."""
    kept, labels = [position for positions, _ in games for position in positions], []
    for number, (positions, final) in enumerate(games):
      winner = final.argmax() if (final == final.max()).sum() == 1 else -1
      labels += [(number, left, winner) for left in reversed(range(len(positions)))]
    state = {name: np.stack([position[name] for position in kept]) for name in kept[0]}
    return cls(state, *np.array(labels, np.int32).T)


class GameRecorder(abc.ABC):
  """Describes games that were played side by side, as JSON values. It is called outside a graph."""

  @abc.abstractmethod
  def moves(self, state: State, action: tf.Tensor) -> list[Any]:
    """For each of N positions, a record of it and of its [N, P, U] action."""

  @abc.abstractmethod
  def games(self, moves: list[list[Any]], final: State) -> list[dict[str, Any]]:
    """Each game, from the records of its moves and its last position."""


class Game(Environment):
  """The rules of a game. A state is a flat dictionary of [N, ...] tensors of fixed shapes.

  Attributes:
    players: P.
    player_names: a lower-case name for each seat, for tags.
    units: U, the rows of an action.
    choices: K.
    fields: one seat's observation, with `action_mask` [U, K] and `seat`, and its `action` [U].
    metadata: what a policy needs to know about the game, stored with recorded data.
    in_graph: whether XLA can compile the methods. If not, they still are graph code, but call
      Python.
    shares: whether payoffs are non-negative and sum to 1.
    rotated: whether an observation lists the players starting from its own seat, so that its
      player i is seat (seat + i) % P. Payoffs and all else are in seat order even so.
    hidden: whether the state holds something that a seat cannot observe.
    symmetric: whether players are interchangeable, so that `relabel` works.
    truncates: whether `truncated` can ever be true.
    accumulates: whether the payoff is a running sum of rewards, to be paid as they come.
    max_moves: the most steps that a game can last, if that is known.
  """

  in_graph = True
  shares = False
  rotated = False
  hidden = False
  symmetric = False
  truncates = False
  accumulates = False
  max_moves: int | None = None

  def __init__(
    self,
    name: str,
    players: int | Sequence[str],
    choices: int,
    observation: Mapping[str, specs.Field],
    units: int = 1,
  ) -> None:
    """Describes the game. A subclass sets the other attributes before it calls this.

    Args:
      name: what messages call it.
      players: their number, or their names.
      choices: K.
      observation: what one seat sees beside its mask and seat, by path below `observation/`.
      units: U.
    """
    names = [f"player_{i}" for i in range(players)] if isinstance(players, int) else players
    self.name, self.player_names = name, tuple(names)
    self.players, self.units, self.choices = len(names), units, choices
    self.fields = {
      **specs.flatten(observation, specs.OBSERVATION),
      specs.MASK: specs.Field((units, choices), "bool"),
      specs.SEAT: specs.Field((), "int32", classes=(self.players,)),
      specs.ACTION: specs.Field((units,), "int32", classes=(choices,) * units),
    }
    self.metadata = {name: getattr(self, name, False) for name in _RECORDED}

  @abc.abstractmethod
  def reset(self, key: Any, count: int) -> State:
    """Returns `count` opening positions, sampled with the stateless seed `key`, an int32 [2]."""

  @abc.abstractmethod
  def observe(self, state: State) -> Tensors:
    """Returns [N, P, ...] for each observation path. Nothing is legal in a finished game."""

  @abc.abstractmethod
  def step(self, state: State, action: tf.Tensor, key: Any) -> State:
    """Plays one move. A finished game stays as it is.

    Args:
      state: [N, ...].
      action: [N, P, U] int32 legal choices, and -1 in the rows that have none.
      key: an int32 [2] seed for chance.
    """

  @abc.abstractmethod
  def over(self, state: State) -> tf.Tensor:
    """[N] bool, whether the game has ended."""

  @abc.abstractmethod
  def payoff(self, state: State) -> tf.Tensor:
    """[N, P] float32, the game's own score as things stand."""

  def truncated(self, state: State) -> tf.Tensor:
    """[N, P] bool, whose play has been cut short by a time limit, so that values bootstrap."""
    return tf.zeros([size(state), self.players], tf.bool)

  def observe_one(self, state: State, seats: tf.Tensor) -> Tensors:
    """The [N, ...] observations of [N] seats. A game may override it to skip the others' work."""
    return {path: tf.gather(x, seats, batch_dims=1) for path, x in self.observe(state).items()}

  def stepper(self, state: State) -> Stepper:
    """`step` for a search, which tries many actions in each position.

    A game may override it to do the work that depends only on the position once.
    """
    return lambda index, action, key: self.step(take(state, index), action, key)

  @functools.cached_property
  def stochastic(self) -> bool:
    """Whether moves involve chance. By default, whether the graph of `step` reads its key."""

    @tf.function(input_signature=[tf.TensorSpec([2], tf.int32)], autograph=False)
    def move(key: tf.Tensor) -> State:
      action = tf.zeros([1, self.players, self.units], tf.int32)
      return self.step(self.reset(tf.constant([0, 0]), 1), action, key)

    return bool(move.get_concrete_function().inputs[0].consumers())

  @property
  def lists_successors(self) -> bool:
    """Whether `successors` can be called. By default, whether a subclass defines it."""
    return type(self).successors is not Game.successors

  def successors(self, state: State, action: tf.Tensor, key: Any) -> Outcomes:
    """All that `step` can return, as graph code, so that a search can take the expectation.

    Where the game is compiled, M must follow from N: pad with valid positions of probability 0.
    """
    raise NotImplementedError(f"{self.name} does not list its successors.")

  def alive(self, state: State) -> tf.Tensor:
    """[N, P] bool, who has not been eliminated. The end of the game eliminates nobody."""
    return tf.ones([size(state), self.players], tf.bool)

  def is_movement(self, state: State) -> tf.Tensor:
    """[N] bool, whether the next move is a main one, as opposed to a minor phase between them."""
    return tf.ones([size(state)], tf.bool)

  def position(self, state: State) -> tf.Tensor | None:
    """[N] int64 hash of the board alone, in a game where boards can repeat."""
    return None

  def near(self, state: State) -> tf.Tensor:
    """[N, P, U, U] bool, the units to resample with each unit in a local edit of an action."""
    return tf.eye(self.units, batch_shape=[size(state), self.players], dtype=tf.bool)

  def relabel(self, state: State, order: tf.Tensor) -> State:
    """The same positions with seat i in the place of seat `order[n, i]`, for [N, P] `order`."""
    raise errors.InputError(f"The players of {self.name} differ, and cannot be permuted.")

  def relabel_action(self, state: State, action: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
    """What [N, P, ..., U] actions in `state` become in `relabel(state, order)`."""
    return tf.gather(action, order, batch_dims=1)

  def recorded(self, paths: str | Sequence[str]) -> Recorded:
    """Reads the positions of saved games, given paths or globs."""
    raise errors.InputError(f"{self.name} cannot start from saved games.")

  def recorder(self) -> GameRecorder:
    """What writes the games of `evaluate --games`."""
    raise errors.InputError(f"--games: {self.name} has no format for saved games.")

  def scripted_players(self) -> dict[str, Agent]:
    """Players that need no training, by the lower-case names that `evaluate --opponent` takes."""
    return {"uniform": uniform_agent}

  def openings(self) -> Outcomes:
    """All that `reset` can return. A game with chance defines it in order to be solved exactly."""
    return self._without_chance(lambda key: self.reset(key, 1))

  def outcomes(self, state: State, action: np.ndarray) -> Outcomes:
    """All that `step` can return, as for `openings`. It is called outside any graph."""
    return self._without_chance(lambda key: self.step(state, tf.constant(action), key))

  def open(self, ids: range, seed: int, *, render: bool = False) -> VectorEnv:
    raise errors.InputError(
      f"{self.name} is a game of {self.players} players, which this algorithm or command cannot "
      "play. Choose an algorithm for games; see docs/games.md."
    )

  def _without_chance(self, draw: Any) -> Outcomes:
    # Several keys, since two flips of a coin agree half the time.
    first, *others = (to_numpy(draw(tf.constant([seed, 0]))) for seed in range(4))
    if not all(np.array_equal(first[name], other[name]) for other in others for name in first):
      raise errors.InputError(
        f"{self.name} involves chance, so it can be solved exactly only if it lists what may "
        "happen, in `openings` and `outcomes`."
      )
    count = int(size(first))
    return Outcomes(first, np.arange(count), np.ones(count))

  def _observation(self, mask: tf.Tensor, **parts: tf.Tensor) -> Tensors:
    """Puts a [N, P, U, K] mask and [N, P, ...] parts under their paths, and adds the seats."""
    seat = tf.broadcast_to(tf.range(self.players), [size({specs.MASK: mask}), self.players])
    return {**specs.flatten(parts, specs.OBSERVATION), specs.MASK: mask, specs.SEAT: seat}


def size(state: State) -> Any:
  """N: a number if it is known while tracing, or else a scalar tensor."""
  first = next(iter(state.values()))
  return tf.shape(first)[0] if first.shape[0] is None else first.shape[0]


def select(condition: tf.Tensor, chosen: State, other: State) -> State:
  """The positions of `chosen` where the [N] `condition` holds, and of `other` elsewhere."""
  return {
    name: tf.where(tf.reshape(condition, [-1] + [1] * (len(value.shape) - 1)), value, other[name])
    for name, value in chosen.items()
  }


def take(state: State, indices: Any) -> State:
  """The positions at [M] `indices`, which may repeat."""
  return {name: tf.gather(value, indices) for name, value in state.items()}


def to_numpy(state: State) -> Arrays:
  """The same state as arrays, outside a graph."""
  return {name: np.asarray(value) for name, value in state.items()}


def rotations(values: tf.Tensor) -> tf.Tensor:
  """Turns [N, P, ...] in seat order into [N, P, P, ...]: each seat's list, starting from itself."""
  seats = np.arange(values.shape[1])
  return tf.gather(values, (seats[:, None] + seats) % len(seats), axis=1)


def uniform(mask: tf.Tensor, key: Any) -> tf.Tensor:
  """[...] int32, a uniform sample among the true entries of a [..., K] mask; -1 if none is."""
  counts, width = tf.cast(mask, tf.float32), mask.shape[-1]
  if width <= 128:  # XLA multiplies by a small triangle three times as fast as it accumulates.
    running = tf.tensordot(counts, np.tri(width, dtype=np.float32).T, 1)
  else:
    running = tf.cumsum(counts, -1)
  total = running[..., -1]
  # One random number for each row, not for each choice: random bits cost more than the rules do.
  rank = tf.floor(tf.random.stateless_uniform(tf.shape(total), key, alg="philox") * total)
  return tf.where(total > 0, tf.reduce_sum(tf.cast(running <= rank[..., None], tf.int32), -1), -1)


def uniform_agent(state: State, observation: Tensors, key: Any) -> tf.Tensor:
  """Makes any legal choice with equal probability."""
  return uniform(observation[specs.MASK], key)


def win_or_lose(points: tf.Tensor) -> tf.Tensor:
  """[N, P] payoffs for [N, P] points: the leaders share +1, the rest -1; 0 if all tie."""
  leads = tf.equal(points, tf.reduce_max(points, -1, keepdims=True))
  leaders = tf.reduce_sum(tf.cast(leads, tf.float32), -1, keepdims=True)
  others = points.shape[-1] - leaders
  return tf.where(others > 0, tf.where(leads, 1 / leaders, -1 / tf.maximum(others, 1.0)), 0.0)
