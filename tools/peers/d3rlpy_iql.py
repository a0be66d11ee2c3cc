"""Trains d3rlpy's IQL with gin/iql.gin's settings, but its own policy, and prints one JSON line."""

import argparse
import json
import time
from typing import Any

import d3rlpy
import gymnasium
import numpy as np
import torch

WARM_UP = 50  # Updates that are not timed.


def make(steps: dict[str, np.ndarray], updates: int, settings: dict[str, Any]) -> d3rlpy.algos.IQL:
  observations, rate = steps["observations"], settings["Optimizer.learning_rate"]
  schedule = d3rlpy.optimizers.CosineAnnealingLRFactory(updates)
  adam = d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=schedule)
  network = d3rlpy.models.VectorEncoderFactory(settings["MLP.hidden"])
  return d3rlpy.algos.IQLConfig(
    actor_learning_rate=rate,
    critic_learning_rate=rate,
    actor_optim_factory=adam,
    critic_optim_factory=adam,
    actor_encoder_factory=network,
    critic_encoder_factory=network,
    value_encoder_factory=network,
    tau=1 - settings["IQL.polyak"],
    weight_temp=settings["IQL.inverse_temperature"],
    max_weight=settings["IQL.max_weight"],
    observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(
      mean=observations.mean(0), std=observations.std(0)
    ),
    reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(
      float(np.mean(steps["rewards"] ** 2) ** -0.5)
    ),
  ).create(device="cpu:0")


def returns(iql: d3rlpy.algos.IQL, task: str, episodes: int) -> np.ndarray:
  envs = gymnasium.make_vec(task, episodes, vectorization_mode="sync")
  observations, totals, playing = envs.reset(seed=0)[0], np.zeros(episodes), np.ones(episodes, bool)
  while playing.any():
    observations, rewards, terminated, truncated, _ = envs.step(iql.predict(observations))
    totals += rewards * playing
    playing &= ~(terminated | truncated)
  return totals


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("data", help="an .npz of the arguments of d3rlpy's MDPDataset")
  parser.add_argument("settings", type=json.loads, help="the config's, by their Gin names")
  parser.add_argument("--updates", type=int, required=True)
  parser.add_argument("--threads", type=int, default=1)
  parser.add_argument("--seed", type=int, default=0)
  parser.add_argument("--task", help="a Gymnasium id to evaluate in")
  parser.add_argument("--episodes", type=int, default=50)
  arguments = parser.parse_args()
  torch.set_num_threads(arguments.threads)
  d3rlpy.seed(arguments.seed)
  steps = dict(np.load(arguments.data))
  iql = make(steps, arguments.updates, arguments.settings)
  dataset = d3rlpy.dataset.MDPDataset(**steps)
  iql.build_with_dataset(dataset)
  # This is the loop of `fit`, without its logging.
  for update in range(arguments.updates):
    if update == WARM_UP:
      start = time.perf_counter(), time.process_time()
    iql.update(dataset.sample_transition_batch(iql.batch_size))
  timed = arguments.updates - WARM_UP
  found = {"steps_per_second": timed / (time.perf_counter() - start[0])}
  found["steps_per_cpu_second"] = timed / (time.process_time() - start[1])
  if arguments.task:
    totals = returns(iql, arguments.task, arguments.episodes)
    found |= {"return_mean": totals.mean(), "return_std": totals.std()}
  print(json.dumps(found))


if __name__ == "__main__":
  main()
