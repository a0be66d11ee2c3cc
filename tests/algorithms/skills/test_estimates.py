import math

import numpy as np
import pytest

from tests.soft_parts import FEATURES, slider_goals
from trainer.algorithms.skills import estimates
from trainer.envs.goals import BODY, GOAL


def replay(features, visited=None):
  """Every other step starts a goal. Its body is 1, and the others' is 0."""
  start = np.arange(len(features)) % 2 == 1
  steps = {"extra/features": features, "extra/visited": visited, "extra/start": start}
  return steps | {BODY: start[:, None].astype(np.float32)}


def estimate(rules, appraise, steps, masks, **settings):
  controllability = estimates.Controllability(rules, **settings)
  return controllability.estimate(appraise, steps, np.array(masks), np.random.default_rng(0))


def test_both_estimates_with_stub_models():
  def appraise(seen):
    assert seen[BODY].shape == (1024, 1) and seen[BODY].all()
    return {"q": np.full(1024, 0.025), "reachability": np.where(seen[GOAL][:, 0] > 1, 3, -1)}

  # 0.025 >= (d - 2 * 0.2 * 3 / 4) * 0.5^2 wherever d <= 0.4.
  rules = slider_goals(horizon=2, ctrl_cost=0.2)
  found = estimate(rules, appraise, replay(np.zeros((99, 3))), [[1, 0, 0], [0, 1, 1]])
  np.testing.assert_allclose(found["q_value"], [0.4, math.pi * 0.4**2 / 4], atol=0.04)
  np.testing.assert_allclose(found["reachability"], [0.25, 0], atol=0.04)


def test_values_are_compared_with_distances_in_the_rewards_own_units():
  steps = replay(np.zeros((99, 3))) | {"reward_scale": np.full(99, 4.0)}
  rules = slider_goals(horizon=2, ctrl_cost=0.2)
  found = estimate(rules, lambda seen: {"q": np.full(1024, 4 * 0.025)}, steps, [[1, 0, 0]])
  np.testing.assert_allclose(found["q_value"], [0.4], atol=0.04)


@pytest.mark.parametrize("every, draws", [(10, 1), (30, 2), (10**6, 4)])
def test_replay_is_drawn_until_there_are_enough_starts(every, draws):
  def sample(count):
    return {"weight": np.ones((count, 1)), "extra/start": np.arange(count)[:, None] % every == 0}

  steps = estimates.Controllability(slider_goals()).gather(sample)
  assert steps["extra/start"].shape == (draws * 20_480,)


def test_estimates_wrap_angles():
  rules = slider_goals(features=[FEATURES[0] | {"low": -0.1, "high": 0.1, "twist": True}])
  steps = replay(np.full((9, 1), math.tau))
  found = estimate(rules, lambda seen: {"q": 1.0 * (abs(seen[GOAL][:, 0]) <= 0.1)}, steps, [[1]])
  assert found == {"q_value": [1]}


@pytest.mark.parametrize("joint, share", [(None, 0.14), ("gmm", 1), ("kmeans", 1)])
def test_joint_goals_lie_where_the_robot_has_been(joint, share):
  pytest.importorskip("sklearn")

  def appraise(seen):
    return {"q": 0, "reachability": 1.0 * (abs(seen[GOAL][:, 1] - seen[GOAL][:, 2]) < 0.28)}

  visited = np.random.default_rng(1).uniform(-1.2, 1.2, (600, 2))[:, [0, 1, 1]]
  settings = {"estimate_joint_spaces": joint, "components": 4, "starts": 1, "clusters": 64}
  steps = replay(np.zeros((600, 3)), visited)
  found = estimate(slider_goals(), appraise, steps, [[0, 1, 1], [0, 1, 0]], **settings)
  np.testing.assert_allclose(found["reachability"], [share, 0.14], atol=0.03)


@pytest.mark.parametrize("joint, distinct", [("gmm", 1024), ("kmeans", 8)])
def test_a_mixture_is_sampled_and_clusters_are_not(joint, distinct):
  pytest.importorskip("sklearn")
  random = np.random.default_rng(0)
  fit = estimates.Controllability(slider_goals(), 1024, joint, components=2, starts=1, clusters=8)
  goals = fit.joint_goals(random.normal(0, [0.1, 0.1, 3], (200, 3)), random)
  assert len(np.unique(goals, axis=0)) == distinct and abs(goals).max() == 1


def test_visits_to_a_delta_feature_count_from_the_goals_start():
  rules = slider_goals(features=[FEATURES[0] | {"delta": True}], horizon=2, precision=1e-6)
  copies, visited = rules.open(range(1), 0), []
  for _ in range(4):
    copies.step({"action": np.ones((1, 3), np.float32)})
    visited.append(copies.report["visited"].item())
  assert visited == [0, 0.5, 0, 0.5] and copies.report["features"] == 3


@pytest.mark.parametrize(
  "sampling, expected",
  [
    ("unreachable", [10, 1 / 0.6, 1 / 1.1]),
    ("uncertain", np.tanh([0.2, 2.2, 0.2])),
    ("q_value", [1, 1 / 2, 1 / 5]),  # The margins are -1, 0 and 3.
  ],
)
def test_the_odds_of_candidate_goals(sampling, expected):
  appraisal = {"reachability": np.array([-1, 0.5, 1]), "q": np.array([0, 0, 4])}
  weights = estimates.goal_weights(
    sampling, slider_goals(horizon=2), appraisal, np.array([4, 0, 4])
  )
  np.testing.assert_allclose(weights, expected)
