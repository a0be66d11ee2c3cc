"""Estimates of a goal's difficulty and a task's controllability, from the learned critics."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Literal

import gin
import numpy as np

from trainer import config
from trainer.data import specs
from trainer.data.specs import Arrays
from trainer.envs.goals import BODY, Goals
from trainer.system import extras

# From an [N, ...] observation to the mean `action`, and its [N] `q` and perhaps `reachability`.
Predict = Callable[[Arrays], Arrays]
Sampling = Literal["uniform", "unreachable", "uncertain", "q_value"]
_AT_ONCE = 20_480  # Workers send these steps to each other in one message.


def q_margin(rules: Goals, q: np.ndarray, distance: np.ndarray) -> np.ndarray:
  """How far values exceed that of reaching a goal at the last moment, with actions of 0.5."""
  actions = sum(field.size for field in specs.under(rules.fields, specs.ACTION).values())
  return q - (distance - rules.horizon * rules.ctrl_cost * actions / 4) * rules.gamma**rules.horizon


def goal_weights(
  sampling: Sampling, rules: Goals, prediction: Arrays, distance: np.ndarray
) -> np.ndarray:
  """[N] sampling weights of candidate goals, favouring hard or uncertain ones."""
  if sampling == "q_value":
    margin = q_margin(rules, prediction["q"], distance)
    return 1 / (margin - margin.min() + 1)
  reachability = np.clip(prediction["reachability"], 0, 1)
  if sampling == "unreachable":
    return 1 / (reachability + 0.1)
  return np.tanh(2 * (1.1 - np.abs(2 * reachability - 1)))


@gin.configurable(denylist=["rules"])
@dataclasses.dataclass(eq=False)
class Controllability:
  """Estimates controllability by querying the critics on new goals, in start states from replay.

  Attributes:
    rules: the goal environment, supplied by the algorithm.
    states: number of start states sampled from replay for each estimate.
    estimate_joint_spaces: for tasks with several features, sample goals from a model of the visited
      states: a Gaussian mixture ("gmm") or cluster centres ("kmeans"). None samples uniformly.
    joint_states: number of visited states that the Gaussian mixture or k-means is fitted to.
    components: number of components in the Gaussian mixture.
    starts: number of random restarts when fitting the Gaussian mixture; the best fit is kept.
    clusters: number of k-means clusters.
  """

  rules: Goals
  states: int = 1024
  estimate_joint_spaces: Literal["gmm", "kmeans"] | None = None
  joint_states: int = 10_240
  components: int = 32
  starts: int = 10
  clusters: int = 1024

  def __post_init__(self) -> None:
    config.Check(self).positive("states", "joint_states", "components", "starts", "clusters")
    if self.estimate_joint_spaces:
      extras.need("sklearn", "skills")

  def gather(self, sample: Callable[[int], Arrays | None]) -> Arrays | None:
    """[S, ...] steps from replay, sampled a part at a time until they hold enough starts."""
    joint = self.joint_states if self.estimate_joint_spaces else 0
    most = max(self.states * self.rules.horizon, joint)  # Enough even if no goal is ever reached.
    size, starts = min(most, max(_AT_ONCE, joint)), 0
    parts: list[Arrays] = []
    while starts < self.states and len(parts) * size < most:
      if (sampled := sample(size)) is None:
        return None
      real = sampled["weight"][:, 0] > 0
      parts.append({path: value[real, 0] for path, value in sampled.items() if value.ndim > 1})
      starts += parts[-1]["extra/start"].sum()
    return {path: np.concatenate([part[path] for part in parts]) for path in parts[0]}

  def estimate(
    self,
    predict: Predict,
    steps: Mapping[str, np.ndarray],
    masks: np.ndarray,
    random: np.random.Generator,
  ) -> Arrays:
    """Returns [K] estimates by "q_value" and, if `predict` knows it, by "reachability".

    Args:
      predict: the models.
      steps: [S, ...] steps from replay.
      masks: [K, U] of the tasks.
      random: for the goals.
    """
    rules, space = self.rules, self.rules.space
    starts = np.flatnonzero(steps["extra/start"])
    rows = np.resize(starts if starts.size else np.arange(len(steps[BODY])), self.states)
    body, features = steps[BODY][rows], steps["extra/features"][rows]
    single = joint = random.uniform(-1, 1, features.shape)
    if self.estimate_joint_spaces and masks.sum(axis=1).max() > 1:
      joint = self.joint_goals(steps["extra/visited"][: self.joint_states], random)
    scale = steps["reward_scale"][0] if "reward_scale" in steps else 1.0
    found: dict[str, list[float]] = {}
    for mask in masks:
      target = space.target(joint if mask.sum() > 1 else single, features)
      prediction = predict(rules.observe(body, features, target, mask))
      margin = q_margin(rules, prediction["q"] / scale, space.distance(target, features, mask))
      found.setdefault("q_value", []).append(float(np.mean(margin >= 0)))
      if "reachability" in prediction:
        found.setdefault("reachability", []).append(prediction["reachability"].clip(0, 1).mean())
    return {mode: np.array(values, np.float64) for mode, values in found.items()}

  def joint_goals(self, visited: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """[states, U] goals like the [S, U] visited ones. One fit's marginals serve all tasks."""
    from sklearn import cluster, exceptions, mixture

    seed, visited = int(random.integers(2**31)), visited.astype(np.float64)
    # Threads would add up their parts in an order that changes from run to run.
    with extras.need("threadpoolctl", "skills").threadpool_limits(1), warnings.catch_warnings():
      warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
      if self.estimate_joint_spaces == "gmm":
        count = min(self.components, len(visited))
        model = mixture.GaussianMixture(count, n_init=self.starts, random_state=seed)
        goals = random.permutation(model.fit(visited).sample(self.states)[0])
      else:
        count = min(self.clusters, len(visited))
        model = cluster.KMeans(count, init="random", n_init=1, random_state=seed)
        goals = np.resize(model.fit(visited).cluster_centers_, (self.states, visited.shape[1]))
    return goals.clip(-1, 1)
