import json
import math

import numpy as np
import pytest

from tools import runs
from trainer import errors
from trainer.algorithms.skills import reports
from trainer.algorithms.skills.curriculum import Curriculum
from trainer.envs.goal_space import GoalSpace
from trainer.envs.robots.point import PointRobot

MODES = "rollouts", "running_avg", "q_value", "reachability"
THIRTEEN = "0 1 2 3 4 0,1 0,2 0,3 1,2 1,3 2,3 0,1,2 0,1,3"


def make(dims="0#1#2", goal_dims=None, **settings):
  return Curriculum(GoalSpace(PointRobot(), feature_dims=dims, goal_dims=goal_dims), **settings)


def table(curriculum, *values):
  """Values for the first tasks, and NaN for the rest."""
  return np.array([*values, *[np.nan] * (len(curriculum.tasks) - len(values))])


def epoch(curriculum, state, *values, steps=0):
  estimates = dict.fromkeys(MODES, table(curriculum, *values))
  return curriculum.advance(curriculum.measure(state, estimates), steps)


def weights(curriculum, state):
  return reports.by_key(curriculum, state, state.weight)


@pytest.mark.parametrize(
  "settings, joint, counts",
  [
    ({"ctrl_eps": 0.2}, False, [11, 13, 13, 13]),
    ({"ctrl_eps": 0.2, "feature_rank_max": 2}, False, [11, 11, 11, 11]),
    ({"ctrl_eps": 0.2}, True, [11, 15, 16, 16]),
    ({}, False, [15, 25, 30, 31]),
  ],
)
def test_the_point_robots_tasks_under_exact_estimates(settings, joint, counts):
  curriculum = make("all", **settings)
  exact = [
    0.1 if "4" in key else 0.1364 if "2,3" in key and not joint else 1 for key in curriculum.keys
  ]
  state = curriculum.start()
  assert state.active.sum() == 5
  for count in counts:
    state = epoch(curriculum, state, *exact)
    assert state.active.sum() == count and state.weight.shape == (len(exact),)
  assert count != 13 or list(weights(curriculum, state)) == THIRTEEN.split()


def test_the_other_initial_tasks_wait_for_the_opening_to_end_and_then_have_their_weights():
  settings = {"combine_after_steps": 10, "task_weighting": "downrank_new", "feature_rank_max": 1}
  curriculum = make(goal_dims={"0": 3, "1": 1, "0,1": 2}, opening_tasks=["0"], **settings)
  state = epoch(curriculum, curriculum.start(), 0.5, steps=9)
  assert weights(curriculum, state) == {"0": 3}
  state = epoch(curriculum, state, 0.5, steps=10)
  assert weights(curriculum, state) == {"0": 3, "1": 1, "0,1": 2}
  with pytest.raises(errors.InputError, match=r"Curriculum\.opening_tasks.*'0', '1', '2'"):
    make(opening_tasks=["0,1"])
  with pytest.raises(errors.InputError, match="combine_after_steps"):
    make(opening_tasks=["0"])


def test_the_best_candidates_are_added_with_their_score():
  curriculum = make(max_new_tasks=2, combine_after_steps=10, lp_new_task=0.3, ctrl_eps=0.7)
  assert epoch(curriculum, curriculum.start(), 0.3, 0.5, 0.8, steps=9).active.sum() == 3
  start = curriculum.start()
  state = epoch(curriculum, start, 0.3, 0.5, 0.8, steps=10)
  expected = {"0": 0.3, "1": 0.5, "2": 0.8, "0,2": 0.24, "1,2": 0.4}
  assert reports.by_key(curriculum, state, state.control) == pytest.approx(expected)
  assert state.progress[state.active].tolist() == [0.3, 0.5, 0.8, 0.3, 0.3]
  np.testing.assert_equal(start, curriculum.start())


def test_a_score_is_no_estimate_and_tasks_are_never_removed():
  curriculum = make(ctrl_eps=0.5)
  state = epoch(curriculum, curriculum.start(), 1, 1, 1)
  assert (
    epoch(curriculum, state).active.sum() == epoch(curriculum, state, *[0] * 6).active.sum() == 6
  )


@pytest.mark.parametrize("place, mode", list(enumerate(MODES)))
def test_each_mode_goes_by_its_own_estimate_but_for_the_first_time(place, mode):
  curriculum = make("0", eval_mode=mode)
  estimates = {name: np.array([index / 4]) for index, name in enumerate(MODES)}
  assert curriculum.measure(curriculum.start(), estimates).control == place / 4
  assert curriculum.measure(curriculum.start(), estimates, first=True).control == 0


def test_the_running_average_starts_from_rollouts_and_keeps_grouped_tasks():
  curriculum = make(goal_dims={"2+1,1+0": 1}, eval_mode="running_avg")
  assert curriculum.keys == ["0+1,1+2"]
  unknown, one = np.array([np.nan]), np.ones(1)
  state = curriculum.track(curriculum.start(), one / 2, unknown, unknown, unknown)
  state = curriculum.track(state, 0 * one, one, 2 * one, unknown)
  state = curriculum.advance(curriculum.measure(state, {"running_avg": state.running}), 0)
  assert state.running == state.control == pytest.approx(0.9 * (0.9 * 0.5 + 0.1) + 0.1)


@pytest.mark.parametrize(
  "weighting, expected",
  [
    ("uniform", [1 / 3] * 3),
    ("lp", [0.7083, 0.2583, 0.0333]),  # The changes are 0.3, -0.1 and 0.
    ("lp_smooth", 0.1 / 3 + 0.9 * np.array([0.21, 0.17, 0.18]) / 0.56),  # 0.9 * 0.2 + 0.1 * those.
    ("tderr", [0.9 * 2 + 0.1 * 12, 1, 3]),
  ],
)
def test_weightings_by_measurements(weighting, expected):
  curriculum = make(task_weighting=weighting, feature_rank_max=1)
  state, unknown = epoch(curriculum, curriculum.start(), 0.2, 0.2, 0.2), table(curriculum)
  assert weighting != "tderr" or state.weight.tolist() == [1, 1, 1]
  for td_error in ([2, 1], [12]):
    state = curriculum.track(state, unknown, unknown, unknown, table(curriculum, *td_error))
  np.testing.assert_allclose(epoch(curriculum, state, 0.5, 0.1, 0.2).weight, expected, atol=1e-4)


@pytest.mark.parametrize(
  "weighting, expected",
  [("downrank_new", [1, 1, 1, 0.25]), ("downrank_combined", [0.25, 0.25, 1, 1])],
)
def test_weightings_by_descent(weighting, expected):
  curriculum = make(task_weighting=weighting, downrank=0.25, ctrl_eps=0.5)
  state = epoch(curriculum, epoch(curriculum, curriculum.start(), 1, 1, 0), 1, 1, 0, 1)
  assert weights(curriculum, state) == dict(zip(["0", "1", "2", "0,1"], expected, strict=True))


def test_some_task_always_has_weight():
  curriculum = make(task_weighting="lp", lp_eps=0, feature_rank_max=1)
  assert epoch(curriculum, curriculum.start(), 0, 0, 0).weight.tolist() == [1 / 3] * 3


def test_too_many_possible_tasks_are_refused():
  features = [{"name": str(n), "index": 0, "low": 0, "high": 1} for n in range(20)]
  space = GoalSpace(PointRobot(), features)
  with pytest.raises(errors.InputError, match=r"Curriculum\.feature_rank_max"):
    Curriculum(space)
  assert len(Curriculum(space, feature_rank_max=2).tasks) == 20 + math.comb(20, 2)


def test_the_task_file_has_not_changed():
  curriculum = make("0#2+3")
  estimates = {mode: table(curriculum, place / 4, 0.125) for place, mode in enumerate(MODES)}
  content = reports.task_file(
    curriculum, curriculum.measure(curriculum.start(), estimates), estimates
  )
  fixture = json.loads((runs.ROOT / "tests/fixtures/tasks_v1.json").read_text())
  assert json.loads(content) == fixture


def test_the_log_names_features_stars_and_changes():
  curriculum = make(ctrl_eps=0.2)
  before = curriculum.measure(curriculum.start(), {"reachability": table(curriculum, 1, 0.9, 0.5)})
  assert reports.summary(curriculum, before, curriculum.advance(before, 0)).splitlines() == [
    "Controllability of 4 tasks:",
    "  1.00* x  weight 0.333 -> 0.250",
    "  0.90* y  weight 0.333 -> 0.250",
    "  0.50  z  weight 0.333 -> 0.250",
    "  0.90  x,y  added, with weight 0.250",
  ]


def test_the_picture_has_a_row_for_each_known_task():
  history = np.full((7, 5), np.nan)
  history[0, -2:], history[3, -1] = (0, 1), 0.5
  picture = reports.heat_map(make(), history, epoch=1)
  assert picture.dtype == np.uint8 and len(picture) == 3 * 14
  assert picture[[7, 7, 21, 21], [-400, -1, -400, -1], 0].tolist() == [40, 250, 230, 30]
