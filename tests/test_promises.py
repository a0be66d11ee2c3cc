"""Every config in gin/ keeps every promise. A new one joins by existing."""

import math
import shutil

import pytest

from tests import demonstrations, harness, jobs, marks
from tools import render_pusht, runs

CONFIGS = sorted(path.stem for path in runs.ROOT.glob("gin/*.gin") if path.stem != "debug")
# One config of every method.
QUICK = {
  *("imitation", "flow_imitation", "iql", "ppo_cartpole", "sac_pendulum", "efficientzero_cartpole"),
  *("skills_point", "hsd3_point", "pure_imitation", "pure_ppo"),
  *("search_goofspiel", "rebel_kuhn", "alphazero"),
}
# One for each source, and for a method's own collector and judge.
QUICK_ON_WORKERS = {"imitation", "ppo_cartpole", "sac_pendulum", "rebel_kuhn"}
CASES = [name if name in QUICK else marks.slow(name) for name in CONFIGS]
EVERY_CHECKPOINT = "Checkpoints.seconds = 1e-9", "Checkpoints.keep = 1000"
GAMES = runs.ROOT / "tests/fixtures/diplomacy_games.jsonl.gz"


@pytest.fixture(scope="module", params=CASES)
def arguments(request, tmp_path_factory):
  """The config in brief, with whatever it leaves to the user."""
  brief = [f"gin/{request.param}.gin", "gin/debug.gin"]
  if request.param == "ppo_atari":
    pytest.importorskip("ale_py")
    return [*brief, "OnPolicy.unroll = 4", "Run.batch_size = 32"]
  if request.param == "alphazero":  # With a pool, which is part of the checkpoint.
    pool = "OpponentPool.checkpoints = 2", "OpponentPool.sampling = 'win_rate'"
    sizes = "OffPolicy.num_envs = 16", "OffPolicy.min_steps = 256", "OffPolicy.updates = 2"
    return [*brief, *pool, *sizes, "AlphaZero.pool = @OpponentPool()", "BoardNet.blocks = 0"]
  if request.param == "league_rps":
    return [*brief, "OpponentPool.checkpoints = 2"]
  if request.param == "flow_imitation":
    data = demonstrations.write_reaching(tmp_path_factory.mktemp("reaching") / "data")
    return [*brief, harness.paths(data)]
  if request.param.startswith("flow_pusht"):
    pytest.importorskip("gym_pusht")
    data = demonstrations.write_pusht(tmp_path_factory.mktemp("pusht") / "data.npz")
    if request.param == "flow_pusht_pixels":
      render_pusht.render(data, images := data.with_name("images"))
      return [*brief, harness.paths(images)]
    return [*brief, harness.paths(data)]
  if request.param == "efficientzero_cartpole":  # Each step of the unroll is traced anew.
    return [*brief, "EfficientZero.unroll_steps = 1", "OffPolicy.min_steps = 128"]
  if request.param in ("dipnet", "diplomacy_imitation"):
    return [*brief, f"Records.paths = {str(GAMES)!r}"]
  if request.param.startswith("diplomacy"):  # Each size of a match is compiled anew.
    return [*brief, "SearchEvaluation.early_share = 1", "Evaluation.max_steps = 4"]
  if request.param.endswith(("_dmc", "_walker", "_minatar")):
    pytest.importorskip("minatar" if request.param.endswith("minatar") else "dm_control")
    brief += ["OffPolicy.min_steps = 200", "OffPolicy.updates = 4"]
  if request.param == "rebel_turn_holdem":
    pytest.importorskip("phevaluator")
    search = "ReBeL.iterations = 8", "ReBeL.self_play_iterations = 4", "ReBeL.diagnostics = 'never'"
    return [*brief, *search, "TurnHoldem.test_boards = 1"]
  if request.param.startswith("hsd3"):
    pretraining = brief[0].replace("hsd3", "skills")
    every_task = ["Curriculum.opening_tasks = None"]
    harness.train(skills := tmp_path_factory.mktemp("skills"), pretraining, *brief[1:], *every_task)
    return [*brief, f"Trained.path = {str(skills)!r}", "HSD3.ctrl_eps = 1.0"]  # No skill works yet.
  return brief


def check(run_dir):
  result = runs.result(run_dir)
  assert result["epochs"] == 2 and all(math.isfinite(v) for v in result["metrics"].values())
  assert harness.signatures(run_dir / "export")


@pytest.fixture(scope="module")
def whole(arguments, tmp_path_factory):
  """An undisturbed run that keeps every checkpoint. Later processes reuse its compiled code."""
  run_dir = tmp_path_factory.mktemp("whole")
  assert jobs.train(jobs.with_kernels_for_a_gpu, run_dir, *arguments, *EVERY_CHECKPOINT) == 0
  return run_dir


def test_it_trains_exports_and_resumes_exactly_after_a_crash(arguments, whole, tmp_path):
  check(whole)
  # What a crash soon after the first updates would have left.
  shutil.copytree(whole, tmp_path / "cut", ignore=shutil.ignore_patterns("export"))
  (tmp_path / "cut/result.json").unlink()
  saved = sorted((tmp_path / "cut/checkpoints").glob("step-*"))
  _, *later = [path for path in saved if not path.name.startswith("step-000000000")]
  assert later
  for path in later:
    shutil.rmtree(path)
  runs.train(tmp_path / "cut", *arguments, *EVERY_CHECKPOINT)
  harness.assert_same_run(whole, tmp_path / "cut")


@pytest.mark.slow
def test_it_resumes_exactly_after_a_request_to_stop(arguments, whole, tmp_path):
  assert jobs.train(jobs.stopped_in_an_update, tmp_path / "cut", *arguments) == 75
  runs.train(tmp_path / "cut", *arguments)
  harness.assert_same_run(whole, tmp_path / "cut")


@pytest.mark.slow
def test_it_runs_on_two_devices_of_one_worker(arguments, tmp_path):
  """As on two GPUs, an XLA function fails if it uses a variable of the other device."""
  assert jobs.train(jobs.two_devices, tmp_path, *arguments) == 0
  check(tmp_path)


@pytest.mark.parametrize(
  "arguments", [n if n in QUICK_ON_WORKERS else marks.slow(n) for n in CONFIGS], indirect=True
)
def test_it_runs_on_two_workers_that_each_leave_a_trace(arguments, tmp_path):
  runs.train(tmp_path, *arguments, "--workers=2", "Run.profile_steps = (2, 3)")
  check(tmp_path)
  assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 2
