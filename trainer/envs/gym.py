"""Any Gymnasium environment, by id or from a factory."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import gymnasium

from trainer import config, errors
from trainer.envs import hosted

_DEFAULT_ID = "CartPole-v1"


@gin.configurable(denylist=["recorded_kwargs"])
@config.keeps_scores("processes", "timeout_seconds", "exclusive", "info_keys")
class Gym(hosted.HostEnvironment):
  """A Gymnasium environment."""

  def __init__(
    self,
    id: str = _DEFAULT_ID,
    kwargs: Mapping[str, Any] | None = None,
    factory: Callable[..., gymnasium.Env] | None = None,
    wrappers: Sequence[Callable[..., Any]] = (),
    info_keys: Sequence[str] = (),
    processes: int = 0,
    timeout_seconds: float = 600.0,
    exclusive: bool = False,
    recorded_kwargs: Mapping[str, Any] | None = None,
  ) -> None:
    """Describes the environment.

    Args:
      id: a registered Gymnasium id, or "module:Name-v0" to import the module that registers it.
      kwargs: keyword arguments for `gymnasium.make`, or for `Gym.factory`.
      factory: in place of `Gym.id`, a function or class that returns one `gymnasium.Env`. For
        videos it needs a `render_mode` parameter.
      wrappers: functions that each wrap the environment, such as `@FrameStack()`, innermost first.
      info_keys: keys of `info` to log as metrics; "a/b" stands for `info["a"]["b"]`.
      processes: subprocesses for each worker. They and the worker step equal parts of its
        environments.
      timeout_seconds: the longest wait for a subprocess to answer, once it has started.
      exclusive: never open a second instance of the environment in a process, as for a real robot.
        If False, that is assumed only when opening a second one raises an error.
      recorded_kwargs: those that a dataset was collected with. `kwargs` take precedence.
    """
    config.require(isinstance(id, str), "Gym.id", id, "must be text such as 'CartPole-v1'")
    rule = "must be a dictionary such as {'max_episode_steps': 100}"
    config.require(isinstance(kwargs, Mapping | None), "Gym.kwargs", kwargs, rule)
    if factory is not None and id != _DEFAULT_ID:
      raise errors.InputError(f"Gym.factory and Gym.id = {id!r} are both set. Remove one.")
    kwargs = {**(recorded_kwargs or {}), **(kwargs or {})}
    registered = _Registered(id, kwargs)
    make: hosted.Maker = registered
    name, source = id, f"Gym.id = {id!r}"
    if factory is not None:
      name = factory_name("Gym.factory", factory)
      make, source = functools.partial(_from_factory, factory, kwargs), f"Gym.factory = @{name}"
    super().__init__(
      name,
      make,
      owner="Gym",
      source=source + (f" with Gym.kwargs = {kwargs!r}" if kwargs else ""),
      wrappers=wrappers,
      info_keys=info_keys,
      trusted=factory is None and _is_builtin(id),
      exclusive=exclusive,
      subprocesses=processes,
      timeout_seconds=timeout_seconds,
    )
    if registered.spec and not kwargs and not wrappers and registered.stands_alone:
      self.metadata = {"gym_id": id}


def _is_builtin(id: str) -> bool:
  return id in gymnasium.registry and str(gymnasium.spec(id).entry_point).startswith("gymnasium.")


class _Registered:
  """Builds instances from an id. It keeps its spec, for processes that lack the registry."""

  def __init__(self, id: str, kwargs: dict[str, Any]) -> None:
    self._id, self._kwargs = id, kwargs
    self.spec: Any = None
    self.stands_alone = False  # Whether a new process would know the id.

  def __call__(self, render: bool) -> gymnasium.Env:
    kwargs = {"disable_env_checker": True} | self._kwargs
    if render:
      kwargs["render_mode"] = "rgb_array"
    try:
      env: Any = gymnasium.make(self.spec or self._id, **kwargs)
    except gymnasium.error.UnregisteredEnv as error:
      hint = "If a package registers it, write the id as 'module:Name-v0'."
      raise errors.InputError(f"{error} {hint}") from error
    if self.spec is None:
      spec = gymnasium.spec(env.unwrapped.spec.id)
      entry: Any = spec.entry_point
      entry = entry if callable(entry) else gymnasium.envs.registration.load_env_creator(entry)
      self.stands_alone = ":" in self._id or _is_builtin(spec.id)
      # We always reset before stepping, so enforcing that order would only cost time.
      self.spec = dataclasses.replace(spec, entry_point=entry, order_enforce=False)
    return env


def factory_name(setting: str, factory: Any) -> str:
  """What messages call a factory, which must be callable."""
  rule = "must be a function or class, written as @name with no brackets"
  config.require(callable(factory), setting, factory, rule)
  return getattr(factory, "__name__", type(factory).__name__)


def _from_factory(factory: Callable[..., Any], kwargs: dict[str, Any], render: bool) -> Any:
  # A class that `gin.external_configurable` wrapped shows its parameters only on `__init__`.
  described = inspect.getattr_static(factory, "__init__") if isinstance(factory, type) else factory
  if render and "render_mode" in inspect.signature(described).parameters:
    kwargs = kwargs | {"render_mode": "rgb_array"}
  env = hosted.checked(factory(**kwargs))
  if render and env.render_mode != "rgb_array":
    raise errors.InputError(
      "to be rendered, it must take render_mode and pass it to the environment."
    )
  return env
