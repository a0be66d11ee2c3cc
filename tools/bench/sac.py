"""SAC on Gymnasium's Pendulum against SBX, with learning and after compilation."""

import functools
import pathlib

from tools import peers, runs
from tools.bench import Row, alternate, row, training

TASK, SECONDS = ("Run.environment = @Gym()", "Gym.id = 'Pendulum-v1'"), 1.5
# Each config, with epochs of about a second, in each of which it both acts and learns.
CASES = {
  "64-64": ("gin/sac_pendulum.gin", "Run.epochs = 4"),
  "256-256": (
    "gin/sac_pendulum.gin",
    "MLP.hidden = (256, 256)",
    "Normalization.observations = True",
    "Run.batch_size = 256",
    "Run.epochs = 4",
    "OffPolicy.num_envs = 20",
    "OffPolicy.unroll = 25",
    "OffPolicy.train_ratio = 51.2",
    "OffPolicy.updates = 100",
    "OffPolicy.calls_per_epoch = 2",
    "OffPolicy.min_steps = 500",
  ),
}


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  found = []
  with peers.warmed("sbx", "learn") as learn:
    for name, arguments in CASES.items():
      settings = runs.settings(*arguments, *TASK)
      ours, sbx = alternate(
        repeats,
        functools.partial(training.steps_per_second, scratch, *arguments, *TASK),
        functools.partial(learn, SECONDS, library="sbx", settings=settings),
      )
      found.append(row(f"SAC, {name} networks / SBX", ours, sbx, 1.5, "steps/s"))
  return found
