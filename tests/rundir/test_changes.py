"""What a run does when it is given other settings or data, and which scores then compete."""

import argparse
import json
import os
import shutil
import threading
import time

import gin
import pytest
import tensorflow as tf

import trainer
from tests import harness
from tools import runs
from trainer import config, errors
from trainer.acting import evaluation
from trainer.cli import commands
from trainer.cluster.heartbeat import Heartbeat
from trainer.cluster.layout import ClusterLayout
from trainer.cluster.task import Task
from trainer.learner.settings import Run
from trainer.run import assemble
from trainer.rundir import resume, status
from trainer.rundir.checkpoint import Checkpoint


class PeakJudge(trainer.Judge):
  monitor = {"eval/score": "max"}  # noqa: RUF012

  def __init__(self, algorithm):
    self._algorithm = algorithm

  def play(self, numbers, last=True):
    tally, algorithm = trainer.Tally(), self._algorithm
    tally.add_max("eval/score", algorithm.height - abs(float(algorithm.epoch) - 2))
    return tally


@gin.configurable
@config.fixed_on_resume("units", because="the weights are in them")
@config.changes_scores("height")
class Peak(trainer.Imitation):
  """Scores `height` at epoch 2, and one less for each epoch before or after."""

  def __init__(self, spec, height=10, units="m"):
    super().__init__(spec)
    self.height, self.epoch = height, tf.Variable(0.0, trainable=False)

  def begin_epoch(self, review):
    self.epoch.assign(review.epoch)

  def make_judge(self, stage, trial):
    return PeakJudge(self)


def peak(data):
  brief = "Run.eager = True", "Run.steps_per_epoch = 1", "Records.validation_share = 0"
  return *harness.IMITATION, *brief, "Run.algorithm = @Peak", "Run.epochs = 3", harness.paths(data)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
  return harness.write_linear(tmp_path_factory.mktemp("data") / "linear", 5)


@pytest.fixture(scope="module")
def _finished(tmp_path_factory, data):
  harness.train(run_dir := tmp_path_factory.mktemp("finished"), *peak(data))
  return run_dir


@pytest.fixture
def finished(_finished, tmp_path):
  return shutil.copytree(_finished, tmp_path / "run")


def exported_epoch(run_dir):
  name = json.loads((run_dir / "export/lockstep.json").read_text())["checkpoint"]
  return Checkpoint.find(run_dir, name).state["row"]["epoch"]


@pytest.mark.parametrize(
  "changes, named",
  [
    (["Optimizer.learning_rate = 0.5"], "Optimizer.learning_rate.*--run_dir.*Run.epochs"),
    (["Run.epochs = 2"], "Run.epochs: 3 -> 2"),
    (["Run.epochs = 9", "Peak.units = 'ft'"], "Peak.units.*the weights are in them"),
  ],
)
def test_a_finished_run_refuses_other_settings(finished, data, changes, named):
  before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
  with pytest.raises(errors.InputError, match=f"(?s){named}"):
    harness.train(finished, *peak(data), *changes)
  assert before == {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}


def test_a_finished_run_notices_corrected_data_at_the_same_path(tmp_path):
  data, run_dir = harness.write_linear(tmp_path / "data", 5), tmp_path / "run"
  configuration = config.Config((), peak(data))
  harness.train(run_dir, *peak(data))
  assert status.finished(configuration, run_dir)
  os.utime(data / "index.bin", (0, 0))  # Touched, but the same.
  assert not status.finished(configuration, run_dir)
  harness.train(run_dir, *peak(data))
  assert status.finished(configuration, run_dir)
  shutil.rmtree(data)
  assert status.finished(configuration, run_dir)
  harness.write_linear(data, 5, seed=1)
  assert not status.finished(configuration, run_dir)
  with pytest.raises(errors.InputError, match=r"(?s)training data.*--run_dir"):
    harness.train(run_dir, *peak(data))


def test_a_clash_with_the_export_is_refused_before_training(tmp_path, data):
  (tmp_path / "export").mkdir()
  (tmp_path / "export/notes.txt").write_text("mine")
  with pytest.raises(errors.InputError, match=r"notes\.txt"):
    harness.train(tmp_path, *peak(data))
  assert not Checkpoint.all_in(tmp_path)


@pytest.mark.parametrize("change, best", [("Peak.height = 0", 4), ("Run.batch_size = 8", 2)])
def test_the_best_checkpoint_is_of_the_present_task(finished, data, change, best):
  (finished / "export/serve.py").write_text("mine")
  harness.train(finished, *peak(data), change, "Run.epochs = 5")
  assert exported_epoch(finished) == best and (finished / "export/serve.py").exists()
  earlier = json.loads((finished / "export/lockstep.json").read_text())["trained_with"]
  assert earlier == ({"Run.batch_size": "21", "Run.epochs": "3"} if best == 2 else {})


def test_the_commands_keep_a_users_files_and_an_export_keeps_its_overrides(finished, tmp_path):
  (mine := tmp_path / "mine.gif").write_text("mine")
  with pytest.raises(errors.InputError, match="--video"):
    commands.evaluate(argparse.Namespace(run_dir=finished, video=str(mine)))
  flags = {"checkpoint": "best", "format": "saved_model", "out": None, "dataset": None}
  commands.export(argparse.Namespace(run_dir=finished, gin_param=["Peak.height = 3"], **flags))
  exported = config.Config((str(finished / "export/config.gin"),))
  assert exported.peek("Peak.height") == 3 and mine.read_text() == "mine"


ON_GYM = {
  "Run.algorithm": "@PPO",
  "Run.environment": "@Gym()",
  "Evaluation.environment": "None",
  "Evaluation.greedy": "True",
  "Evaluation.every_epochs": "1",
  "Gym.kwargs": "None",
  "Gym.processes": "0",
  "Gym.wrappers": "[@ActionRepeat()]",
  "ActionRepeat.count": "2",
  "Peak.units": "1",
  "PPO.entropy_weight": "0.0",
}
APART = {"Run.environment": "@train/Gym()", "Evaluation.environment": "@eval/Gym()"}


@pytest.mark.parametrize(
  "base, name, tag, compare",
  [
    ({}, "Gym.kwargs", "eval/return_mean", False),
    ({}, "ActionRepeat.count", "eval/return_mean", False),
    ({}, "Evaluation.greedy", "eval/return_mean", False),
    ({}, "Evaluation.every_epochs", "eval/return_mean", True),
    ({}, "Gym.processes", "eval/return_mean", True),
    ({}, "Gym.a_later_releases_setting", "eval/return_mean", True),
    ({}, "PPO.entropy_weight", "eval/return_mean", True),
    ({}, "PPO.entropy_weight", "validation/loss", False),
    ({}, "Evaluation.greedy", "validation/loss", True),
    ({"Run.environment": "None"}, "Gym.kwargs", "eval/return_mean", False),
    ({}, "Peak.units", "eval/return_mean", False),  # An environment may call it.
    ({"Run.algorithm": "@Peak"}, "Peak.units", "eval/return_mean", True),
    ({"Gym.factory": "@tasks.Peak/from_python()"}, "Peak.units", "eval/return_mean", False),
    (APART, "eval/Gym.kwargs", "eval/return_mean", False),
    (APART, "train/Gym.kwargs", "eval/return_mean", True),
  ],
)
def test_which_changes_make_scores_incomparable(base, name, tag, compare):
  old = {"bindings": ON_GYM | base, "data": {}}
  new = {"bindings": ON_GYM | base | {name: "7"}, "data": {}}
  assert resume.scores_compare(old, new, [tag]) == compare


def test_a_declaration_must_name_a_setting():
  with pytest.raises(errors.InputError, match="'heigth'"):
    config.fixed_on_resume("heigth")(lambda height: None)


class SlowJudge(PeakJudge):
  def __init__(self, algorithm):
    super().__init__(algorithm)
    self.epochs = []

  def play(self, numbers, last=True):
    time.sleep(0.2)
    self.epochs.append(int(self._algorithm.epoch))
    return super().play(numbers, last)


def test_a_slow_evaluator_scores_every_epoch_even_across_a_restart(tmp_path, data):
  arguments = *peak(data), "Run.epochs = 7", "Checkpoints.keep = 1"
  layout = ClusterLayout.local(1, 0, True)
  unanswered = harness.stopping_task("update", 4)
  unanswered.has_evaluator = True
  assert harness.run(tmp_path, *arguments, task=unanswered) == errors.EXIT_PREEMPTED
  assert [found.state["epoch"] - 1 for found in Checkpoint.all_in(tmp_path)][:-1] == [0, 1, 2, 3]

  chief, heartbeat = Task.local(), Heartbeat()
  helper = Task(layout.seen_by("evaluator:0"), heartbeat, chief.generation)
  chief.has_evaluator, helper.channel = True, chief.channel
  algorithm = assemble.algorithm(Run(), Checkpoint.find(tmp_path).spec)
  work = helper, evaluation.Evaluation(), (judge := SlowJudge(algorithm)), algorithm
  (thread := threading.Thread(target=evaluation.serve, args=work)).start()
  try:
    assert harness.run(tmp_path, *arguments, "Evaluation.max_pending = 1", task=chief) == 0
  finally:
    heartbeat.stop = True
    thread.join()
  result = runs.result(tmp_path)
  assert judge.epochs == list(range(8))
  assert (result["best_metrics"]["eval/score"], result["metrics"]["eval/score"]) == (10, 5)
  assert exported_epoch(tmp_path) == 2 and len(Checkpoint.all_in(tmp_path)) == 2


def test_a_package_that_only_another_release_recorded_is_no_change_of_set_up(caplog):
  def launch(**machine):
    return {"bindings": {}, "data": {}, "machine": machine}

  resume.report_changes(launch(threads=2, unused="1.0"), launch(threads=4))
  assert "threads: 2 -> 4" in caplog.text and "unused" not in caplog.text
