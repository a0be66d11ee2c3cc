"""Self-play in which every move is searched. Each player's view of a move is one example."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.algorithms.equilibrium_search import targets
from trainer.algorithms.equilibrium_search.lookahead import Lookahead, Networks
from trainer.algorithms.equilibrium_search.payoffs import all_values
from trainer.algorithms.equilibrium_search.play import SearchPlay
from trainer.arena import results
from trainer.arena.referee import Ending, Limits, Play, ended, ended_by, make_referee, position_of
from trainer.arena.rollout import play_moves
from trainer.arena.starts import Starts
from trainer.data import specs
from trainer.data.specs import Arrays, Tensors
from trainer.games import base
from trainer.graph import keys
from trainer.search import one_step
from trainer.stage import Collector, Stage, episode_spec, restore_rows, save_rows
from trainer.tally import Tally

_SOLO = 0.9  # A payoff above this fraction of the total is an outright win.


class SearchCollector(Collector):
  """Plays E games at once, with a row of the rollout for each player until it is eliminated.

  Beside the usual paths, a step has under `extra/`: the `candidates` [C, U] with their `mask`,
  `policy` and `action_values` [C]; whether that policy is `valid` as a target; the `value_target`
  and who is `alive` [P]; whether the player `explored`; whether it is a `movement` phase; and from
  joint search, `joint` [J, P, U] and `joint_weights` [J].

  Args:
    stage: whose environment is the game.
    envs: the games' numbers.
    unroll: the rollout length, in moves.
    settings: exploration and targets.
    lookahead: the search.
    nets: the networks that it uses.
    limits: further endings.
    starts: where games begin.
    updates: counts them, for backplay.
  """

  def __init__(
    self,
    stage: Stage,
    envs: range,
    unroll: int,
    settings: SearchPlay,
    lookahead: Lookahead,
    nets: Networks,
    limits: Limits,
    starts: Starts,
    updates: tf.Variable,
  ):
    self._stage, self._envs, self._unroll, self._updates = stage, envs, unroll, updates
    self._settings, self._lookahead, self._nets = settings, lookahead, nets
    self._game: base.Game = stage.environment
    self._referee, self.rows = make_referee(self._game, limits, starts), self._game.players
    self._move = stage.compile(self._search_and_move, jit=self._game.in_graph)
    self._play = self._begin(tf.constant(keys.at(keys.digest(stage.seed, "first"), envs.start)))
    self._metrics = Tally()

  @property
  def step_spec(self) -> Mapping[str, tf.TensorSpec]:
    game, slots, spec = self._game, self._lookahead.slots, tf.TensorSpec
    extra = dict.fromkeys(["valid", "explored", "movement"], spec([], tf.bool))
    extra |= dict.fromkeys(["policy", "action_values"], spec([slots]))
    extra |= {"candidates": spec([slots, game.units], tf.int32), "mask": spec([slots], tf.bool)}
    extra |= {"value_target": spec([game.players]), "alive": spec([game.players], tf.bool)}
    if count := self._lookahead.joint_actions:
      extra["joint"] = spec([count, game.players, game.units], tf.int32)
      extra["joint_weights"] = spec([count])
    return episode_spec(game.fields) | specs.flatten(extra, "extra")

  def collect(self, key: np.ndarray) -> Arrays:
    self._play, steps, info = play_moves(self._stage, self._move, self._play, key, self._unroll)
    self._metrics = self._measure(steps, info)
    target = info["search_value"]
    if outcome := self._settings.outcome_target:
      explored = steps["extra/explored"]
      target = outcome(info["value"], info["outcome"], info["ended"], explored, info["alive"])
    for name, value in [("value_target", target), ("alive", info["alive"])]:
      value = np.take_along_axis(value, info["order"], axis=-1)
      steps[f"extra/{name}"] = np.repeat(value[:, :, None], self.rows, axis=2)
    return {
      path: value.swapaxes(1, 2).reshape(-1, self._unroll, *value.shape[3:])
      for path, value in steps.items()
    }

  def observe(self, rollout: Mapping[str, Any], tally: Tally) -> None:
    tally.add(self._metrics)

  def save(self) -> Arrays:
    return save_rows("play", self._envs, self._play)

  def restore(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    for name in self._play:
      if (value := restore_rows("play", name, self._envs, arrays)) is not None:
        self._play[name] = tf.constant(value)
    return np.repeat(np.asarray(self._play["steps"]) == 0, self.rows)

  def _begin(self, key: tf.Tensor) -> Play:
    seats = tf.range(self._envs.start, self._envs.stop) % self._game.players
    return self._referee.begin(key, seats, self._updates) | {"full_moves": tf.zeros_like(seats)}

  def _search_and_move(self, play: Play, key: tf.Tensor) -> tuple[Play, Tensors, Tensors]:
    """The next play, the [E, P, ...] step, and [E, ...] info for targets and metrics."""
    game, settings, state = self._game, self._settings, position_of(play)
    options, solution, in_full, mass = self._lookahead(self._referee, self._nets, play, key)
    alive, movement = game.alive(state), game.is_movement(state)
    uniform = tf.cast(options.mask, tf.float32)
    free = alive & (tf.reduce_sum(uniform, axis=-1) > 1)
    explored = settings.explorers(play["steps"], free, keys.fold(key, "explore"))
    weights = tf.where(explored[..., None], uniform, solution.policy)
    action = options.play(weights, keys.fold(key, "play"))
    after = self._referee.advance(play, action, key)
    after["full_moves"] += tf.cast(movement, tf.int32)

    reached, over, capped = position_of(after), ended(after), ended_by(after, Ending.CAP)
    terminated = (over & ~capped)[:, None] | ~game.alive(reached)
    kept = settings.first_steps or tf.int32.max
    truncated = (capped | (after["steps"] == kept))[:, None] & ~terminated
    trusted = in_full | settings.targets_without_oracle
    valid = tf.reduce_any(action >= 0, axis=-1) & trusted[:, None]
    order, step = self._views(state, reached, action, options, solution, keys.fold(key, "order"))
    step |= {
      "reward": tf.where(terminated | truncated, game.payoff(reached), 0.0),
      "terminated": terminated,
      "truncated": truncated,
      "first": tf.broadcast_to((play["steps"] == 0)[:, None], alive.shape),
      "weight": tf.cast(alive & (play["steps"] < kept)[:, None], tf.float32),
      "extra/mask": options.mask,
      "extra/policy": tf.where(valid[..., None], solution.policy, 0.0),
      "extra/action_values": solution.action_values,
      "extra/valid": valid,
      "extra/explored": explored,
      "extra/movement": tf.broadcast_to(movement[:, None], alive.shape),
    }

    info = {"order": order, "alive": alive, "ended": over, "search_value": solution.values}
    info |= {"score": game.payoff(reached), "mass": mass, "tried": in_full & movement}
    info |= {"entropy": targets.entropy(solution.policy), "full_moves": after["full_moves"]}
    info["clocks"] = self._referee.clocks(after)
    if settings.outcome_target:
      info["value"] = all_values(game, self._nets.value, state)
      estimate = all_values(game, self._nets.value, reached)
      info["outcome"] = tf.where((over & ~capped)[:, None], info["score"], estimate)
    return base.select(over, self._begin(keys.fold(key, "begin")), after), step, info

  def _views(
    self,
    state: base.State,
    reached: base.State,
    action: tf.Tensor,
    options: one_step.OneStep,
    solution: one_step.Solution,
    key: tf.Tensor,
  ) -> tuple[tf.Tensor, Tensors]:
    """An [E, P] order for `Game.relabel`, and the parts of a step that depend on it."""
    game, shape = self._game, action.shape[:2]
    order = tf.broadcast_to(tf.range(game.players), shape)
    actions = {specs.ACTION: action, "extra/candidates": options.actions}
    if self._lookahead.joint_actions:
      actions["extra/joint"] = tf.transpose(solution.joint, [0, 2, 1, 3])
    if self._settings.relabel:
      order = tf.argsort(tf.random.stateless_uniform(shape, key, alg="philox"))
      actions = {path: game.relabel_action(state, value, order) for path, value in actions.items()}
      state, reached = game.relabel(state, order), game.relabel(reached, order)
    step = game.observe(state) | {f"next_{path}": x for path, x in game.observe(reached).items()}
    step |= actions
    if self._lookahead.joint_actions:
      joint = tf.transpose(step["extra/joint"], [0, 2, 1, 3])
      for path, value in [("extra/joint", joint), ("extra/joint_weights", solution.joint_weights)]:
        step[path] = tf.repeat(value[:, None], game.players, axis=1)
    if self._settings.relabel:  # A row goes on following one player, under whatever label.
      step = {path: tf.gather(x, tf.argsort(order), batch_dims=1) for path, x in step.items()}
    return order, step

  def _measure(self, steps: Arrays, info: Mapping[str, Any]) -> Tally:
    """Metrics from [E, T, P, ...] steps and [E, T, ...] info."""
    tally, game, over, alive = Tally(), self._game, info["ended"], info["alive"]
    explored, valid = steps["extra/explored"], steps["extra/valid"]
    means = {
      "explored": explored[alive],
      "off_policy": targets.explores_from_here(explored, over)[alive],
      "candidates": steps["extra/mask"].sum(axis=-1)[valid],
      "candidate_mass": info["mass"][valid],
      "search_entropy": info["entropy"][valid],
      "search_entropy_movement": info["entropy"][valid & steps["extra/movement"]],
      "game_movements": info["full_moves"][over],
    }
    for unit, (first, now) in info["clocks"].items():
      means[f"search_entropy_first_{unit}"] = info["entropy"][valid & (now == first)[..., None]]
      means[f"end_{unit}"] = now[over]
    if oracle := self._lookahead.oracle:
      grew: Any = steps["extra/mask"][..., -oracle.rounds :].any(axis=(2, 3))
      means["oracle_success"] = grew[info["tried"]]
    for name, values in means.items():
      tally.add_mean(f"train/{name}", values.sum(dtype=np.float64), values.size)
    scores = info["score"][over].ravel()
    metrics = {"score": scores} | ({"solo": scores > _SOLO} if game.shares else {})
    results.add(tally, "train", metrics, np.arange(scores.size) % game.players, game.player_names)
    tally.add_sum("train/searches", over.size)
    return tally
