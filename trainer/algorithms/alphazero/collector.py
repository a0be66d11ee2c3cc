"""Self-play in which every move is searched. A step is one move, as its mover saw it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer import errors
from trainer.algorithms.alphazero.planner import Planner
from trainer.arena import results
from trainer.arena.pool import SELF, OpponentPool
from trainer.arena.referee import Ending, Play, Referee, ended, ended_by, position_of
from trainer.arena.rollout import play_moves
from trainer.arena.starts import below
from trainer.data import specs
from trainer.data.specs import Arrays, Tensors
from trainer.games import base, turns
from trainer.graph import keys
from trainer.networks.seats import decoding
from trainer.stage import Collector, Stage, restore_rows, save_rows
from trainer.tally import Tally

POLICY, VALUE = "extra/policy", "extra/value"
LOW, HIGH = "train/payoff_min", "train/payoff_max"


@dataclasses.dataclass(frozen=True)
class SelfPlayRules:
  """The settings of `AlphaZero` that bear on self-play, which describes them."""

  random_moves: int
  trace_decay: float
  pool: OpponentPool | None


def require_turns(game: base.Game, movers: Any) -> None:
  """Refuses a game, given [..., P] flags of the seats that could move in some of its positions."""
  if np.sum(movers, -1).max() > 1:
    raise errors.InputError(
      f"Run.environment: the players of {game.name} move at once, and AlphaZero needs turns. Use "
      "@EquilibriumSearch or @SelfPlay."
    )


def value_targets(
  searched: np.ndarray, trace: np.ndarray, payoff: np.ndarray, over: np.ndarray
) -> np.ndarray:
  """[E, T, P] lambda-returns, which mix a game's result with the search's values on the way to it.

  Args:
    searched: [E, T, P] the search's values of each position.
    trace: [E, T] lambda: the weight of what followed each move, against the search's value.
    payoff: [E, T, P] after each move.
    over: [E, T] whether the move ended its game.
  """
  targets, later = np.empty_like(searched), searched[:, -1]
  for time in reversed(range(searched.shape[1])):
    later = np.where(over[:, time, None], payoff[:, time], later)
    targets[:, time] = later = searched[:, time] + trace[:, time, None] * (
      later - searched[:, time]
    )
  return targets


class TurnCollector(Collector):
  """Plays E games at once. A step has the observation, and the targets `POLICY` and `VALUE`."""

  def __init__(
    self,
    stage: Stage,
    envs: range,
    unroll: int,
    planner: Planner,
    referee: Referee,
    rules: SelfPlayRules,
  ):
    self._stage, self._envs, self._unroll = stage, envs, unroll
    self._planner, self._referee, self._rules = planner, referee, rules
    self._game = game = referee.game
    self._move = stage.compile(self._search_and_move, jit=game.in_graph)
    key = tf.constant(keys.at(keys.digest(stage.seed, "first games"), envs.start))
    self._play = self._begin(key, tf.range(envs.start, envs.stop))
    self._info: Arrays = {}

  @property
  def step_spec(self) -> Mapping[str, tf.TensorSpec]:
    game = self._game
    fields = specs.under(game.fields, specs.OBSERVATION)
    found = {path: tf.TensorSpec(field.shape, field.dtype) for path, field in fields.items()}
    found[POLICY] = tf.TensorSpec([game.choices], tf.float16)  # Some games have thousands.
    return found | {VALUE: tf.TensorSpec([game.players]), "weight": tf.TensorSpec([])}

  def collect(self, key: np.ndarray) -> Arrays:
    self._play, steps, info = play_moves(self._stage, self._move, self._play, key, self._unroll)
    require_turns(self._game, info["movers"])
    self._info = info
    targets = value_targets(info["searched"], info["trace"], info["payoff"], info["over"])
    return steps | {VALUE: targets, "weight": info["movers"].sum(-1, np.float32)}

  def observe(self, rollout: Mapping[str, Any], tally: Tally) -> None:
    info, names = self._info, self._game.player_names
    last = {name: value[info["over"]] for name, value in info.items()}
    payoff, games = last["payoff"], len(last["payoff"])
    tally.add_sum("train/games", games)
    tally.add_mean("train/game_length", last["steps"].sum(), games)
    for name, scores in zip(names, payoff.T, strict=True):
      tally.add_mean(f"train/score/{name}", scores.sum(dtype=np.float64), games)
    if games:
      tally.add_min(LOW, payoff.min())
      tally.add_max(HIGH, payoff.max())
    if pool := self._rules.pool:
      ours = np.arange(len(names)) == last["seat"][:, None]
      pool.record(tally, last["opponent"], results.margin(payoff, ours))

  def save(self) -> Arrays:
    return save_rows("play", self._envs, self._play)

  def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
    saved = {name: restore_rows("play", name, self._envs, arrays) for name in self._play}
    # If the limits have changed so that more has to be tracked, new games begin.
    if all(value is not None for value in saved.values()):
      self._play = tf.nest.map_structure(tf.constant, saved)

  def _begin(self, key: tf.Tensor, last_seat: tf.Tensor) -> Play:
    rules, count = self._rules, len(self._envs)
    play = self._referee.begin(key, (last_seat + 1) % self._game.players)
    play["random_moves"] = below(tf.fill([count], rules.random_moves + 1), keys.fold(key, "random"))
    play["opponent"] = rules.pool.sample(key, count) if rules.pool else tf.fill([count], SELF)
    return play

  def _search_and_move(self, play: Play, key: tf.Tensor) -> tuple[Play, Tensors, Tensors]:
    """The next play, the [E, ...] step, and what its value target and the metrics need."""
    game, rules, state = self._game, self._rules, position_of(play)
    everyone = game.observe(state)
    seen = turns.of_mover(everyone)
    found = self._planner(state, seen, key, explore=True)
    seat, choice = seen[specs.SEAT], found.action
    if rules.pool:
      own = {path: value[:, None] for path, value in seen.items()}
      member = tf.where(seat == play["seat"], SELF, play["opponent"])
      theirs = rules.pool.act(member, state, own, keys.fold(key, "opponent"))[:, 0, 0]
      choice = tf.where(member == SELF, choice, theirs)
    random = base.uniform(seen[specs.MASK][:, 0], keys.fold(key, "random move"))
    choice = tf.where(play["steps"] < play["random_moves"], random, choice)
    after = self._referee.advance(play, turns.joint_action(seat, choice, game.players), key)

    # What follows a move that the search thinks little of says little about the position.
    approval = decoding.pick(found.policy, choice) / tf.reduce_max(found.policy, 1)
    info = {name: after[name] for name in ("steps", "seat", "opponent")}
    info["trace"] = tf.where(ended_by(after, Ending.CAP), 0.0, rules.trace_decay * approval)
    info["searched"] = self._planner.payoffs.denormalize(found.values)
    info |= {"over": ended(after), "payoff": game.payoff(position_of(after))}
    info["movers"] = turns.movers(everyone)
    fresh = self._begin(keys.fold(key, "next game"), play["seat"])
    step = seen | {POLICY: tf.cast(found.policy, tf.float16)}
    return base.select(ended(after), fresh, after), step, info
