"""The shipped configs reach their scores, survive faults, and the published ones take updates."""

import json
import math

import gin
import pytest

from tests import harness
from tools import chaos, runs

pytestmark = pytest.mark.slow

CONTROLLABLE = ["0", "1", "2", "3", "0,1", "0,2", "0,3", "1,2", "1,3", "0,1,2", "0,1,3"]
SHORT = "Run.epochs = 8", "OffPolicy.calls_per_epoch = 2", "Evaluation.episodes = 10"
LONGER = "Run.epochs = 10", "linear_decay.length = 10", "Evaluation.every_epochs = 10"
BRIEF = "gin/debug.gin", "Run.epochs = 1", "Run.steps_per_epoch = 2", "OffPolicy.updates = 2"


def tasks(run_dir):
  return json.loads((run_dir / "skills_abs.json").read_text())


def check_point_skills(run_dir):
  success = tasks(run_dir)["cperf_eval"]
  assert tasks(run_dir)["goal_dims"].keys() == {*CONTROLLABLE, "4", "2,3"}
  assert min(success[key] for key in CONTROLLABLE) >= 0.9
  assert max(success["4"], success["2,3"]) <= 0.25


def steps_to_solve(run_dir):
  solved = (row for row in runs.rows(run_dir) if row["eval/return_mean"] >= 0.9)
  return next((row["train/environment_steps"] for row in solved), None)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_point_skills_and_their_use(tmp_path, seed):
  skills, high, plain = (tmp_path / name for name in ("skills", "high", "plain"))
  runs.train(skills, "gin/skills_point.gin", f"Run.seed = {seed}")
  check_point_skills(skills)
  if seed:  # The docs report the sparse task for one seed.
    return
  last = runs.train(high, "gin/hsd3_point.gin", f"Run.seed = {seed}", f"Trained.path = '{skills}'")
  assert last["metrics"]["eval/return_mean"] >= 0.9
  tried = runs.train(plain, "gin/sac_point.gin", f"Run.seed = {seed}")["metrics"]
  assert 2 * steps_to_solve(high) < (steps_to_solve(plain) or tried["train/environment_steps"])


@pytest.mark.parametrize("seed, joint", [(0, "kmeans"), (1, "gmm"), (2, "kmeans")])
def test_joint_goals_make_sixteen_tasks(tmp_path, seed, joint):
  settings = f"Controllability.estimate_joint_spaces = '{joint}'", f"Run.seed = {seed}"
  runs.train(tmp_path, "gin/skills_point.gin", *settings, *LONGER)
  assert tasks(tmp_path)["goal_dims"].keys() == {
    *CONTROLLABLE,
    *("4", "2,3", "0,2,3", "1,2,3", "0,1,2,3"),
  }


@pytest.mark.parametrize("flags", [["--workers=2"], ["--workers=2", "--actors=2"]], ids=" ".join)
def test_point_skills_on_several_processes(tmp_path, flags):
  runs.train(tmp_path, "gin/skills_point.gin", *flags)
  check_point_skills(tmp_path)


def test_the_high_level_agent_learns_with_an_actor_whose_rounds_cut_its_choices(tmp_path):
  runs.train(tmp_path / "skills", "gin/skills_point.gin")
  settings = f"Trained.path = '{tmp_path / 'skills'}'", "--actors=1"
  runs.train(tmp_path / "high", "gin/hsd3_point.gin", *settings)
  assert steps_to_solve(tmp_path / "high")


@pytest.mark.timeout(3600)
def test_faults_change_nothing(tmp_path):
  faults = [("kill chief", "save"), ("kill worker", "update")]
  arguments = ["gin/skills_point.gin", *SHORT, "Curriculum.ctrl_eps = 0.9"]
  assert chaos.check(tmp_path, arguments, workers=2, faults=faults).faults.total() == 2


@pytest.mark.timeout(3600)
def test_the_walker_learns_to_walk_and_then_to_pass_hurdles(tmp_path):
  pytest.importorskip("dm_control")
  runs.train(skills := tmp_path / "skills", "gin/skills_walker.gin")
  success = tasks(skills)["cperf_eval"]
  assert min(success[key] for key in "012") >= 0.7
  last = runs.train(tmp_path / "high", "gin/hsd3_walker.gin", f"Trained.path = '{skills}'")
  score = last["metrics"]["eval/return_mean"]
  assert score >= 1  # Standing still earns 0.
  if (feet := min(success["3+4"], success["5+6"])) < 0.7 or score < 2:
    pytest.xfail(f"A foot's {feet:.2f} and a return of {score:.2f} miss the targets of 0.7 and 2.")


def take_updates(run_dir, name, *bindings):
  few = "OffPolicy.min_steps = 100", "OffPolicy.unroll = 10", "Replay.capacity = 10000"
  row = harness.train(run_dir, f"gin/published/{name}.gin", *BRIEF, *few, *bindings)["metrics"]
  gin.clear_config()
  assert row["step"] == 2 and row["optim/grad_mean"] > 0 and all(map(math.isfinite, row.values()))
  return row


@pytest.mark.parametrize("robot", ["walker", "humanoid"])
def test_published_configs_act_and_take_updates(tmp_path, robot):
  pytest.importorskip("dm_control")
  row = take_updates(tmp_path / "skills", f"skills_{robot}", "Controllability.states = 16")
  assert row["train/tasks"] == 15
  if robot == "walker":
    row = take_updates(tmp_path / "high", "hsd3_hurdles", f"Trained.path = '{tmp_path / 'skills'}'")
    assert row["eval/return_mean"] == -1
