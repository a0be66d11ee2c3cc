"""From the command to a return of 3,000 on EnvPool's HalfCheetah, against SBX's PPO."""

import json
import pathlib

from tools import peers, runs
from tools.bench import Row, row, training

SETTINGS = (
  "gin/ppo_mujoco.gin",
  "Run.environment = @EnvPool()",
  "EnvPool.id = 'HalfCheetah-v5'",
  "Evaluation.episodes = 0",
)
GOAL = "train/return_mean", 3000


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  ours, sbx = [], []
  for seed in range(repeats):
    arguments = *SETTINGS, f"Run.seed = {seed}"
    command = runs.command(training.new_folder(scratch), *arguments)
    ours.append(training.successes_a_minute(command, *GOAL))
    command = peers.command("sbx", "return", json.dumps(runs.settings(*arguments)))
    sbx.append(training.successes_a_minute(command, *GOAL))
  return [row("HalfCheetah to a return of 3,000 / SBX", ours, sbx, 2, "a minute")]
