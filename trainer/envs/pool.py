"""EnvPool's tasks, which a pool of C++ threads steps as one batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import gymnasium
import numpy as np

from trainer import config, errors
from trainer.data.specs import Arrays
from trainer.envs import base, episodes, hosted, spaces
from trainer.system import extras, host

# Makes a pool from a seed for each environment, and whether it will be rendered.
PoolMaker = Callable[[list[int], bool], Any]

_NOT_KWARGS = {
  "num_envs": "set OnPolicy.num_envs or OffPolicy.num_envs",
  "batch_size": "all environments step together, so that runs repeat",
  "seed": "set Run.seed",
  "env_seed": "set Run.seed",
  "num_threads": "set EnvPool.threads",
  "episodic_life": "each episode must start a new game, so that it can be replayed on resume",
}


@gin.configurable
@config.keeps_scores("threads", "info_keys")
class EnvPool(hosted.HostEnvironment):
  """A task of EnvPool (Weng et al. 2022), such as an Atari game or a MuJoCo robot."""

  def __init__(
    self,
    id: str = "HalfCheetah-v5",
    kwargs: Mapping[str, Any] | None = None,
    info_keys: Sequence[str] = (),
    threads: int | None = None,
  ) -> None:
    """Describes the task.

    Args:
      id: one of `envpool.list_all_envs()`, such as "Pong-v5".
      kwargs: keyword arguments for `envpool.make`, such as `{"reward_clip": True}`.
      info_keys: keys of `info` to log as metrics.
      threads: threads that step each worker's environments; None for one on each of its cores.
    """
    rule = "must be a dictionary such as {'max_episode_steps': 100}"
    config.require(isinstance(kwargs, Mapping | None), "EnvPool.kwargs", kwargs, rule)
    for name in sorted(_NOT_KWARGS.keys() & (kwargs or {}).keys()):
      raise errors.InputError(f"EnvPool.kwargs cannot have {name!r}: {_NOT_KWARGS[name]}.")
    config.require(threads is None or threads > 0, "EnvPool.threads", threads, "must be positive")
    known = id in extras.need("envpool", "envpool").list_all_envs()
    config.require(known, "EnvPool.id", id, "must be one of envpool.list_all_envs()")
    self._make_pool = functools.partial(_make_pool, id, dict(kwargs or {}), threads)
    super().__init__(
      f"EnvPool {id}",
      functools.partial(_PoolOfOne, self._make_pool),
      owner="EnvPool",
      source=f"EnvPool.id = {id!r}" + (f" with EnvPool.kwargs = {kwargs!r}" if kwargs else ""),
      wrappers=(),
      info_keys=info_keys,
      trusted=True,
    )

  def open(self, ids: range, seed: int, *, render: bool = False) -> base.VectorEnv:
    seeds = [episodes.episode_seed(seed, number, 0) for number in ids]
    make = functools.partial(self._make_pool, seeds, render)
    return PoolVectorEnv(self.name, make, self._codec, self.info_keys, ids, seed)


class PoolVectorEnv(episodes.SeededVectorEnv):
  """One pool for a batch.

  A pool cannot be seeded again or saved. So an environment comes to its n-th episode by being reset
  n times, which repeats if only resets draw random numbers.
  """

  def __init__(
    self,
    name: str,
    make: Callable[[], Any],
    codec: spaces.SpaceCodec,
    info_keys: Sequence[str],
    ids: range,
    seed: int,
  ) -> None:
    self._make, self._codec, self._info_keys = make, codec, info_keys
    self._pool, self._resets = make(), np.zeros(len(ids), np.int64)
    self._progress: base.Progress = bool
    super().__init__(name, codec.fields, ids, seed)

  def render(self) -> np.ndarray:
    try:
      return self._pool.render()[0]
    except Exception as error:
      raise self._failure(0, f"it could not be rendered: {episodes.explain(error)}") from error

  def replay(self, arrays: Mapping[str, np.ndarray], progress: base.Progress = bool) -> list[int]:
    self._pool, self._resets, self._progress = self._make(), 0 * self._resets, progress
    try:
      return super().replay(arrays, progress)
    finally:
      self._progress = bool

  def close(self) -> None:
    self._pool = None  # That ends its threads.

  def _reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Arrays:
    for index in indices:
      for _ in range(self._resets[index], self._episodes[index]):
        self._progress()
        self._pool.reset(np.array([index], np.int32))
      self._resets[index] = self._episodes[index] + 1
    return self._read(indices, self._pool.reset(np.array(indices, np.int32))[0])

  def _step(self, indices: Sequence[int], action: Mapping[str, np.ndarray]) -> episodes.Outcome:
    results = self._pool.step(np.array(self._codec.write(action)), np.array(indices, np.int32))
    observation, reward, terminated, truncated, info = results
    observation = self._read(indices, observation, reward)
    absent = np.full(len(indices), np.nan)
    chosen = {key: np.array(info.get(key, absent), np.float32) for key in self._info_keys}
    for key, values in chosen.items():
      config.require(values.ndim == 1, "EnvPool.info_keys", key, "may name only single numbers")
    return observation, reward.astype(np.float32), terminated.copy(), truncated.copy(), chosen

  def _take_snapshot(self, index: int) -> None:
    return None

  def _restore_snapshot(self, index: int, snapshot: bytes) -> bool:
    return False

  def _read(self, indices: Sequence[int], observation: Any, reward: Any = ()) -> Arrays:
    """A pool's [N, ...] observation by path, once it and any reward have been checked."""
    if isinstance(observation, Mapping):
      observation = [_row(observation, row) for row in range(len(indices))]
    try:
      episodes.check_finite("reward", reward)
      return self._codec.read(observation, ())
    except episodes.UnfitError as error:
      raise self._failure(None if error.row is None else indices[error.row], error) from error


class _PoolOfOne(gymnasium.Env):
  """For reading the spaces, and for an agent to act in. A seed makes a new pool."""

  def __init__(self, make: PoolMaker, render: bool) -> None:
    self._make, self._render = make, render
    self._pool = make([0], render)
    if self._pool.config["max_num_players"] > 1 or self._pool.action_space.shape is None:
      raise errors.InputError("it must have one player, whose action is one array.")
    self.observation_space = self._pool.observation_space
    self.action_space = self._pool.action_space

  def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
    if seed is not None:
      self._pool = self._make([seed], self._render)
    return _row(self._pool.reset()[0], 0), {}

  def step(self, action: Any) -> tuple[Any, ...]:
    return tuple(_row(batch, 0) for batch in self._pool.step(np.array([action])))

  def render(self) -> Any:
    return self._pool.render()[0]


def _make_pool(
  id: str, kwargs: dict[str, Any], threads: int | None, seeds: list[int], render: bool
) -> Any:
  settings = {"num_envs": len(seeds), "num_threads": min(len(seeds), threads or host.cores())}
  drawing = {"render_mode": "rgb_array"} if render else {}
  envpool = extras.need("envpool", "envpool")
  pool = envpool.make_gymnasium(id, env_seed=seeds, **settings, **kwargs | drawing)
  if render and "noop_max" not in pool.config:  # Without OpenGL, MuJoCo would end the process.
    raise errors.InputError(
      f"EnvPool.id = {id!r} records no video, as it is not an Atari game. Set "
      "Evaluation.environment = @Gym() and its Gym.id, or Evaluation.video_frames = 0."
    )
  return pool


def _row(batch: Any, row: int) -> Any:
  if isinstance(batch, Mapping):
    return {key: _row(part, row) for key, part in batch.items()}
  return batch[row]
