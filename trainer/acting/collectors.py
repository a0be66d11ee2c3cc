"""Collectors step a worker's environments with the policy, and return [E, T, ...] rollouts."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from trainer import config, errors
from trainer.acting import inference
from trainer.algorithm import Algorithm
from trainer.cluster.task import Task
from trainer.data import specs
from trainer.data.batch import widen
from trainer.data.specs import Arrays, Tensors
from trainer.envs.graph import InGraph
from trainer.graph import keys
from trainer.graph.carried import CarriedState
from trainer.graph.scan import scan
from trainer.learner import calls
from trainer.learner.runtime import Runtime
from trainer.rundir.actions import FlatPolicy, in_bounds
from trainer.stage import Collector, Stage, episode_spec, restore_rows, save_rows
from trainer.tally import Tally

INFO = "info"


@gin.configurable
@dataclasses.dataclass
class Acting:
  """How a policy acts in environments that run outside the graph.

  Attributes:
    overlap: step half of a worker's environments while the policy computes for the other half. It
      pays when the policy is slow, and has a GPU or a spare core. Each half has subprocesses or
      threads of its own. It changes which actions are drawn, as another seed would.
  """

  overlap: bool = False


def stage_of(
  task: Task,
  runtime: Runtime,
  environment: Any,
  seed: int,
  phase: str,
  may_abandon: Callable[[], bool] = bool,
) -> Stage:
  """While `may_abandon()` holds, its `progress` raises StopRequestedError if the run stops."""

  def progress() -> bool:
    task.report(phase)
    if task.stop_requested and may_abandon():
      raise errors.StopRequestedError
    return task.stop_requested

  return Stage(environment, seed, runtime.function, progress)


def make(
  stage: Stage, algorithm: Algorithm, runtime: Runtime, envs: range, unroll: int
) -> Collector:
  """The algorithm's own collector, or else the one that suits the environment."""
  if own := algorithm.make_collector(stage, envs, unroll):
    return own
  if not algorithm.can_act:
    raise errors.InputError(
      f"Run.algorithm: {type(algorithm).__name__} needs a `policy` or an `act` method to act."
    )
  if isinstance(stage.environment, InGraph):
    return GraphCollector(stage, algorithm, runtime, envs, unroll)
  kind = OverlappingCollector if Acting().overlap else HostCollector
  return kind(stage, algorithm, runtime, envs, unroll)


class _Stepping(Collector):
  """Steps environments with `Algorithm.act`. Its rollouts have the paths of a `Batch`."""

  def __init__(
    self, stage: Stage, algorithm: Algorithm, runtime: Runtime, envs: range, unroll: int
  ):
    self._stage, self._algorithm, self._runtime = stage, algorithm, runtime
    self._environment, self._envs, self._unroll = stage.environment, envs, unroll
    self._spec = specs.Spec(self._environment.fields)

  @property
  def step_spec(self) -> Mapping[str, tf.TensorSpec]:
    acted = inference.CompiledPolicy(self._algorithm, self._spec, self._runtime, count=1).outputs
    own = {path: tf.TensorSpec(v.shape[1:], v.dtype) for path, v in acted.items()}
    return own | episode_spec(self._spec.observation)


class HostCollector(_Stepping):
  """Alternates between a compiled policy and environments that run in Python."""

  _vector_env: Any = None

  def start(self) -> None:
    count = len(self._envs)
    self._actor = inference.CompiledPolicy(self._algorithm, self._spec, self._runtime, count)
    self._vector_env = self._environment.open(self._envs, self._stage.seed)
    self._first = np.ones(count, bool)

  def collect(self, key: np.ndarray) -> Arrays:
    *_, rollout = self.turns(key)
    return rollout

  def turns(self, key: np.ndarray, background: calls.Background | None = None) -> Iterator[Arrays]:
    """Pauses each time that the policy has been called, and in the end yields the rollout."""
    seen, acted, results, firsts = [], [], [], []
    actions = list(specs.under(self._actor.outputs, specs.ACTION))
    self._first = self._first | np.isin(self._envs, self._vector_env.reclaim(self._stage.progress))
    for time in range(self._unroll):
      self._stage.progress()  # A round may be very slow.
      seen.append(self._vector_env.observation)
      firsts.append(self._first)
      self._actor.begin(seen[-1], self._first, keys.at(key[0], int(key[1]) + time), background)
      yield {}
      outputs = self._actor.finish()
      step = self._vector_env.step({path: outputs[path] for path in actions})
      self._first = step.terminated | step.truncated
      acted.append(outputs)
      results.append(step)
    steps = _stack([step._asdict() for step in results])
    rollout = _stack(seen) | _stack(acted) | specs.flatten(steps[INFO], INFO)
    rollout |= {f"next_{path}": value for path, value in steps["next_observation"].items()}
    rollout |= {name: steps[name] for name in ("reward", "terminated", "truncated")}
    yield rollout | {"first": _stack(firsts), "weight": np.ones_like(steps["reward"])}

  def save(self) -> Arrays:
    saved = {f"environment/{name}": value for name, value in self._vector_env.save().items()}
    return saved | save_rows("acting", self._envs, {"first": self._first} | self._actor.state)

  def restore(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    if saved := specs.part(arrays, "environment"):
      lost = self._vector_env.restore(saved, self._stage.progress)
      self._first = restore_rows("acting", "first", self._envs, arrays) | np.isin(self._envs, lost)
      for path in self._actor.state:
        if (value := restore_rows("acting", path, self._envs, arrays)) is not None:
          self._actor.state[path] = value
    return self._first

  def close(self) -> None:
    if self._vector_env:
      self._vector_env.close()


class OverlappingCollector(_Stepping):
  """Two halves take turns, so that one steps while the policy computes for the other."""

  def __init__(
    self, stage: Stage, algorithm: Algorithm, runtime: Runtime, envs: range, unroll: int
  ):
    super().__init__(stage, algorithm, runtime, envs, unroll)
    middle = len(envs) // 2
    rule = "needs two environments for each worker or actor: raise num_envs"
    config.require(middle, "Acting.overlap", True, rule)
    rule = f"cannot be used, as {self._environment.name} can be open only once in a process"
    config.require(not self._environment.exclusive, "Acting.overlap", True, rule)
    parts = envs[:middle], envs[middle:]
    self._halves = [HostCollector(stage, algorithm, runtime, part, unroll) for part in parts]

  def start(self) -> None:
    self._background = None if self._runtime.eager else calls.Background()
    for half in self._halves:
      half.start()

  def collect(self, key: np.ndarray) -> Arrays:
    own_keys = key, keys.at(keys.digest(int(key[0]), "second half"), int(key[1]))
    pairs = zip(self._halves, own_keys, strict=True)
    *_, (first, second) = zip(*(half.turns(k, self._background) for half, k in pairs), strict=True)
    return {path: np.concatenate([first[path], second[path]]) for path in first}

  def save(self) -> Arrays:
    return self._halves[0].save() | self._halves[1].save()

  def restore(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([half.restore(arrays) for half in self._halves])

  def close(self) -> None:
    for half in self._halves:
      half.close()


def _stack(steps: list[Any]) -> Any:
  """T dictionaries of [E, ...] arrays -> one of [E, T, ...] arrays."""
  if isinstance(steps[0], Mapping):
    return {name: _stack([step[name] for step in steps]) for name in steps[0]}
  return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))


class GraphCollector(_Stepping):
  """Runs an in-graph environment and the policy in one loop."""

  in_graph = True

  def start(self) -> None:
    environment, algorithm = self._environment, self._algorithm
    envs, seed = self._envs, self._stage.seed
    # A step on the host checks the shapes, and names the environment if it raises.
    with environment.open(range(2), seed) as trial:
      fields = specs.under(environment.fields, specs.ACTION)
      trial.step({path: np.zeros([2, *f.shape], f.dtype) for path, f in fields.items()})
    self._policy = FlatPolicy(algorithm, self._spec)
    self._act = inference.step_function(self._policy, algorithm.records_state)
    start = environment.reset(keys.at(keys.digest(seed, "first reset"), envs.start), len(envs))
    state = specs.flatten(start, "state") | {"first": tf.ones([len(envs)], tf.bool)}
    state |= self._policy.start(len(envs))
    self._state = CarriedState(state)

  def collect(self, key: tf.Tensor) -> Tensors:
    environment, count = self._environment, len(self._envs)
    # One large draw outside the loop costs far less than a small one at every step.
    starts = environment.reset(keys.fold(key, "reset"), self._unroll * count)
    starts = {n: tf.reshape(v, [self._unroll, count, *v.shape[1:]]) for n, v in starts.items()}

    def step(time: tf.Tensor, carried: Tensors) -> tuple[Tensors, Tensors]:
      state = specs.part(carried, "state")
      observation = environment.observe(state)
      acted = self._act(carried | observation, key + tf.stack([0, time]))
      acting_state = {path: acted.pop(path) for path in self._policy.initial}
      action = in_bounds(specs.under(acted, specs.ACTION), environment.fields)
      state, reward, terminated, truncated = environment.step(state, action)
      row = observation | acted | {f"next_{p}": v for p, v in environment.observe(state).items()}
      row |= {"reward": tf.cast(reward, tf.float32), "first": carried["first"]}
      row |= {"terminated": terminated, "truncated": truncated}
      done = terminated | truncated
      state = {
        name: tf.where(widen(done, value.shape.rank), tf.gather(starts[name], time), value)
        for name, value in state.items()
      }
      return specs.flatten(state, "state") | {"first": done} | acting_state, row

    carried, rollout = scan(step, self._state.read(), self._unroll)
    self._state.assign(carried)
    rollout = {path: tf.experimental.numpy.swapaxes(value, 0, 1) for path, value in rollout.items()}
    return rollout | {"weight": tf.ones([count, self._unroll])}

  def save(self) -> Arrays:
    return save_rows("acting", self._envs, self._state.numpy())

  def restore(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    saved = {name: restore_rows("acting", name, self._envs, arrays) for name in self._state.read()}
    self._state.assign({name: value for name, value in saved.items() if value is not None})
    return self._state.numpy()["first"]

  def observe(self, rollout: Mapping[str, Any], tally: Tally) -> None:
    for path, value in rollout.items():
      returned = value.dtype.is_floating and path.startswith(("reward", "next_"))
      if returned and not np.isfinite(value).all():
        name, what = self._environment.name, path.removeprefix("next_")
        raise errors.LockstepError(f"Environment {name} failed: its {what} is not finite.")
