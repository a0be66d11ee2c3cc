import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import trainer
from tests import harness
from tools import runs
from trainer import __main__ as cli


@pytest.fixture
def lockstep(capsys, monkeypatch, tmp_path):
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

  def call(*words, status=0):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["lockstep", *map(str, words)])
    with pytest.raises(SystemExit) as ended:
      cli.main()
    output = capsys.readouterr()
    assert ended.value.code == status, output.err
    return output.err if status else json.loads(output.out) if "--json" in words else output.out

  return call


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
  run_dir = tmp_path_factory.mktemp("expert")
  harness.train(run_dir, "gin/ppo_cartpole.gin")
  return run_dir


def test_collect_imitate_evaluate(lockstep, expert, tmp_path):
  assert runs.result(expert)["metrics"]["eval/return_mean"] >= 475
  collected = lockstep("collect", expert, tmp_path / "demos", "--json")
  data = lockstep("inspect", tmp_path / "demos", "--json")
  assert (data["episodes"], data["reward_sum"]) == (20, 20 * collected["eval/return_mean"])
  harness.train(tmp_path / "clone", "gin/imitation.gin", harness.paths(tmp_path / "demos"))
  score = lockstep("evaluate", tmp_path / "clone", "--episodes=70", "--json")
  assert score["eval/return_mean"] >= 450 and score["eval/episodes"] == 70


def test_a_run_without_an_environment_says_how_to_name_one(lockstep, tmp_path, caplog):
  with trainer.RolloutWriter(tmp_path / "demos") as writer:
    for _ in range(3):
      writer.add_episode(np.eye(4, 3), np.eye(3, 1), np.ones(3), terminated=False)
  run = tmp_path / "clone"
  with caplog.at_level("INFO", "absl"):
    harness.train(run, *harness.IMITATION, harness.paths(tmp_path / "demos"), "Run.jit = False")
  refusal = lockstep("evaluate", run, status=2)
  flags = refusal[refusal.index("--gin_param") :].strip()
  assert flags in caplog.text and "--episodes" not in refusal
  pasted = shlex.split(flags.replace("NAME", "Pendulum-v1"))
  assert lockstep("evaluate", run, *pasted, "--episodes=1", "--json")["eval/length_mean"] == 200
  refusal = lockstep(
    "collect", run, tmp_path / "out", "--gin_param=Evaluation.episodes = 0", status=2
  )
  assert "--episodes=N" in refusal and "Gym" not in refusal


def test_inspect_a_run_and_evaluate_any_of_its_checkpoints(lockstep, expert):
  run = lockstep("inspect", expert, "--json")
  assert run["finished"] and run["metrics"] == runs.result(expert)["metrics"]
  assert "eval/return_mean" in lockstep("inspect", expert)
  name = run["checkpoints"][-2]
  score = lockstep("evaluate", expert, f"--checkpoint={name}", "--json")
  assert score["eval/return_mean"] == runs.rows(expert)[-2]["eval/return_mean"]


def test_a_tf_agents_export_acts_like_the_saved_model(lockstep, expert, tmp_path):
  pytest.importorskip("tf_agents")
  from tf_agents.policies import py_tf_eager_policy
  from tf_agents.trajectories import time_step

  lockstep("export", expert, tmp_path / "policy", "--format=tf_agents")
  policy = py_tf_eager_policy.SavedModelPyTFEagerPolicy(
    str(tmp_path / "policy"), load_specs_from_pbtxt=True
  )
  observations = np.random.default_rng(0).normal(0, 0.1, [12, 4]).astype(np.float32)
  expected = harness.signatures(expert / "export")["serving_default"](observation=observations)
  actions = [int(policy.action(time_step.restart(each)).action) for each in observations]
  assert actions == expected["action"].numpy().tolist() and set(actions) == {0, 1}


def test_mistakes_get_one_message_and_lose_nothing(lockstep, expert, tmp_path):
  (tmp_path / "notes.txt").write_text("mine")
  assert str(tmp_path) in lockstep("export", expert, tmp_path, status=2)
  assert (tmp_path / "notes.txt").read_text() == "mine"
  assert str(tmp_path) in lockstep("evaluate", tmp_path, status=2)
  assert "nowhere" in lockstep("inspect", tmp_path / "nowhere", status=2)
  idle = "--gin_param=Optimizer.learning_rate = 1.0"
  assert "Optimizer.learning_rate" in lockstep("evaluate", expert, idle, status=2)


@pytest.mark.parametrize(
  "name, counts",
  [("tf_agents_kitchen", [4, 755, 4, 0, 1268]), ("bridge_dataset", [25, 250, 0, 25, 0])],
)
def test_inspect_and_import_public_data(lockstep, shared_data, tmp_path, name, counts):
  lockstep("import", shared_data / "rlds" / name, tmp_path / "out")
  for path in (shared_data / "rlds" / name, tmp_path / "out"):
    found = lockstep("inspect", path, "--json")
    assert [
      found[n] for n in ("episodes", "steps", "terminated", "truncated", "reward_sum")
    ] == counts


def test_the_sample_is_what_its_recipe_makes(tmp_path):
  subprocess.run(
    [sys.executable, "datasets/make_cartpole.py", tmp_path / "a"], cwd=runs.ROOT, check=True
  )
  made, kept = (
    next(trainer.Dataset.open(p).read_episodes())
    for p in (tmp_path / "a", runs.ROOT / "datasets/cartpole")
  )
  np.testing.assert_allclose(made["observation"][:50], kept["observation"][:50], atol=1e-5)


def test_help_and_inspect_do_not_import_tensorflow():
  for words in (["--help"], ["train", "--help"], ["inspect", "datasets/cartpole"]):
    command = [sys.executable, "-X", "importtime", "-m", "trainer", *words]
    ended = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True, check=True)
    assert " tensorflow\n" not in ended.stderr


def test_an_error_is_not_buried_under_what_tensorflow_prints_as_it_loads(tmp_path):
  command = [sys.executable, "-m", "trainer", "evaluate", tmp_path]
  ended = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True, check=False)
  assert ended.returncode == 2 and len(ended.stderr.splitlines()) == 1


def test_a_crash_as_tensorflow_loads_is_shown(tmp_path):
  (tmp_path / "tensorflow.py").write_text("import os; os.write(2, b'No AVX'); os.abort()")
  command = [sys.executable, "-m", "trainer", "evaluate", tmp_path]
  env = os.environ | {"PYTHONPATH": str(tmp_path)}
  ended = subprocess.run(command, cwd=runs.ROOT, env=env, capture_output=True, check=False)
  assert ended.returncode and b"No AVX" in ended.stderr


def test_the_public_api_is_whole_and_documented():
  page = (runs.ROOT / "docs/api.md").read_text()
  listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", page, re.MULTILINE)))
  assert sorted(listed) == sorted(trainer.__all__)
  assert all(getattr(trainer, name) for name in listed)
