"""Every shipped config reaches its score, from the command line. Each run's time is printed."""

import time

import gymnasium
import numpy as np
import pytest

from tools import runs

pytestmark = pytest.mark.slow

SCORES = [
  (("gin/ppo_cartpole.gin",), 475),
  (("gin/ppo_cartpole.gin", "--workers=2"), 475),
  (("gin/ppo_gym.gin",), 475),
  (("gin/ppo_gym.gin", "Gym.id = 'Acrobot-v1'"), -100),
  (("gin/reinforce_cartpole.gin",), 450),
  (("gin/a2c_cartpole.gin",), 450),
  (("gin/vtrace_cartpole.gin",), 450),
  (("gin/vtrace_cartpole.gin", "--actors=2"), 450),
  (("gin/vtrace_replay.gin",), 450),
  (("gin/ppo_pendulum.gin",), -200),
]


def last_score(run_dir, *arguments):
  start = time.monotonic()
  row = runs.train(run_dir, *arguments)["metrics"]
  print(
    f"\n{' '.join(arguments)}: {row['eval/return_mean']:.1f} in {time.monotonic() - start:.0f} s"
  )
  assert row["eval/episodes"] >= 20
  return row["eval/return_mean"]


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("arguments, score", SCORES, ids=[" ".join(a) for a, _ in SCORES])
def test_classic_control(tmp_path, arguments, score, seed):
  assert last_score(tmp_path, *arguments, f"Run.seed = {seed}") >= score


@pytest.mark.timeout(3600)
def test_half_cheetah(tmp_path):
  pytest.importorskip("mujoco")
  assert last_score(tmp_path, "gin/ppo_mujoco.gin") >= 1400
  assert runs.rows(tmp_path)[-1]["train/environment_steps"] == 1_000_000


@pytest.mark.parametrize(
  "task, most",
  [("CartPole-v1", 30), ("Acrobot-v1", -450), ("Pendulum-v1", -1000), ("HalfCheetah-v5", -200)],
)
def test_random_actions_score_far_less(task, most):
  env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(task))
  env.action_space.seed(0)
  env.reset(seed=0)
  while len(env.return_queue) < 100:
    _, _, terminated, truncated, _ = env.step(env.action_space.sample())
    if terminated or truncated:
      env.reset()
  print(f"\n{task}, random actions: {np.mean(env.return_queue):.1f}")
  assert np.mean(env.return_queue) < most
