"""Atari games from `ale-py`, prepared as for the 100k benchmark."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gin
import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from trainer import config
from trainer.envs import hosted
from trainer.system import extras


@gin.configurable
@config.keeps_scores("processes", "timeout_seconds")
class Atari(hosted.HostEnvironment):
  """An Atari game, with its minimal action set. An observation is a single uint8 frame."""

  def __init__(
    self,
    game: str = "pong",
    size: int = 96,
    grey: bool = False,
    repeat: int = 4,
    noops: int = 30,
    sticky: float = 0.0,
    reward_sign: bool = False,
    life_flag: bool = False,
    max_steps: int = 27_000,
    wrappers: Sequence[Callable[..., Any]] = (),
    processes: int = 0,
    timeout_seconds: float = 600.0,
  ) -> None:
    """Describes the game.

    Args:
      game: a ROM's name, such as "ms_pacman".
      size: height and width of an observed frame, in pixels.
      grey: observe greyscale frames, not RGB.
      repeat: frame skip: emulator frames in a step. The last two are max-pooled.
      noops: no-op starts: the most idle frames at the start of an episode.
      sticky: sticky actions: probability of repeating the previous action at each emulator frame.
      reward_sign: reward clipping: replace each reward by its sign.
      life_flag: observe {"pixels", "life_lost"}. The game goes on after a lost life, so that
        episodes can be replayed on resume; a learner may treat the flag as an end.
      max_steps: truncate an episode after this many steps.
      wrappers: functions that each wrap the environment, such as `@FrameStack()`, innermost first.
      processes: subprocesses for each worker. They and the worker step equal parts of its
        environments.
      timeout_seconds: the longest wait for a subprocess to answer, once it has started.
    """
    for name, value in {"size": size, "repeat": repeat, "max_steps": max_steps}.items():
      config.require(value > 0, f"Atari.{name}", value, "must be positive")
    config.require(noops >= 0, "Atari.noops", noops, "cannot be negative")
    config.require(0 <= sticky < 1, "Atari.sticky", sticky, "must be from 0 to below 1")
    games = extras.need("ale_py.roms", "atari").get_all_rom_ids()
    config.require(game in games, "Atari.game", game, f"must be one of {', '.join(games)}")

    def make(render: bool) -> gymnasium.Env:
      screen = _Screen(game, size, grey, repeat, noops, sticky, life_flag)
      limited: gymnasium.Env = gymnasium.wrappers.TimeLimit(screen, max_steps)
      if reward_sign:
        return gymnasium.wrappers.TransformReward(limited, lambda reward: np.sign(float(reward)))
      return limited

    source = f"Atari.game = {game!r}"
    arguments = f"{game!r}, {size=}, {grey=}, {repeat=}, {life_flag=}"
    prepares = f"the preprocessing of trainer.envs.atari.Atari({arguments}).make()"
    super().__init__(
      f"Atari {game}",
      make,
      owner="Atari",
      source=source,
      wrappers=wrappers,
      trusted=True,
      built_in=[prepares],
      subprocesses=processes,
      timeout_seconds=timeout_seconds,
    )


class _Screen(gymnasium.Env):
  """Gymnasium's own preprocessing needs OpenCV, and ends the game at a lost life."""

  def __init__(
    self, game: str, size: int, grey: bool, repeat: int, noops: int, sticky: float, life_flag: bool
  ) -> None:
    ale_py = extras.need("ale_py", "atari")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    self._ale = ale_py.ALEInterface()
    self._ale.setFloat("repeat_action_probability", sticky)
    self._load = functools.partial(self._ale.loadROM, ale_py.roms.get_rom_path(game))
    self._load()
    self._actions, self._idle = self._ale.getMinimalActionSet(), ale_py.Action.NOOP
    self._screen = self._ale.getScreenGrayscale if grey else self._ale.getScreenRGB
    self._size, self._repeat, self._noops, self._life_flag = size, repeat, noops, life_flag
    pixels = spaces.Box(0, 255, (size, size, 1 if grey else 3), np.uint8)
    both = spaces.Dict({"life_lost": spaces.Discrete(2), "pixels": pixels})
    self.observation_space = both if life_flag else pixels
    self.action_space = spaces.Discrete(len(self._actions))

  def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
    super().reset(seed=seed)
    self._ale.setInt("random_seed", int(self.np_random.integers(2**31)))
    self._load()  # Only this applies the seed, and clears all that earlier episodes left behind.
    self._ale.reset_game()
    for _ in range(self.np_random.integers(min(1, self._noops), self._noops + 1)):
      self._ale.act(self._idle)
    return self._observe([self._screen()], life_lost=False), {}

  def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    lives, reward, screens = self._ale.lives(), 0.0, []
    for left in reversed(range(self._repeat)):
      reward += self._ale.act(self._actions[action])
      over = self._ale.game_over(with_truncation=False)
      if left < 2 or over:  # Many games draw a sprite only in every other frame.
        screens.append(self._screen())
      if over:
        break
    return self._observe(screens, self._ale.lives() < lives), reward, over, False, {}

  def render(self) -> Any:
    return self._ale.getScreenRGB()

  def _observe(self, screens: list[np.ndarray], life_lost: bool) -> Any:
    image = Image.fromarray(np.max(screens, axis=0))
    pixels = np.atleast_3d(np.asarray(image.resize((self._size, self._size), Image.Resampling.BOX)))
    return {"life_lost": int(life_lost), "pixels": pixels} if self._life_flag else pixels
