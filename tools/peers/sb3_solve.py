"""Trains Stable-Baselines3's PPO on CartPole-v1 from a seed, and prints each evaluation's return.

The settings are those tuned for that task in RL Baselines3 Zoo.
"""

import sys

import stable_baselines3
import torch
from stable_baselines3.common import env_util, evaluation

EVALUATE_STEPS = 5000


def main() -> None:
  torch.set_num_threads(1)
  torch.distributions.Distribution.set_default_validate_args(False)
  model = stable_baselines3.PPO(
    "MlpPolicy",
    env_util.make_vec_env("CartPole-v1", 8),
    n_steps=32,
    batch_size=256,
    n_epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    learning_rate=lambda left: 1e-3 * left,
    clip_range=lambda left: 0.2 * left,
    device="cpu",
    seed=int(sys.argv[1]),
  )
  envs = env_util.make_vec_env("CartPole-v1", 20)

  def evaluate(*_: object) -> bool:
    if model.num_timesteps % EVALUATE_STEPS == 0:
      mean, _ = evaluation.evaluate_policy(model, envs, 20)
      print("epoch", model.num_timesteps // EVALUATE_STEPS, "eval/return_mean", mean, flush=True)
    return True

  model.learn(100_000, evaluate)


if __name__ == "__main__":
  main()
