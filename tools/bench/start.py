"""From the command to a solved CartPole, on a machine's first run and on its second."""

import pathlib

from tools import peers, runs
from tools.bench import Row, row, training
from trainer.system import compile_cache

SOLVED = "eval/return_mean", 475


def ours(scratch: pathlib.Path, cache: pathlib.Path, seed: int) -> float:
  command = runs.command(training.new_folder(scratch), "gin/ppo_cartpole.gin", f"Run.seed = {seed}")
  return training.successes_a_minute(command, *SOLVED, {compile_cache.VARIABLE: str(cache)})


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  first, second, peer = [], [], []
  for seed in range(repeats):
    first.append(ours(scratch, cache := training.new_folder(scratch), seed))
    peer.append(training.successes_a_minute(peers.command("sb3", "solve", str(seed)), *SOLVED))
    second.append(ours(scratch, cache, seed + repeats))
  return [
    row("Solving CartPole, second run / Stable-Baselines3", second, peer, 1.2, "a minute"),
    row("Solving CartPole, first run / Stable-Baselines3", first, peer, 0.85, "a minute"),
  ]
