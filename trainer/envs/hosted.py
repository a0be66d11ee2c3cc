"""Builds `gymnasium.Env` instances, and finds out at start-up what kind they are."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np

from trainer import config, errors
from trainer.data import specs
from trainer.data.interface import MASK_UNREAD
from trainer.envs import base, conventions, episodes, processes, separate, serving, spaces
from trainer.envs.exclusive import ExclusiveVectorEnv, SharedInstance, close_all

# Builds one instance. Its argument says whether that will be rendered.
Maker = Callable[[bool], gymnasium.Env]

# The seed of the reset at start-up. A worker sets its own, so that no two play the same episode.
probe_seed = contextvars.ContextVar("probe_seed", default=0)

_FEWER = "lower OnPolicy.num_envs or OffPolicy.num_envs"


class HostEnvironment(base.Environment):
  """An environment whose instances are `gymnasium.Env` objects."""

  def __init__(
    self,
    name: str,
    make: Maker,
    *,
    owner: str,
    source: str,
    wrappers: Sequence[Callable[..., Any]],
    info_keys: Sequence[str] = (),
    trusted: bool = False,
    exclusive: bool = False,
    built_in: Sequence[str] = (),
    subprocesses: int = 0,
    timeout_seconds: float = 600.0,
  ) -> None:
    """Builds an instance, to learn its fields and to refuse a bad setting early.

    Args:
      name: what messages call the environment.
      make: builds one instance.
      owner: the Gin name that messages give the remaining arguments, which `Gym` describes.
      source: the settings to blame if an instance cannot be built.
      trusted: without wrappers it opens any number of times, and needs no help from `Conventional`.
      built_in: the preprocessing in `make`, which an export names as not held.
      subprocesses: the owner's `processes`.
    """
    config.require(subprocesses >= 0, f"{owner}.processes", subprocesses, "cannot be negative")
    fits = timeout_seconds > 0
    config.require(fits, f"{owner}.timeout_seconds", timeout_seconds, "must be positive")
    self._subprocesses, self._timeout_seconds = subprocesses, timeout_seconds
    rule = "must be a list such as [@FrameStack()]"
    config.require(_is_list(wrappers, callable), f"{owner}.wrappers", wrappers, rule)
    fits = _is_list(info_keys, lambda key: isinstance(key, str))
    config.require(fits, f"{owner}.info_keys", info_keys, "must be a list such as ['lives']")
    self.name, self.info_keys, self.metadata = name, tuple(info_keys), {}
    self._make, self._wrappers, self._owner, self._source = make, wrappers, owner, source
    self._adapts = bool(wrappers) or not trusted
    with conventions.own_global_generators(), contextlib.ExitStack() as cleanup:
      try:
        env, info = self._start()
      except errors.LockstepError:
        if not close_all():  # The same rig may be open under other settings.
          raise
        env, info = self._start()
      cleanup.callback(env.close)
      self._why_exclusive = f"{owner}.exclusive is set." if exclusive else ""
      if not (exclusive or trusted):
        self._why_exclusive = self._try_second(env)
      self.exclusive = bool(self._why_exclusive)
      self._codec = self._read_spaces(env, info)
      if (late := self._codec.lacks_mask) and not (trusted or self.exclusive):
        self._codec = self._read_spaces(env, info := self._first_mask(env))
      found = serving.interface(env, wrappers, info, built_in)
      self.interface = dataclasses.replace(
        found, starts_unmasked=late and not self._codec.lacks_mask
      )
      self._unmasked = self._read_spaces(env, {}), serving.interface(env, wrappers, {}, built_in)
      if self.exclusive:
        self._shared = SharedInstance(self._build, env)
        cleanup.pop_all()
    self.fields, self.text = self._codec.fields, self._codec.text

  def with_text(self, fields: specs.Fields) -> Self:
    other = copy.copy(self)
    other._codec = self._codec.with_text(fields)
    other.fields = other._codec.fields
    return other

  def without_mask(self) -> Self:
    other = copy.copy(self)
    other._codec, other.interface = self._unmasked
    other._codec.lacks_mask = False  # So that a mask is passed over, and not refused.
    other.fields, other.metadata = other._codec.fields, self.metadata | {MASK_UNREAD: True}
    return other

  def make(self, render: bool = False) -> gymnasium.Env:
    """One instance without `wrappers`, for an export or a loaded agent to act in."""
    return checked(self._make(render))

  def open(self, ids: range, seed: int, *, render: bool = False) -> base.VectorEnv:
    if not self._subprocesses or len(ids) < 2:
      return self._open_here(ids, seed, render)
    self._require_room(len(ids), 1 + self._subprocesses)
    first = functools.partial(self._open_here, render=render)
    limit = processes.Timeout(f"{self._owner}.timeout_seconds", self._timeout_seconds)
    return processes.SubprocessVectorEnv(
      self, self._open_here, first, ids, seed, self._subprocesses, limit
    )

  def _open_here(self, ids: range, seed: int, render: bool = False) -> episodes.SeededVectorEnv:
    self._require_room(len(ids), 1)
    settings: dict[str, Any] = {"name": self.name, "ids": ids, "seed": seed}
    settings |= {"codec": self._codec, "info_keys": self.info_keys}
    if self.exclusive:
      return ExclusiveVectorEnv(self._shared, render, **settings)
    with contextlib.ExitStack() as cleanup:
      envs: list[gymnasium.Env] = []
      for number in ids:
        envs.append(self._build(render and not envs, episodes.episode_seed(seed, number, -1)))
        cleanup.callback(envs[-1].close)
      batch = separate.SyncVectorEnv(envs=envs, **settings)
      cleanup.pop_all()
    return batch

  def _require_room(self, count: int, room: int) -> None:
    if self.exclusive and count > room:
      raise errors.InputError(
        f"{self.name} can be open only once in a process, but {count} environments were asked of "
        f"{room} process(es). To use it, {_FEWER} to {room}. {self._why_exclusive}"
      )

  def _start(self) -> tuple[gymnasium.Env, Mapping[str, Any]]:
    """A new instance that has been reset, and its `info`."""
    env = self._build(render=False)
    try:
      first = env.reset(seed=probe_seed.get())
      if not isinstance(first, tuple) or len(first) != 2 or not isinstance(first[1], Mapping):
        raise episodes.UnfitError("reset must return (observation, info)")
    except Exception as error:
      with contextlib.suppress(Exception):
        env.close()
      cause = episodes.explain(error)
      kind = episodes.error_class(error)
      raise kind(f"{self.name} failed to reset: {cause}.") from error
    return env, first[1]

  def _try_second(self, first: gymnasium.Env) -> str:
    """Why a second instance cannot be opened beside the first; empty if it can."""
    try:
      second, _ = self._start()
    except errors.LockstepError as error:
      return f"A second instance raised {episodes.explain(error.__cause__ or error)}."
    if second.unwrapped is first.unwrapped:
      return f"{self._source} returns the same instance each time; have it make a new one."
    second.close()
    return ""

  def _read_spaces(self, env: gymnasium.Env, info: Mapping[str, Any]) -> spaces.SpaceCodec:
    try:
      return spaces.SpaceCodec(env.observation_space, env.action_space, info)
    except errors.InputError as error:
      raise errors.InputError(f"{self._source} cannot be used: {error}") from None

  def _first_mask(self, env: gymnasium.Env) -> dict[str, Any]:
    """The action mask in the `info` of one step, for an environment whose reset gives none."""
    fields = specs.under(self._codec.fields, specs.ACTION)
    (action,) = self._codec.write({p: np.zeros((1, *f.shape), f.dtype) for p, f in fields.items()})
    try:
      return {specs.ACTION_MASK: env.step(action)[4][specs.ACTION_MASK]}
    except Exception:  # Whatever is wrong will be reported in training, with its place.
      return {}

  def _build(self, render: bool, seed: int = 0) -> gymnasium.Env:
    """A wrapped instance. The seed is for what its constructor draws from global generators."""
    source = self._source
    try:
      with conventions.own_global_generators(seed):
        env = checked(self._make(render))
        for index, wrapper in enumerate(self._wrappers):
          source = f"{self._owner}.wrappers[{index}] around {self.name}"
          env = checked(wrapper(env))
      return conventions.Conventional(env) if self._adapts else env
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
      raise errors.InputError(
        f"{source} needs a module that is missing; install it or add it to PYTHONPATH. {error}"
      ) from error
    except (gymnasium.error.Error, errors.InputError) as error:
      raise errors.InputError(f"{source} cannot be used: {error}") from error
    except Exception as error:
      message = f"{source} cannot be built: {episodes.explain(error)}."
      if not isinstance(error, TypeError):
        message += f" If too many are open, {_FEWER}, and drop --workers, --actors and --evaluator."
      raise errors.InputError(message) from error


def checked(env: Any) -> gymnasium.Env:
  if not isinstance(env, gymnasium.Env):
    raise errors.InputError(f"it returned {type(env).__name__}, and must return a gymnasium.Env.")
  return env


def _is_list(value: Any, fits: Callable[[Any], bool]) -> bool:
  return isinstance(value, list | tuple) and all(map(fits, value))
