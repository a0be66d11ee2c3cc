"""Collects rollouts from parallel games, each of which resets when it ends."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.arena import match, results
from trainer.arena.pool import SELF, OpponentPool
from trainer.arena.referee import Play, Referee, ended, position_of, seat_ends
from trainer.arena.rewards import Rewards
from trainer.arena.rollout import play_moves
from trainer.arena.starts import below
from trainer.data import specs
from trainer.data.batch import merge_axes
from trainer.data.specs import Arrays, Tensors
from trainer.games import base
from trainer.graph import keys
from trainer.graph.carried import CarriedState
from trainer.graph.scan import scan
from trainer.networks.seats import SeatPolicy
from trainer.stage import Collector, Stage, episode_spec, restore_rows, save_rows
from trainer.tally import Tally

ROTATING, RANDOM = "rotating", "random"


@dataclasses.dataclass(frozen=True)
class Lineup:
  """Who plays where.

  Attributes:
    policy: the one that learns.
    opponent: plays all seats but one. With None, the policy plays them all and learns from each.
    seat: the policy's: "rotating", "random" or a player's name.
    relabel: in each game, permute the players as everybody sees them.
    updates: a variable that counts them, for backplay.
    pool: each game draws its opponent from this, and `opponent` plays where that is `SELF`.
    temperature: of the networks in the pool.
  """

  policy: SeatPolicy
  opponent: match.Agent | None
  seat: str
  relabel: bool
  updates: Any
  pool: OpponentPool | None = None
  temperature: float = 1.0


class SelfPlayCollector(Collector):
  """A row of a rollout is one seat's view of each move, even of those in which it has no choice.

  Beside the paths of a `Batch`, it has `extra/joint_action`, so that a recorded episode holds all
  players' moves.
  """

  def __init__(
    self, stage: Stage, envs: range, unroll: int, lineup: Lineup, referee: Referee, rewards: Rewards
  ):
    self._stage, self._envs, self._unroll = stage, envs, unroll
    self._lineup, self._referee, self._rewards = lineup, referee, rewards
    self._game = game = referee.game
    self.rows, self.in_graph = 1 if lineup.opponent else game.players, game.in_graph
    self._move_on_host = stage.compile(self._move, jit=False)
    key = tf.constant(keys.at(keys.digest(stage.seed, "first games"), envs.start))
    play = self._begin(key, tf.range(envs.start, envs.stop) - 1)
    self._metric_names = list(self._measure(play, play["return"]))
    self._play = CarriedState(play)

  @property
  def step_spec(self) -> Mapping[str, tf.TensorSpec]:
    extra = {"extra/log_prob": tf.TensorSpec([])} | self._lineup.policy.rows_class.extra_spec
    return episode_spec(self._game.fields) | extra

  def collect(self, key: Any) -> Tensors:
    play = self._play.read()
    if self.in_graph:
      play, steps = scan(lambda t, p: self._move(p, key + tf.stack([0, t])), play, self._unroll)
      steps = {path: tf.experimental.numpy.swapaxes(x, 0, 1) for path, x in steps.items()}
    else:
      play, arrays = play_moves(self._stage, self._move_on_host, play, key, self._unroll)
      steps = tf.nest.map_structure(tf.constant, arrays)
    self._play.assign(play)
    return steps

  def observe(self, rollout: Mapping[str, Any], tally: Tally) -> None:
    done = np.asarray(rollout["game_over"])
    metrics = dict(zip(self._metric_names, np.asarray(rollout["results"])[done].T, strict=True))
    results.add(tally, "train", metrics, np.asarray(rollout["seat"])[done], self._game.player_names)
    tally.add_sum("train/games", done.sum() // self.rows)
    if pool := self._lineup.pool:
      member, seat, payoff = (np.asarray(rollout[p])[done] for p in ("opponent", "seat", "payoff"))
      ours = np.arange(self._game.players) == seat[:, None]
      pool.record(tally, member, results.margin(payoff, ours))

  def save(self) -> Arrays:
    return save_rows("tables", self._envs, self._play.numpy())

  def restore(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    saved = {name: restore_rows("tables", name, self._envs, arrays) for name in self._play.read()}
    # If the limits have changed so that more has to be tracked, new games begin.
    if all(value is not None for value in saved.values()):
      self._play.assign(saved)
    return np.repeat(self._play.numpy()["steps"] == 0, self.rows)

  def _begin(self, key: tf.Tensor, last_seat: tf.Tensor) -> Play:
    lineup, players = self._lineup, self._game.players
    if lineup.seat == ROTATING:
      seat = (last_seat + 1) % players
    elif lineup.seat == RANDOM:
      seat = below(tf.fill(last_seat.shape, players), keys.fold(key, "seat"))
    else:
      seat = tf.fill(last_seat.shape, self._game.player_names.index(lineup.seat))
    play = self._referee.begin(key, seat, tf.cast(lineup.updates, tf.int32))
    play["return"] = tf.zeros([len(self._envs), players])
    if lineup.pool:
      play["opponent"] = lineup.pool.sample(key, len(self._envs))
    if lineup.relabel:
      noise = tf.random.stateless_uniform(play["return"].shape, keys.fold(key, "order"))
      play["order"] = tf.argsort(noise)
      play["labels"] = tf.argsort(play["order"])  # What each seat is shown as.
    return play

  def _move(self, play: Play, key: tf.Tensor) -> tuple[Play, Tensors]:
    """One move in every game, and its [N * rows, ...] step."""
    game, lineup = self._game, self._lineup
    seats = match.seats_from(play["seat"], game.players)
    shown = tf.gather(play["labels"], seats, batch_dims=1) if lineup.relabel else seats
    ours, theirs, view = shown[:, : self.rows], shown[:, self.rows :], self._view(play)
    observation = game.observe(view)
    step = self._act(_as_rows(match.seen_by(observation, ours)), keys.fold(key, "policy"))
    action = tf.reshape(step[specs.ACTION], [-1, self.rows, game.units])
    if lineup.opponent:
      given = view, match.seen_by(observation, theirs), keys.fold(key, "opponent")
      rest = lineup.opponent(*given)
      if lineup.pool:
        drawn = lineup.pool.act(play["opponent"], *given, lineup.temperature)
        rest = tf.where(tf.equal(play["opponent"], SELF)[:, None, None], rest, drawn)
      action = tf.concat([action, rest], 1)
    action = as_shown = match.in_seat_order(action, play["seat"])
    if lineup.relabel:
      as_shown = tf.gather(action, play["order"], batch_dims=1)
      action = game.relabel_action(view, as_shown, play["labels"])

    after = self._referee.advance(play, action, key)
    reward = self._rewards(play, after)
    after["return"] += reward
    playing, terminated, truncated = seat_ends(game, play, after)
    successor = _as_rows(match.seen_by(game.observe(self._view(after)), ours))
    step |= {f"next_{path}": value for path, value in successor.items()}
    by_seat = {"results": tf.stack([*self._measure(after, reward).values()], -1), "reward": reward}
    by_seat |= {"terminated": terminated, "truncated": truncated}
    by_seat["weight"] = tf.cast(playing, tf.float32)
    seats = seats[:, : self.rows]
    step |= _as_rows(match.seen_by(by_seat, seats) | {"seat": seats})
    by_game = {"game_over": ended(after), "first": tf.equal(play["steps"], 0)}
    by_game["extra/joint_action"] = as_shown
    if lineup.pool:
      by_game |= {"opponent": play["opponent"], "payoff": game.payoff(position_of(after))}
    step |= {path: tf.repeat(value, self.rows, 0) for path, value in by_game.items()}
    return self._replace_ended(after, keys.fold(key, "next game")), step

  def _view(self, play: Play) -> base.State:
    state = position_of(play)
    return self._game.relabel(state, play["order"]) if self._lineup.relabel else state

  def _act(self, observation: Tensors, key: tf.Tensor) -> Tensors:
    policy = self._lineup.policy
    features = policy.encode(observation)
    action, log_prob = (drawn[:, 0] for drawn in policy.sample(features, key))
    step = observation | {specs.ACTION: action, "extra/log_prob": log_prob}
    return step | policy.rows_class.record(policy, features, action)

  def _measure(self, play: Play, reward: tf.Tensor) -> Tensors:
    earned = {"return_mean": play["return"], "reward_last": reward}
    return results.measure(self._referee, play) | earned

  def _replace_ended(self, play: Play, key: tf.Tensor) -> Play:
    def replaced() -> Play:
      return base.select(ended(play), self._begin(key, play["seat"]), play)

    if self.in_graph:
      return replaced()
    return tf.cond(tf.reduce_any(ended(play)), replaced, lambda: play)  # Python resets are slow.


def _as_rows(tensors: Tensors) -> Tensors:
  return {path: merge_axes(value) for path, value in tensors.items()}
