"""Real worker processes and a real Redis."""

import json
import os
import re
import shutil
import subprocess

import pytest
from tensorflow.tsl.profiler.protobuf import xplane_pb2
from xprof.convert import raw_to_tool_data

import trainer
from tests import harness, jobs, marks
from tests.redis_fixtures import redis_server  # noqa: F401
from tools import runs
from trainer.cluster import private_redis
from trainer.errors import InputError

# Unlike Adam, SGD shows it if gradients are summed twice, or averaged when they should be summed.
SGD = "Optimizer.name = 'sgd'", "Optimizer.learning_rate = 0.02"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
  root = tmp_path_factory.mktemp("data")
  return [harness.write_linear(root / str(count), count, seed=count) for count in (10, 3, 37)]


@pytest.fixture(scope="module")
def paths(data):
  return harness.paths(*data[:2]), harness.paths(data[2], setting="validation_paths")


@pytest.fixture(scope="module")
def alone(tmp_path_factory, paths):
  run_dir = tmp_path_factory.mktemp("alone")
  harness.train(run_dir, *harness.IMITATION, *SGD, *paths, "Run.jit = False", "Run.epochs = 4")
  return run_dir


@pytest.fixture(scope="module")
def pair(tmp_path_factory, paths):
  run_dir = tmp_path_factory.mktemp("pair")
  runs.train(run_dir, *harness.IMITATION, *SGD, *paths, "--workers=2", "Run.profile_steps = (3, 5)")
  return run_dir


def assert_same_figures(run_dir, expected_dir):
  found = runs.without_timings(runs.rows(run_dir))
  assert len(found) >= 3
  for row, expected in zip(found, runs.without_timings(runs.rows(expected_dir)), strict=False):
    assert row == pytest.approx(expected, rel=1e-4)
    assert row["validation/count"] == expected["validation/count"]


@pytest.mark.parametrize("workers", [1, marks.slow(3)])
def test_one_two_and_three_compiled_workers_agree_with_one_uncompiled(
  tmp_path, data, paths, alone, pair, workers
):
  if workers == 1:
    harness.train(tmp_path, *harness.IMITATION, *SGD, *paths)
  else:
    runs.train(tmp_path, *harness.IMITATION, *SGD, *paths, f"--workers={workers}")
  for run_dir in (tmp_path, pair):
    assert_same_figures(run_dir, alone)
    harness.assert_close_weights(run_dir, pair)
    result = runs.result(run_dir)
    assert result["metrics"]["validation/count"] == trainer.Dataset.open(data[2]).steps
    assert result["traces"] == 1
  assert re.search("own shard .* validation/loss", (pair / "logs" / "worker-1.log").read_text())


@pytest.mark.slow
def test_resuming_on_three_workers_and_then_on_one(tmp_path, paths, alone, pair, caplog):
  run_dir = shutil.copytree(pair, tmp_path / "run")
  runs.train(run_dir, *harness.IMITATION, *SGD, *paths, "--workers=3", "Run.epochs = 3")
  harness.train(run_dir, *harness.IMITATION, *SGD, *paths, "Run.epochs = 4")
  assert_same_figures(run_dir, alone)
  harness.assert_close_weights(run_dir, alone)
  assert "workers: 3 -> 1" in caplog.text


def test_every_worker_leaves_a_trace_with_step_markers(pair):
  traces = sorted(pair.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
  assert [trace.name for trace in traces] == ["worker0.xplane.pb", "worker1.xplane.pb"]
  for trace in traces:
    (host,) = (
      p for p in xplane_pb2.XSpace.FromString(trace.read_bytes()).planes if p.name == "/host:CPU"
    )
    stats = (stat for line in host.lines for event in line.events for stat in event.stats)
    steps = [
      s.int64_value or s.uint64_value
      for s in stats
      if host.stat_metadata[s.metadata_id].name == "step_num"
    ]
    assert sorted(steps) == [3, 4, 5]
  overview, _ = raw_to_tool_data.xspace_to_tool_data([str(traces[0])], "overview_page", {})
  times = [
    table["p"]["steptime_ms_average"]
    for table in json.loads(overview)
    if "steptime_ms_average" in table.get("p", {})
  ]
  assert float(times[0]) > 0


def test_a_profile_window_that_is_never_reached_is_reported(tmp_path, paths, caplog):
  harness.train(
    tmp_path, *harness.IMITATION, *paths, "Run.epochs = 0", "Run.profile_steps = (5, 9)"
  )
  assert "Run.profile_steps = (5, 9) was never reached" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "sync_every"), [(1, 1), (2, 1), (1, 3)])
def test_two_devices_in_each_worker(tmp_path, paths, workers, sync_every):
  """The algorithm has two denominators, a global statistic, a maximum and per-example noise."""
  arguments = (
    "import tests.plugins",
    *harness.IMITATION[1:4],
    "Run.algorithm = @Constant",
    f"Run.sync_every = {sync_every}",
    *SGD,
    *paths,
  )
  harness.train(tmp_path / "plain", *arguments)
  assert jobs.train(jobs.two_devices, tmp_path / "split", *arguments, f"--workers={workers}") == 0
  assert f"on {2 * workers} replica(s)" in (tmp_path / "split/logs/worker-0.log").read_text()
  assert_same_figures(tmp_path / "split", tmp_path / "plain")


@pytest.mark.slow
def test_the_example_algorithm_trains_on_two_workers(tmp_path):
  assert len((runs.ROOT / "examples/advantage_weighted.py").read_text().splitlines()) < 60
  row = runs.train(tmp_path, "examples/advantage_weighted.gin", "--workers=2")["metrics"]
  assert row["validation/cloning"] < 0.3 and row["eval/return_mean"] > 150
  assert row["validation/value"] == pytest.approx(10, abs=0.5)  # Reward 1, discount 0.9, cut short.
  assert row["optim/critic/learning_rate"] == pytest.approx(10 * row["optim/learning_rate"])


@pytest.mark.slow
def test_a_record_damaged_in_one_workers_share_stops_both_with_one_message(tmp_path, redis_server):  # noqa: F811
  dataset = trainer.Dataset.open(harness.write_linear(tmp_path / "data", 40))
  with open(dataset.shards[0], "r+b") as shard:
    shard.seek(dataset.index["offset"][7] + 40)
    shard.write(b"????")
  ports = [private_redis.reserve_port() for _ in range(2)]
  cluster = {
    job: [f"127.0.0.1:{port}"] for job, (port, _) in zip(["master", "worker"], ports, strict=True)
  }
  command = runs.command(tmp_path / "run", *harness.IMITATION, harness.paths(dataset.path))
  tasks = []
  for job in cluster:
    config = json.dumps({"cluster": cluster, "task": {"type": job, "index": "0"}})
    variables = os.environ | {"TF_CONFIG": config, "REDIS_URL": redis_server.url}
    tasks.append(subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True))
  for task in tasks:
    text = task.communicate()[1]
    assert task.returncode == 2 and "Traceback" not in text, text
    assert text.count(f"{dataset.shards[0]}: record 7") == 1, text


def test_more_replicas_than_lanes_are_refused(tmp_path, paths):
  from trainer.learner.settings import Run
  from trainer.run import job

  with pytest.raises(InputError, match=r"Run\.lanes"):
    job.choose_lanes(Run(print, print, lanes=2), 3, None, None)
