"""Turns any robot into an environment in which it is given one goal after another."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import gin
import numpy as np

from trainer import config
from trainer.data import specs
from trainer.data.interface import Interface
from trainer.data.specs import Arrays
from trainer.envs import base
from trainer.envs.goal_space import GoalSpace
from trainer.graph import keys

BODY, GOAL, MASK = (f"{specs.OBSERVATION}/{name}" for name in ("body", "goal", "mask"))
CANDIDATES = 128

# From an [N, ...] observation and [N] distances to the [N] weights of those goals.
Weigh = Callable[[Arrays, np.ndarray], np.ndarray]


@gin.configurable
@dataclasses.dataclass(eq=False)
class Goals(base.Environment):
  """A robot that must move some of its features to a goal. Its own rewards are ignored.

  A goal ends when it is reached, when time runs out, or when the robot's episode ends, which counts
  as a fall if it terminated. Usually only the goal then changes: a soft reset. A hard reset starts
  the robot anew. It observes the robot's `body`, the way to the `goal`, and the task's `mask`.

  Attributes:
    robot: any environment with continuous actions. `GoalSpace` says what its features are.
    horizon: time limit for reaching each goal, in steps.
    precision: the distance from a goal within which it counts as reached.
    discount: discount factor per step; by default 1 - 1 / horizon.
    reward: the goal-reaching reward. "potential" is the decrease in distance to the goal.
      "discounted" discounts the new distance first, and "discounted_bonus" adds 1 for arriving.
      "normalized" is the decrease over the initial distance, "distance" is minus the distance, and
      "sparse" is 1 for arriving.
    ctrl_cost: control cost: the weight of the action's sum of squares, taken from the reward.
    fallover_penalty: the reward of a step on which the robot falls, in place of any other.
    hard_reset_interval: the maximum number of goals between two resets of the robot (hard resets).
    idle_steps: after a hard reset, this many actions are replaced by zero before the first goal.
    implicit_soft_resets: when only the goal changes, the next observation shows the new one.
      Otherwise it shows the old one, and the step is marked as truncated.
    resample_features: sample a new task after this many goals; None for only at hard resets.
    full_episodes: keep a goal until its time limit, even after it has been reached.
    reset_p: the probability at each step that a goal is dropped, which does not count as its end.
    ignore_eoe: mark hard resets as truncated, so that no step is terminal.
  """

  robot: base.Environment = gin.REQUIRED
  horizon: int = 72
  precision: float = 0.1
  discount: float | None = None
  reward: Literal[
    "potential", "discounted", "discounted_bonus", "normalized", "distance", "sparse"
  ] = "potential"
  ctrl_cost: float = 0.001
  fallover_penalty: float = -1.0
  hard_reset_interval: int = 100
  idle_steps: int = 0
  implicit_soft_resets: bool = True
  resample_features: int | None = 1
  full_episodes: bool = False
  reset_p: float = 0.0
  ignore_eoe: bool = False

  def __post_init__(self) -> None:
    check = config.Check(self)
    rule = "must be an environment, such as @Walker() with its brackets"
    check("robot", isinstance(self.robot, base.Environment), rule)
    check.positive("horizon", "precision", "hard_reset_interval", "resample_features")
    check.not_negative("ctrl_cost", "idle_steps")
    check.from_0_to_1("discount", "reset_p")
    self.gamma = 1 - 1 / self.horizon if self.discount is None else self.discount
    actions = specs.under(self.robot.fields, specs.ACTION)
    continuous = not any(field.classes for field in actions.values())
    config.require(continuous, "Goals.robot", self.robot.name, "must have continuous actions")
    self.space = space = GoalSpace(self.robot)
    self.name, self.metadata = f"Goals({self.robot.name})", {}
    self.info_keys, self.exclusive = self.robot.info_keys, self.robot.exclusive
    sizes = {BODY: space.body_size, GOAL: space.size, MASK: space.size}
    self.fields = {path: specs.Field((size,)) for path, size in sizes.items()} | actions

  @functools.cached_property
  def interface(self) -> Interface:
    """An export of skills holds none of the robot's wrappers, and so names them all."""
    inner = self.robot.interface
    held = [type(wrapper).__name__ for wrapper, _ in reversed(inner.held)]
    return Interface(self.fields, not_held=[*inner.not_held, *held])

  def open(
    self, ids: range, seed: int, *, render: bool = False, menu: "TaskDistribution | None" = None
  ) -> "GoalVectorEnv":
    """Starts environments with tasks from `menu`, or else from the space's first tasks."""
    first = self.space.first_tasks
    menu = menu or TaskDistribution(
      np.array([self.space.mask(t) for t in first]), np.array([*first.values()])
    )
    return GoalVectorEnv(self, self.robot.open(ids, seed, render=render), ids, seed, menu)

  def but(self, **changes: Any) -> Self:
    """The same robot and goal space, under other rules."""
    vars(other := copy.copy(self)).update(changes)
    return other

  def observe(
    self, body: np.ndarray, features: np.ndarray, target: np.ndarray, mask: np.ndarray
  ) -> Arrays:
    """The observation of a robot with a [N, U] target. The others may lack the leading axis."""
    parts = {BODY: body, GOAL: self.space.goal_input(target, features, mask), MASK: mask}
    return {
      path: np.broadcast_to(value, (len(target), value.shape[-1])).astype(np.float32)
      for path, value in parts.items()
    }

  def progress(self, before: np.ndarray, after: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """The reward for going from one distance to another, before costs."""
    reached = after < self.precision
    return {
      "potential": before - after,
      "discounted": before - self.gamma * after,
      "discounted_bonus": before - self.gamma * after + reached,
      # A goal that is met from the start would otherwise pay without limit.
      "normalized": (before - after) / np.maximum(initial, self.precision),
      "distance": -after,
      "sparse": 1.0 * reached,
    }[self.reward]


@dataclasses.dataclass
class TaskDistribution:
  """The tasks that environments are given.

  Attributes:
    masks: [N, U], each task's features.
    weights: [N] sampling weights. They may be replaced between steps.
    in_turn: give each environment the tasks of positive weight one after another, not at random.
    weigh: choose each goal from `CANDIDATES` uniform ones, by these weights.
  """

  masks: np.ndarray
  weights: np.ndarray
  in_turn: bool = False
  weigh: Weigh | None = None


class GoalVectorEnv(base.VectorEnv):
  """Robots with a goal each. Goals follow from the seed, the robot's id and its goal count.

  Attributes:
    report: [E, ...] facts about the last step, and about the goal that it was made for: its `task`
      in the menu; the `features` before the step, and the goal that they are at, as `visited`;
      whether the robot was `idle`; whether the step was the goal's `start`, `reached` it, `fell`,
      or was its `last`; and whether the goal was `won` at any step.
  """

  def __init__(
    self, rules: Goals, robots: base.VectorEnv, ids: range, seed: int, menu: TaskDistribution
  ):
    self._rules, self._space, self._robots = rules, rules.space, robots
    self._ids, self._seed, self._menu = ids, keys.digest(seed, "goals"), menu
    counters = "count", "since_reset", "task", "steps", "drop_at", "won", "idle"
    self._state: Arrays = {name: np.zeros(len(ids), np.int64) for name in counters}
    for name in ("target", "origin"):
      self._state[name] = np.zeros((len(ids), self._space.size), np.float32)
    self.report: Arrays = {}
    self._renew(hard=np.ones(len(ids), bool), soft=np.zeros(len(ids), bool))

  def step(self, action: Mapping[str, np.ndarray]) -> base.EnvStep:
    rules, state, space = self._rules, self._state, self._space
    idle = state["idle"] > 0
    action = {path: (value.T * ~idle).T for path, value in action.items()}
    before, mask = self._features, self._menu.masks[state["task"]]
    moved = self._robots.step(action)
    body, after = space.read(moved.next_observation)
    distances = [space.distance(state["target"], x, mask) for x in (before, after, state["origin"])]
    effort = sum(np.square(value).reshape(len(idle), -1).sum(1) for value in action.values())
    reward = rules.progress(*distances) - rules.ctrl_cost * effort
    fell, over = moved.terminated, moved.terminated | moved.truncated
    rule = f"is too many, as {rules.robot.name} ended an episode before it was given a goal"
    config.require(not (over & idle).any(), "Goals.idle_steps", rules.idle_steps, rule)
    reward = np.where(fell, rules.fallover_penalty, reward) * ~idle

    reached = (distances[1] < rules.precision) & ~fell & ~idle
    state["idle"] -= idle
    state["steps"] += ~idle
    state["won"] |= reached
    last = over | (state["steps"] >= rules.horizon) | (reached & (not rules.full_episodes))
    changed = last | (state["steps"] == state["drop_at"])
    state["since_reset"] += changed
    spent = state["since_reset"] >= rules.hard_reset_interval
    hard, soft = over | spent, changed & ~(over | spent)
    self.report = {
      "task": state["task"].astype(np.int32),
      "features": before,
      "visited": space.goal_at(before, state["origin"]),
      "idle": idle,
      "start": state["steps"] == 1,
      "reached": reached,
      "won": state["won"] > 0,
      "fell": fell,
      "last": last,
    }

    successor = rules.observe(body, after, state["target"], mask)
    if (spent & ~over).any():
      self._robots.restart(spent & ~over)
    woke = idle & (state["idle"] == 0)
    self._renew(hard, soft | woke)
    shows_new = woke | (soft & rules.implicit_soft_resets)
    for path, value in successor.items():
      value[shows_new] = self.observation[path][shows_new]
    terminated = (fell | spent) & (not rules.ignore_eoe)
    truncated = (hard | soft) & ~shows_new & ~terminated
    return base.EnvStep(successor, reward.astype(np.float32), terminated, truncated, moved.info)

  def restart(self, flags: np.ndarray) -> None:
    self._robots.restart(flags)
    self._renew(hard=flags, soft=np.zeros_like(flags))

  def render(self) -> np.ndarray:
    return self._robots.render()

  def save(self) -> Arrays:
    return self._robots.save() | {
      f"{number}/goal/{name}": np.array(rows[index])
      for name, rows in self._state.items()
      for index, number in enumerate(self._ids)
    }

  def restore(self, arrays: Mapping[str, np.ndarray], progress: base.Progress = bool) -> list[int]:
    lost = self._robots.restore(arrays, progress)
    for name, rows in self._state.items():
      for index, number in enumerate(self._ids):
        rows[index] = arrays.get(f"{number}/goal/{name}", rows[index])
    self._renew(hard=np.isin(self._ids, lost), soft=np.zeros(len(self._ids), bool))
    return lost

  def reclaim(self, progress: base.Progress = bool) -> list[int]:
    if lost := self._robots.reclaim(progress):
      self._renew(hard=np.isin(self._ids, lost), soft=np.zeros(len(self._ids), bool))
    return lost

  def close(self) -> None:
    self._robots.close()

  def _renew(self, hard: np.ndarray, soft: np.ndarray) -> None:
    """Sets goals after these resets, and looks at the robots. An idle one's goal is a stand-in."""
    state = self._state
    body, self._features = self._space.read(self._robots.observation)
    state["since_reset"][hard], state["idle"][hard] = 0, self._rules.idle_steps
    for index in np.flatnonzero(hard | soft).tolist():
      self._set_goal(index, body[index], self._features[index])
    masks = self._menu.masks[state["task"]]
    self.observation = self._rules.observe(body, self._features, state["target"], masks)

  def _set_goal(self, index: int, body: np.ndarray, features: np.ndarray) -> None:
    rules, state, menu = self._rules, self._state, self._menu
    number, count, since = self._ids[index], state["count"][index], state["since_reset"][index]
    random = np.random.default_rng([self._seed, number, count])
    if menu.in_turn:
      offered = np.flatnonzero(menu.weights)
      state["task"][index] = offered[(number + count) % len(offered)]
    elif not since or (rules.resample_features and since % rules.resample_features == 0):
      state["task"][index] = _pick(random, menu.weights)
    goals = random.uniform(-1, 1, (CANDIDATES if menu.weigh else 1, self._space.size))
    targets, mask, choice = self._space.target(goals, features), menu.masks[state["task"][index]], 0
    if menu.weigh:
      seen = rules.observe(body, features, targets, mask)
      choice = _pick(random, menu.weigh(seen, self._space.distance(targets, features, mask)))
    state["target"][index], state["origin"][index] = targets[choice], features
    state["drop_at"][index] = random.geometric(rules.reset_p) if rules.reset_p else -1
    state["steps"][index] = state["won"][index] = 0
    state["count"][index] += not state["idle"][index]


def _pick(random: np.random.Generator, weights: np.ndarray) -> int:
  bounds = np.cumsum(weights, dtype=np.float64)
  return int(np.searchsorted(bounds, random.random() * bounds[-1], side="right"))
