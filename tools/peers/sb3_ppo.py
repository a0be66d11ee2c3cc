"""Times Stable-Baselines3's PPO on 64 separate CartPole-v1 environments, and prints one JSON line.

A round is 128 steps of each environment, then 4 passes of 4 mini-batches, with separate 64-64 tanh
networks. PyTorch's best thread count depends on the machine, so we report the best of a few.
"""

import argparse
import json
import os
import time

import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

ENVIRONMENTS, UNROLL, PASSES, MINI_BATCHES = 64, 128, 4, 4
ROUND = ENVIRONMENTS * UNROLL


def steps_per_second(rounds: int, threads: int) -> float:
  torch.set_num_threads(threads)
  # One process and no Monitor: SubprocVecEnv would spend a process on every environment.
  envs = DummyVecEnv(
    [lambda: gymnasium.make("CartPole-v1", disable_env_checker=True)] * ENVIRONMENTS
  )
  model = stable_baselines3.PPO(
    "MlpPolicy",
    envs,
    n_steps=UNROLL,
    n_epochs=PASSES,
    batch_size=ROUND // MINI_BATCHES,
    policy_kwargs={"net_arch": {"pi": [64, 64], "vf": [64, 64]}, "activation_fn": torch.nn.Tanh},
    device="cpu",
    seed=0,
  )
  model.learn(2 * ROUND, log_interval=None)
  start = time.perf_counter()
  model.learn(rounds * ROUND, log_interval=None, reset_num_timesteps=False)
  return rounds * ROUND / (time.perf_counter() - start)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--rounds", type=int, default=20, help="rounds to time, after warming up")
  rounds = parser.parse_args().rounds
  torch.distributions.Distribution.set_default_validate_args(False)
  choices = {1, min(os.cpu_count() or 1, 4)}
  print(json.dumps({"steps_per_second": max(steps_per_second(rounds, n) for n in choices)}))


if __name__ == "__main__":
  main()
