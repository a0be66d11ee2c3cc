"""Which tasks are trained on, and how often: pure functions of a state and of estimates.

Every task that could ever be added has an index from the start, so no shape ever changes.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import gin
import numpy as np

from trainer import config
from trainer.envs import goal_space

_DECAY = 0.9  # Of a running average, at each new value.


class CurriculumState(NamedTuple):
  """[N] arrays over all possible tasks. NaN stands for what is not known yet.

  Attributes:
    weight: the sampling weight; 0 for a task that has not been added.
    active: whether it has been added.
    measured: whether its `control` is an estimate, and not only the score that it was added with.
    control: how controllable it is, from 0 to 1.
    progress: the last change in that.
    running: the running average of success in training.
    td_error: the running average of the critics' error.
  """

  weight: np.ndarray
  active: np.ndarray
  measured: np.ndarray
  control: np.ndarray
  progress: np.ndarray
  running: np.ndarray
  td_error: np.ndarray


@gin.configurable(denylist=["space"])
@dataclasses.dataclass(eq=False)
class Curriculum:
  """Adds tasks that combine controllable ones, and sets each task's sampling weight.

  Attributes:
    space: the goal space, supplied by the algorithm.
    eval_mode: which estimate of controllability is used: evaluation "rollouts", the "running_avg"
      of training success, the critics' "q_value", or the "reachability" network.
    ctrl_eps: a task counts as controllable if its controllability is at least 1 minus this.
    feature_rank_max: maximum number of feature groups that an added task combines.
    max_new_tasks: maximum number of tasks added in one epoch.
    combine_after_steps: environment steps before any task is added.
    opening_tasks: keys of the initial tasks to train on until `combine_after_steps`, when the
      others are added; by default all. A hard skill such as walking is found sooner alone.
    task_weighting: how tasks are sampled: "uniform"; by absolute learning progress ("lp") or its
      running average ("lp_smooth"); by TD error ("tderr"); or with the weight `downrank` for added
      tasks ("downrank_new") or for their parents ("downrank_combined").
    lp_eps: fraction of the sampling probability that "lp" and "lp_smooth" spread uniformly.
    lp_new_task: initial learning progress of an added task.
    downrank: sampling weight of a down-ranked task, relative to 1 for the others.
    td_rate: step size, per epoch, of the running average of each task's TD error.
  """

  space: goal_space.GoalSpace
  eval_mode: Literal["rollouts", "running_avg", "q_value", "reachability"] = "reachability"
  ctrl_eps: float = 1.0
  feature_rank_max: int = 99
  max_new_tasks: int = 1000
  combine_after_steps: int = 0
  opening_tasks: Sequence[str] | None = None
  task_weighting: Literal[
    "uniform", "lp", "lp_smooth", "downrank_new", "downrank_combined", "tderr"
  ] = "uniform"
  lp_eps: float = 0.1
  lp_new_task: float = 0.1
  downrank: float = 0.1
  td_rate: float = 0.1

  def __post_init__(self) -> None:
    check = config.Check(self)
    check.from_0_to_1("ctrl_eps", "lp_eps", "td_rate")
    check.positive("feature_rank_max", "downrank")
    check.not_negative("max_new_tasks", "combine_after_steps")
    first, groups = self.space.first_tasks, self.space.groups
    ranks = range(min(map(len, first)) + 1, min(self.feature_rank_max, len(groups)) + 1)
    later = goal_space.combinations(groups, ranks, "Curriculum.feature_rank_max")
    self.tasks = sorted({*first, *later}, key=lambda task: (len(task), task))
    self.keys = [goal_space.key_of(task) for task in self.tasks]
    self.masks = np.array([self.space.mask(task) for task in self.tasks])
    self._first_weights = np.array([first.get(task, 0.0) for task in self.tasks])
    opening = {
      goal_space.parse(key, "Curriculum.opening_tasks") for key in self.opening_tasks or ()
    }
    rule = f"must list some of the initial tasks: {[goal_space.key_of(task) for task in first]}"
    check("opening_tasks", opening <= first.keys(), rule)
    has_time = self.combine_after_steps or not opening
    check("opening_tasks", has_time, "needs Curriculum.combine_after_steps, to say for how long")
    self._opening = np.array([task in (opening or first) for task in self.tasks])
    indices = {task: index for index, task in enumerate(self.tasks)}
    self._parents = {}
    for task in later:
      parents = [task[:i] + task[i + 1 :] for i in range(len(task))]
      if all(parent in indices for parent in parents):
        self._parents[indices[task]] = [indices[parent] for parent in parents]

  def start(self) -> CurriculumState:
    weight = self._first_weights * self._opening
    unknown = (np.full(len(weight), np.nan) for _ in range(4))
    return CurriculumState(weight, weight > 0, np.zeros(len(weight), bool), *unknown)

  def track(
    self,
    state: CurriculumState,
    rollouts: np.ndarray,
    success: np.ndarray,
    goals: np.ndarray,
    td_error: np.ndarray,
  ) -> CurriculumState:
    """Moves the running averages by an epoch of training.

    Args:
      state: as the epoch began.
      rollouts: [N] success in evaluation, from which a task's average starts.
      success: [N], the fraction of its training goals that were reached.
      goals: [N], how many of those ended. Each moves the average a tenth of the way there.
      td_error: [N] means.
    """
    running = _blend(state.running, success, 1 - _DECAY ** np.nan_to_num(goals))
    running = np.where(np.isnan(state.running) & ~np.isnan(rollouts), rollouts, running)
    return state._replace(running=running, td_error=_blend(state.td_error, td_error, self.td_rate))

  def measure(
    self, state: CurriculumState, estimates: Mapping[str, np.ndarray], first: bool = False
  ) -> CurriculumState:
    """Takes in the [N] estimates of `eval_mode`, or in the `first` epoch those of rollouts."""
    estimate = estimates["rollouts" if first else self.eval_mode]
    known = state.active & ~np.isnan(estimate)
    change = estimate - np.nan_to_num(state.control)
    if self.task_weighting == "lp_smooth":
      change = _blend(state.progress, change, 1 - _DECAY)
    return state._replace(
      measured=state.measured | known,
      control=np.where(known, estimate, state.control),
      progress=np.where(known, change, state.progress),
    )

  def controllable(self, state: CurriculumState) -> np.ndarray:
    """[N] flags."""
    return state.measured & at_least(state.control, 1 - self.ctrl_eps)

  def advance(self, state: CurriculumState, steps: int) -> CurriculumState:
    """Adds the best tasks whose parents are all controllable, and weights all anew."""
    state, ready = CurriculumState(*map(np.copy, state)), self.controllable(state)
    due = (self._first_weights > 0) & ~state.active
    due &= self._opening | (steps >= self.combine_after_steps)
    state.active[due], state.weight[due] = True, self._first_weights[due]
    state.progress[due] = self.lp_new_task
    scores = {
      index: state.control[parents].prod()
      for index, parents in self._parents.items()
      if steps >= self.combine_after_steps and not state.active[index] and ready[parents].all()
    }
    for index in sorted(scores, key=lambda index: -scores[index])[: self.max_new_tasks]:
      state.active[index], state.control[index] = True, scores[index]
      state.progress[index] = self.lp_new_task
      state.weight[index] = self.downrank if self.task_weighting == "downrank_new" else 1.0
      if self.task_weighting == "downrank_combined":
        state.weight[self._parents[index]] = self.downrank
    state.weight[state.active] = self._weights(
      CurriculumState(*(rows[state.active] for rows in state))
    )
    return state

  def _weights(self, active: CurriculumState) -> np.ndarray:
    count = len(active.weight)
    if self.task_weighting in ("lp", "lp_smooth"):
      size = np.abs(np.nan_to_num(active.progress))
      weights = self.lp_eps / count + (1 - self.lp_eps) * size / (size.sum() + 1e-7)
    elif self.task_weighting == "tderr":
      known = active.td_error[~np.isnan(active.td_error)]
      weights = np.nan_to_num(active.td_error, nan=known.max() if known.size else 1.0)
    else:
      weights = np.full(count, 1 / count) if self.task_weighting == "uniform" else active.weight
    return weights if weights.any() else np.full(count, 1 / count)


def at_least(control: np.ndarray, bar: float) -> np.ndarray:
  """Allows for rounding, by which 1 - 0.7 is above a success of 15 in 50."""
  return control >= bar - 1e-9


def _blend(old: np.ndarray, new: np.ndarray, rate: float | np.ndarray) -> np.ndarray:
  """Moves part of the way from old to new values, or takes whichever is known."""
  return np.where(np.isnan(old), new, np.where(np.isnan(new), old, old + rate * (new - old)))
