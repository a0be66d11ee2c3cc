"""PPO on CartPole, on Python environments and in the graph, with learning and after compilation."""

import functools
import pathlib

from tools import peers, runs
from tools.bench import Row, alternate, faster, row, training

PYTHON, IN_GRAPH, SECONDS = "gin/ppo_gym.gin", "gin/ppo_cartpole.gin", 1.5


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  ours = functools.partial(training.steps_per_second, scratch)
  with peers.warmed("sbx", "learn") as learn, peers.warmed("rejax", "ppo") as rejax:
    theirs = functools.partial(learn, SECONDS, settings=runs.settings(PYTHON))
    python, sb3, sbx, in_graph, compiled = alternate(
      repeats,
      functools.partial(ours, PYTHON, "Run.epochs = 4"),
      functools.partial(theirs, library="stable_baselines3"),
      functools.partial(theirs, library="sbx"),
      functools.partial(ours, IN_GRAPH, "Run.epochs = 6"),
      functools.partial(rejax, SECONDS, settings=runs.settings(IN_GRAPH)),
    )
  name, peer = faster({"Stable-Baselines3": sb3, "SBX": sbx})
  return [
    row(f"PPO on Python environments / {name}", python, peer, 2.5, "steps/s"),
    row("PPO in the graph / rejax", in_graph, compiled, 2.5, "steps/s"),
  ]
