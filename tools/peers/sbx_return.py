"""Trains SBX's PPO on EnvPool with a config's settings, and prints each epoch's mean return."""

import json
import sys
from typing import Any

import envpool
import numpy as np
import sbx_models
import torch
from stable_baselines3.common import vec_env


class Pool(vec_env.VecEnvWrapper):
  """EnvPool as a `VecEnv`, which resets on the step that ends an episode."""

  def __init__(self, id: str, count: int, seed: int, epoch_steps: int):
    self._pool = envpool.make_gymnasium(id, num_envs=count, seed=seed * count)
    self.num_envs, self.render_mode = count, None
    self.observation_space, self.action_space = (
      self._pool.observation_space,
      self._pool.action_space,
    )
    self._steps, self._epoch_steps = 0, epoch_steps
    self._sums, self._returns = np.zeros(count), list[float]()
    self.venv = self._pool

  def seed(self, seed: int | None = None) -> list[None]:
    return []  # It was seeded when it was made.

  def reset(self) -> np.ndarray:
    return self._pool.reset()[0]

  def step_async(self, actions: np.ndarray) -> None:
    self._actions = actions

  def step_wait(self) -> tuple[Any, ...]:
    observation, reward, terminated, truncated, _ = self._pool.step(self._actions)
    done, infos = terminated | truncated, [dict[str, Any]() for _ in reward]
    self._sums += reward
    for index in (ended := done.nonzero()[0]):
      infos[index]["terminal_observation"] = observation[index].copy()
      infos[index]["TimeLimit.truncated"] = not terminated[index]
    if len(ended):
      observation[ended] = self._pool.reset(ended.astype(np.int32))[0]
      self._returns += self._sums[ended].tolist()
      self._sums[ended] = 0
    self._steps += self.num_envs
    if self._steps % self._epoch_steps == 0:
      epoch = self._steps // self._epoch_steps
      print("epoch", epoch, "train/return_mean", np.mean(self._returns), flush=True)
      self._returns.clear()
    return observation, reward, done, infos


def main() -> None:
  settings = json.loads(sys.argv[1])
  count, seed = settings["OnPolicy.num_envs"], settings["Run.seed"]
  epoch_steps = count * settings["OnPolicy.unroll"] * settings["OnPolicy.rounds_per_epoch"]
  torch.set_num_threads(1)
  envs = Pool(settings["EnvPool.id"], count, seed, epoch_steps)
  sbx_models.ppo("sbx", envs, settings, seed).learn(epoch_steps * settings["Run.epochs"])


if __name__ == "__main__":
  main()
