import json
import math

import gin
import numpy as np
import pytest
import tensorflow as tf

from tests import harness, soft_parts
from tools import runs
from trainer import config, errors, stage
from trainer.algorithms.skills import Skills
from trainer.data import specs
from trainer.envs.goals import GOAL

STAGE = {"compile": lambda fn, jit=True: fn}
TINY = (
  "gin/skills_point.gin",
  "gin/debug.gin",
  "Run.epochs = 3",
  "Run.batch_size = 16",
  "Run.jit = False",
  "MLP.hidden = (8,)",
  "Goals.horizon = 4",
  "Goals.hard_reset_interval = 3",
  "GoalSpace.feature_dims = '0#1#2+3'",
  "Curriculum.ctrl_eps = 1.0",
  "Curriculum.max_new_tasks = 2",
  "Curriculum.task_weighting = 'tderr'",
  "Controllability.states = 16",
  "OffPolicy.num_envs = 8",
  "OffPolicy.unroll = 5",
  "OffPolicy.min_steps = 40",
  "OffPolicy.updates = 2",
  "OffPolicy.train_ratio = 0.8",
  "Evaluation.every_epochs = 1",
)


def make(*bindings, rules=None, **settings):
  rules = soft_parts.slider_goals("MLP.hidden = (4,)", *bindings, **rules or {})
  return Skills(specs.Spec(rules.fields, environment=rules), **settings)


def walk(skills, share):
  """Replaces the policy by one that goes this share of the way, on the first feature alone."""
  skills.act = lambda seen, state, key: (tf.constant(share * seen["goal"]) * [1, 0, 0], state, {})


@pytest.mark.parametrize("per_task_alpha, alphas", [(True, [1, 3, 3]), (False, [0.1] * 3)])
def test_temperatures_and_reachability_by_hand(per_task_alpha, alphas):
  skills = make(per_task_alpha=per_task_alpha, rules={"horizon": 4})
  if per_task_alpha:
    skills.log_alpha.assign(np.log(np.arange(1, 8, dtype=np.float32)))
  soft_parts.fix([skills.actor], 0)
  soft_parts.fix(skills.critics["reachability"].online, 0.25)
  soft_parts.fix(skills.critics["reachability"].targets, 0.75)
  flags = {"extra__reached": [[True], [False], [False]], "extra__last": [[True], [True], [False]]}
  batch = soft_parts.batch(skills.spec, 3, extra__task=[[0], [2], [2]], **flags)
  terms = skills.loss(batch, soft_parts.Still(3))
  np.testing.assert_allclose(terms["reachability_loss"].values, [0.75**2, 0.25**2, 0.5**2])
  target = (1 - 1 / 4) * np.array(alphas) * 1.5 * math.log(2 * math.pi)
  np.testing.assert_allclose(terms["task_td_error"].values, target, rtol=1e-5)
  assert terms["task_td_error"].labels[:4] == ("0", "1", "2", "0,1")


def test_reachability_over_several_steps_counts_only_the_first_goal():
  skills = make(return_steps=2)
  soft_parts.fix(skills.critics["reachability"].targets, 0.75)
  reached = [[False, True], [False, True], [False, False]]
  last = [[False, True], [True, True], [False, False]]
  flags = {"extra__reached": reached, "extra__last": last, "extra__task": [[0, 0]] * 3}
  terms = skills.loss(soft_parts.batch(skills.spec, 3, 2, **flags), soft_parts.Still(3))
  np.testing.assert_allclose(terms["reachability_loss"].values, [1, 0, 0.75**2])


@pytest.mark.parametrize("mode, sampling", [("reachability", "uniform"), ("rollouts", "uncertain")])
def test_a_missing_reachability_net_is_noticed_at_start(mode, sampling):
  with pytest.raises(errors.InputError, match=r"Skills\.update_reachability"):
    make(f"Curriculum.eval_mode = '{mode}'", update_reachability=False, goal_sampling=sampling)


def test_rollouts_need_an_evaluation():
  with pytest.raises(errors.InputError, match=r"Evaluation\.episodes"):
    make("Curriculum.eval_mode = 'rollouts'").review_epoch(None)


def test_goals_are_sampled_by_the_latest_critics_without_a_reachability_net(caplog):
  bindings = "Curriculum.eval_mode = 'q_value'", "GoalSpace.feature_dims = 0"
  skills = make(*bindings, update_reachability=False, goal_sampling="q_value")
  assert "no reachability net" in caplog.text and "reachability" not in skills.objectives()
  menu = skills.task_distribution(stage.Stage(skills.rules, **STAGE))
  skills.critics["q"].minimum = lambda seen: 1e6 * tf.cast(seen[GOAL][:, 0] < 0, tf.float32)
  assert (skills.rules.open(range(10), 0, menu=menu).observation[GOAL] > 0).all()


def test_the_collector_follows_the_curriculum_and_skips_idle_steps():
  skills = make(rules={"idle_steps": 1, "horizon": 2, "precision": 1e-4})
  walk(skills, 1)
  collector = skills.make_collector(stage.Stage(skills.rules, **STAGE), range(6), 5)
  skills.tasks["weight"].assign(np.eye(7)[0])
  rollout = collector.collect([0, 0])
  assert all(
    s.is_compatible_with(tf.constant(rollout[p][0, 0])) for p, s in collector.step_spec.items()
  )
  assert (rollout["weight"] == [0, 1, 1, 1, 1]).all() and rollout["first"][:, 1].all()
  collector.observe(rollout, tally := stage.Tally())
  figures = tally.figures()
  assert figures["train/goals/0"] == figures["train/samples/0"] == 24
  assert figures["train/goals_reached/0"] == 1 and "train/goals/1" not in figures


def test_the_judge_tries_every_task_equally_on_any_division():
  skills = make(rules={"horizon": 4, "precision": 1e-4, "reward": "sparse", "reset_p": 0.5})
  walk(skills, 1)
  skills.tasks["weight"].assign(np.eye(7)[0])
  judge = skills.make_judge(stage.Stage(skills.rules, **STAGE), stage.Trial())
  (divided := judge.play(range(2))).add(judge.play(range(2, 5)))
  figures = judge.figures(judge.play(range(5)))
  assert figures == pytest.approx(judge.figures(divided))
  assert [figures[f"eval/goals/{key}"] for key in "012"] == [5, 5, 5]
  assert [figures[f"eval/goals_reached/{key}"] for key in "012"] == [1, 0, 0]
  assert figures["eval/length_mean"] == (1 + 4 + 4) / 3 and figures["eval/tasks_reached"] == 1
  assert [figures[f"eval/return_{name}"] for name in ("min", "mean", "max")] == [0, 1 / 3, 1]


def test_returns_count_from_the_start_of_a_goal():
  skills = make("GoalSpace.feature_dims = 1", rules={"horizon": 2, "reward": "distance"})
  skills.rules.precision = 1e-6
  walk(skills, 0)
  judge = skills.make_judge(stage.Stage(skills.rules, **STAGE), stage.Trial())
  figures = judge.figures(judge.play(range(3)))
  assert figures["eval/discounted_return_mean"] == pytest.approx(figures["eval/return_mean"] * 0.75)


def test_videos_are_captioned_and_side_by_side():
  skills = make(video_copies=2)
  judge = skills.make_judge(
    stage.Stage(skills.rules.but(horizon=2), **STAGE), stage.Trial(video_frames=3)
  )
  judge.play(range(1))
  assert np.shape(judge.frames) == (3, 60, 400, 3)
  assert (judge.frames[0] != judge.frames[1]).any() and (judge.frames[0][-1] == 128).all()
  judge.play(range(1, 2))
  assert judge.frames is None


@pytest.fixture(scope="module")
def calls():
  """The names of some methods, in the order in which Python ran them during `run_dir`'s run."""
  return []


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, calls):
  def noted(method):
    return lambda *arguments: calls.append(method.__name__) or method(*arguments)

  with pytest.MonkeyPatch.context() as patch:
    for name in ("loss", "act", "review_epoch"):
      patch.setattr(Skills, name, noted(getattr(Skills, name)))
    harness.train(path := tmp_path_factory.mktemp("skills"), *TINY)
  gin.clear_config()
  return path


def test_adding_tasks_traces_nothing_again(run_dir, calls):
  reviews = [place for place, name in enumerate(calls) if name == "review_epoch"]
  assert "loss" in calls[: reviews[1]] and calls[reviews[1] : reviews[3]] == ["review_epoch"] * 2


@pytest.mark.parametrize("name", ["eval_mode", "task_weighting"])
def test_unknown_modes_are_refused(name):
  with pytest.raises(errors.InputError, match=f"Curriculum.{name}"):
    config.Config((), (f"Curriculum.{name} = 'other'",)).load()


def test_a_run_grows_its_curriculum_and_reports_it(run_dir):
  rows, tasks = runs.rows(run_dir), json.loads((run_dir / "skills_abs.json").read_text())
  assert [row["train/tasks"] for row in rows] == [3, 5, 6, 7]
  assert len(list(run_dir.glob("tasks/skills_????????_abs.json"))) == 4
  first = json.loads((run_dir / "tasks/skills_00000000_abs.json").read_text())
  assert first["cperf"] == first["cperf_eval"] and not any(first["cperf_q"].values())
  assert tasks["cperf"] == tasks["cperf_r"] != tasks["cperf_q"]
  for column, tag in {
    "cperf_eval": "eval/goals_reached",
    "cperf_r": "train/estimate_reachability",
  }.items():
    assert tasks[column] == {key: rows[-1][f"{tag}/{key}"] for key in tasks["goal_dims"]}
  assert rows[0]["train/task_probability/0"] == 0.2
  assert len({rows[1][f"train/task_probability/{key}"] for key in ("0", "1", "2+3")}) == 3
  events = b"".join(path.read_bytes() for path in run_dir.glob("tensorboard/**/events*"))
  assert all(tag in events for tag in (b"train/controllability", b"train/actions", b"q_values"))


def test_the_export_acts_on_a_body_a_goal_and_a_mask(run_dir):
  serve = harness.signatures(run_dir / "export")["serving_default"]
  action = serve(body=tf.zeros([2, 3]), goal=tf.ones([2, 4]), mask=tf.ones([2, 4]))["action"]
  assert action.shape == (2, 3) and (abs(action.numpy()) < 1).all()


@pytest.mark.slow
def test_a_finished_run_adds_no_tasks_and_is_the_same_once_extended_and_resumed(run_dir, tmp_path):
  harness.train(tmp_path, *TINY, "Run.epochs = 1")
  assert harness.weights(tmp_path)["tasks/active"].sum() == 5
  gin.clear_config()
  assert harness.run(tmp_path, *TINY, task=harness.stopping_task("update", 1)) == 75
  gin.clear_config()
  assert harness.train(tmp_path, *TINY)["weights_sha256"] == runs.result(run_dir)["weights_sha256"]
  assert (tmp_path / "skills_abs.json").read_text() == (run_dir / "skills_abs.json").read_text()


@pytest.mark.slow
def test_a_warm_start_takes_networks_and_temperatures_only(run_dir, tmp_path):
  harness.train(tmp_path, *TINY, f"Run.init_from = '{run_dir}'", "Run.epochs = 0")
  ours, theirs = harness.weights(tmp_path), harness.weights(run_dir, "best")
  assert ours["tasks/active"].sum() == 3
  for name in ("log_alpha", "actor/output/kernel", "critics/reachability/online/0/output/kernel"):
    np.testing.assert_array_equal(ours[name], theirs[name])


def test_the_high_level_agent_trains_on_frozen_skills(run_dir, tmp_path):
  small = "Run.batch_size = 8", "Run.jit = False", "OffPolicy.updates = 2", "MLP.hidden = (8,)"
  skills = f"Trained.path = '{run_dir}'", "HSD3.ctrl_eps = 1.0", "Trained.checkpoint = 'last'"
  row = harness.train(tmp_path, "gin/hsd3_point.gin", "gin/debug.gin", *small, *skills)["metrics"]
  assert row["train/space_entropy"] == pytest.approx(math.log(7), abs=0.1)
  ours, theirs = harness.weights(tmp_path), harness.weights(run_dir)
  np.testing.assert_array_equal(ours["skill_actor/output/kernel"], theirs["actor/output/kernel"])
  assert ours["masks"].shape == (7, 4)
  serve = harness.signatures(tmp_path / "export")["serving_default"]
  acted = serve(body=tf.zeros([3, 3]), features=tf.zeros([3, 6]), memory=tf.zeros([3, 10]))
  assert acted["action"].shape == (3, 3) and acted["memory"][0, 0] == 1


@pytest.mark.slow
def test_a_training_video_and_joint_goals_on_a_gymnasium_robot(tmp_path):
  pytest.importorskip("sklearn")
  robot = "Goals.robot = @Gym()", "Gym.factory = @slider", "GoalSpace.feature_dims = '0+1#2'"
  films = "Skills.train_video_epochs = 1", "Skills.train_video_frames = 2"
  joint = "Controllability.estimate_joint_spaces = 'kmeans'", "Controllability.joint_states = 64"
  features, short = (
    f"GoalSpace.features = {soft_parts.FEATURES}",
    ("Run.epochs = 1", "Run.eager = True"),
  )
  harness.train(
    tmp_path, *TINY, *robot, features, *films, *joint, *short, "Evaluation.video_frames = 2"
  )
  assert b"train/video" in next(tmp_path.glob("tensorboard/**/events*")).read_bytes()
  assert len(list(tmp_path.glob("videos/*.gif"))) == 2
