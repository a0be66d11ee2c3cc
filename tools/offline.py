"""Collects mixed-quality data, and scores IQL, behaviour cloning and d3rlpy's IQL on it.

python -m tools.offline Hopper-v5 build/offline [--seed N] [--only iql]

The data is sampled from four checkpoints of one short PPO run, and is kept for later calls.
"""

import argparse
import json
import pathlib
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

import trainer
from tools import peers, runs

PPO_EPOCHS = {"HalfCheetah-v5": (1, 2, 4, 6), "Hopper-v5": (2, 4, 8, 12)}  # Of 50,000 steps each.
# With the config's short horizon, Hopper learns to dive forwards and never to hop.
PPO_SETTINGS = {"Hopper-v5": ("PPO.discount = 0.995", "gae.lambda_ = 0.95")}
COLLECTED_EPISODES = {"HalfCheetah-v5": 50, "Hopper-v5": 64}  # From each checkpoint.
SCORED_EPISODES = 50
METHODS = "data", "imitation", "iql", "d3rlpy"


def collect(task: str, folder: pathlib.Path) -> list[trainer.Dataset]:
  """A dataset from each checkpoint."""
  epochs = PPO_EPOCHS[task]
  paths = [folder / f"data/epoch{epoch}" for epoch in epochs]
  if not paths[-1].exists():
    settings = (
      f"Gym.id = {task!r}",
      f"Run.epochs = {epochs[-1]}",
      "Checkpoints.keep_epochs = 1",
      "Evaluation.episodes = 0",
      *PPO_SETTINGS.get(task, ()),
    )
    runs.train(folder / "ppo", "gin/ppo_mujoco.gin", *settings)
  for epoch, path in zip(epochs, paths, strict=True):
    if not path.exists():
      checkpoint = min(folder.glob(f"ppo/checkpoints/step-*-epoch-{epoch + 1:05d}"))
      flags = "--sample", f"--episodes={COLLECTED_EPISODES[task]}", f"--seed={100 + epoch}"
      command = [sys.executable, "-m", "trainer", "collect", checkpoint, path, *flags]
      subprocess.run(command, cwd=runs.ROOT, check=True, capture_output=True)
  return [trainer.Dataset.open(path) for path in paths]


def write_for_d3rlpy(datasets: Sequence[trainer.Dataset], path: pathlib.Path) -> str:
  episodes = [episode for dataset in datasets for episode in dataset.read_episodes()]
  names = {"observations": "observation", "actions": "action", "rewards": "reward"}
  names |= {"terminals": "terminated", "timeouts": "truncated"}
  columns = {
    name: np.concatenate([each[field][: each["steps"]] for each in episodes]).astype(np.float32)
    for name, field in names.items()
  }
  np.savez(path, allow_pickle=False, **columns)
  return str(path)


def d3rlpy(data: str, *flags: str) -> dict[str, float]:
  """Trains d3rlpy's IQL with the settings of gin/iql.gin, but for any that `flags` change."""
  settings = runs.settings("gin/iql.gin")
  updates = settings["Run.epochs"] * settings["Run.steps_per_epoch"]
  return peers.report("d3rlpy", "iql", data, json.dumps(settings), f"--updates={updates}", *flags)


def score(method: str, task: str, folder: pathlib.Path, seed: int) -> dict[str, float]:
  """The return of a method's final weights, or of the data's own episodes."""
  datasets = collect(task, folder)
  if method == "data":
    returns = [[float(e["reward"].sum()) for e in each.read_episodes()] for each in datasets]
    epochs = PPO_EPOCHS[task]
    found = {f"epoch{n}": np.mean(some) for n, some in zip(epochs, returns, strict=True)}
    found["steps"] = sum(dataset.steps for dataset in datasets)
    return found | {"return_mean": np.mean(returns), "return_std": np.std(returns)}
  if method == "d3rlpy":
    data = write_for_d3rlpy(datasets, folder / "d3rlpy.npz")
    return d3rlpy(data, f"--task={task}", f"--episodes={SCORED_EPISODES}", f"--seed={seed}")
  settings = (
    f"Records.paths = {[dataset.path for dataset in datasets]!r}",
    f"Run.seed = {seed}",
    f"Evaluation.episodes = {SCORED_EPISODES}",
    "Evaluation.every_epochs = 1000",  # Only the last.
  )
  row = runs.train(folder / f"{method}{seed}", f"gin/{method}.gin", *settings)["metrics"]
  return {name: row[f"eval/{name}"] for name in ("return_mean", "return_std")}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("task", choices=COLLECTED_EPISODES)
  parser.add_argument("out", type=pathlib.Path)
  parser.add_argument("--seed", type=int, default=0, help="Of the learners. The data is the same.")
  parser.add_argument("--only", action="append", choices=METHODS, help="Default: all.")
  arguments = parser.parse_args()
  folder = arguments.out.resolve() / arguments.task
  folder.mkdir(parents=True, exist_ok=True)
  for method in arguments.only or METHODS:
    print(method, json.dumps(score(method, arguments.task, folder, arguments.seed)), flush=True)


if __name__ == "__main__":
  main()
