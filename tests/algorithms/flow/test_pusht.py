"""PushT's human demonstrations, in gym-pusht."""

import gymnasium
import numpy as np
import pytest

import trainer
from tests import harness
from tools import render_pusht, runs
from trainer.cli import commands, flags

pytest.importorskip("gym_pusht")


def test_a_recorded_state_is_drawn_as_the_environment_drew_it(tmp_path):
  env = gymnasium.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
  starts = [env.reset(seed=seed) for seed in range(5)]
  state = np.float32([[*info["pos_agent"], *info["block_pose"]] for _, info in starts])
  np.savez(tmp_path / "a.npz", state=state, action=state[:, :2], episode_ends=[2, 5])
  render_pusht.render(tmp_path / "a.npz", tmp_path / "out")
  episodes = trainer.Dataset.open(tmp_path / "out").read_episodes()
  drawn = np.concatenate([e["observation/pixels"][: len(e["action"])] for e in episodes])
  assert (drawn != [seen["pixels"] for seen, _ in starts]).mean() < 1e-3


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_from_keypoints(tmp_path, shared_data, seed):
  data = harness.paths(shared_data / "pusht/pusht.npz")
  runs.train(tmp_path, "gin/flow_pusht.gin", data, f"Run.seed = {seed}")
  scores = commands.evaluate(flags.parse(["evaluate", str(tmp_path), f"--seed={1000 + seed}"]))
  assert scores["eval/episodes"] == 50
  score, solved = scores["eval/score"], scores["eval/success_rate"]
  assert score >= 0.9 and solved >= 0.3  # Well below what docs/scores.md reports.
  if score < 0.95 or solved < 0.6:
    pytest.xfail(f"{score:.3f} with {solved:.0%} solved misses the target of 0.95 with 60%.")


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_from_images(tmp_path, shared_data):
  render_pusht.render(shared_data / "pusht/pusht.npz", images := tmp_path / "images")
  runs.train(run_dir := tmp_path / "run", "gin/flow_pusht_pixels.gin", harness.paths(images))
  scores = commands.evaluate(flags.parse(["evaluate", str(run_dir), "--seed=1000"]))
  assert scores["eval/score"] >= 0.6
