"""A small memory task with Dict observations: `Gym.id = "trainer.envs.recall:Recall-v0"`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Recall(gymnasium.Env):
  """Shows one of `cues` symbols at the first step, and asks for it `delay` steps later.

  The observation's "cue" is the symbol, one-hot, and all zeros after the first step; "clock" rises
  from 0 to 1, when the answer is due. Only that last action counts, and earns 1 if it names the
  symbol. So the best return is 1, and without memory it is 1 / `cues` on average.
  """

  def __init__(self, cues: int = 4, delay: int = 3) -> None:
    if cues < 2 or delay < 1:
      raise ValueError(f"it needs cues >= 2 and delay >= 1, not {cues} and {delay}")
    self.observation_space = spaces.Dict(
      {"clock": spaces.Box(0.0, 1.0, (1,)), "cue": spaces.Box(0.0, 1.0, (cues,))}
    )
    self.action_space = spaces.Discrete(cues)
    self._cues, self._delay = cues, delay
    self._cue = self._time = 0

  def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
    super().reset(seed=seed)
    self._cue, self._time = int(self.np_random.integers(self._cues)), 0
    return self._observe(), {}

  def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    if self._time == self._delay:
      correct = float(action == self._cue)
      return self._observe(), correct, True, False, {"correct": correct}
    self._time += 1
    return self._observe(), 0.0, False, False, {}

  def _observe(self) -> dict[str, np.ndarray]:
    cue = np.zeros(self._cues, np.float32)
    cue[self._cue] = self._time == 0
    return {"clock": np.array([self._time / self._delay], np.float32), "cue": cue}


gymnasium.register("Recall-v0", entry_point=f"{__name__}:Recall")
