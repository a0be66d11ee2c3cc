"""The peer's side of `peers.warmed`. It runs in the peer's environment."""

import json
import sys
import time
from collections.abc import Callable

# Does some work, and returns how many steps that was.
Work = Callable[[], int]


def serve(prepare: Callable[..., Work]) -> None:
  """For each line of JSON on standard input, prints the steps per second of some work.

  A line has the least `seconds` to go on for, and the arguments of `prepare`.
  """
  warm: dict[str, Work] = {}
  for line in sys.stdin:
    arguments = json.loads(line)
    seconds = arguments.pop("seconds")
    if line not in warm:
      warm[line] = prepare(**arguments)
      warm[line]()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
      steps += warm[line]()
    print("\nsteps_per_second", steps / (time.perf_counter() - start), flush=True)
