"""PPO on Pong from pixels against Stable-Baselines3, with learning and after compilation."""

import functools
import pathlib

from tools import peers, runs
from tools.bench import Row, alternate, row, training

# Its settings are also those of RL Baselines3 Zoo for Atari.
CONFIG, BRIEF = "gin/ppo_atari.gin", ("Run.epochs = 3", "OnPolicy.rounds_per_epoch = 1")


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  with peers.warmed("sbx", "learn", serial_too=False) as learn:
    ours, sb3 = alternate(
      repeats,
      functools.partial(training.steps_per_second, scratch, CONFIG, *BRIEF),
      functools.partial(learn, 5, library="stable_baselines3", settings=runs.settings(CONFIG)),
    )
  return [row("PPO on Pong / Stable-Baselines3", ours, sb3, 1.2, "steps/s")]
