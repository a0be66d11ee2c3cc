"""Divides a batch between the calling process and subprocesses.

Actions and results pass through shared memory, so a step costs one empty message each way.
"""

import contextlib
import mmap
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing import connection
from typing import Any, NamedTuple

import numpy as np

from trainer import errors
from trainer.data import lanes, specs
from trainer.data.specs import Arrays
from trainer.envs import base, episodes, shipping
from trainer.system import host

_CLOSING_SECONDS = 5.0
_OPENING_SECONDS = 600.0
_SPIN_SECONDS = 0.001

Opener = Callable[[range, int], episodes.SeededVectorEnv]


class Timeout(NamedTuple):
  """The longest wait for a subprocess, and the setting that gave it."""

  setting: str
  seconds: float


class _SharedArrays:
  """The arrays of one subprocess's environments, laid out in a file that both sides map."""

  def __init__(self, descriptor: int, fields: specs.Fields, keys: tuple[str, ...], count: int):
    observation = specs.under(fields, specs.OBSERVATION)
    flag, number = specs.Field(dtype="bool"), specs.Field()
    groups = [
      specs.under(fields, specs.ACTION),
      observation,
      observation,
      {"reward": number, "terminated": flag, "truncated": flag},
      dict.fromkeys(keys, number),
    ]
    columns = [field for group in groups for field in group.values()]
    record = np.dtype([("", field.dtype, (count, *field.shape)) for field in columns], align=True)
    os.ftruncate(descriptor, record.itemsize)
    memory = np.frombuffer(mmap.mmap(descriptor, record.itemsize), record)
    views = (memory[name][0] for name in record.names or ())
    self.action, self.observation, self.successor, self.ends, self.info = (
      {path: next(views) for path in group} for group in groups
    )


class _Child:
  """The parent's handle on one subprocess."""

  def __init__(self, env: base.Environment, ids: range, timeout: Timeout) -> None:
    self.ids, self.timeout_seconds = ids, max(timeout.seconds, _OPENING_SECONDS)
    self._setting = timeout.setting
    self._who = f"The subprocess for environments {ids[0]} to {ids[-1]} of {env.name}"
    self._pipe, theirs = connection.Pipe()
    start = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as m; m._serve()"
    with theirs, host.memory_file() as file:
      self.buffer = _SharedArrays(file.fileno(), env.fields, env.info_keys, len(ids))
      descriptors = [theirs.fileno(), file.fileno()]
      command = [sys.executable, "-c", start, host.HOME, *map(str, [os.getpid(), *descriptors])]
      # It inherits the blocked signals, so it is safe from them until it can ignore them.
      before = signal.pthread_sigmask(signal.SIG_BLOCK, host.STOP_SIGNALS)
      try:
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
      finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    self._poll = select.poll()
    self._poll.register(self._pipe, select.POLLIN)

  def ask(self, *request: Any) -> None:
    """Sends a request; an empty one means "step". If nobody hears it, `answer` says so."""
    with contextlib.suppress(ConnectionError):
      self._pipe.send_bytes(pickle.dumps(request) if request else b"")

  def answer(self) -> Any:
    """Waits for the result of the last request, and raises it if it is an error."""
    _spin(self._poll)
    # Counting short waits, and not the clock, forgives a time when we were suspended too.
    waited, pause = 0.0, min(1.0, self.timeout_seconds)
    while not self._poll.poll(pause * 1000):
      waited += pause
      if self._process.poll() is not None:  # A process that it forked may hold the pipe open.
        raise self._death()
      if waited >= self.timeout_seconds:
        self._process.kill()
        raise errors.ProcessLostError(
          f"{self._who} gave no answer within {self._setting} = {self.timeout_seconds}."
        )
    try:
      message = self._pipe.recv_bytes()
    except (EOFError, OSError):
      raise self._death() from None
    result = pickle.loads(message) if message else None
    if isinstance(result, errors.LockstepError):
      raise result
    return result

  def hang_up(self) -> None:
    self._pipe.close()

  def reap(self) -> int:
    try:
      return self._process.wait(_CLOSING_SECONDS)
    except subprocess.TimeoutExpired:
      self._process.kill()
      return self._process.wait()

  def _death(self) -> errors.LockstepError:
    status = self.reap()
    how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
    return errors.ProcessLostError(f"{self._who} {how}.")


class SubprocessVectorEnv(base.VectorEnv):
  """Near-equal parts of a batch. The caller steps the first while subprocesses step the rest."""

  def __init__(
    self,
    env: base.Environment,
    open_part: Opener,
    open_first: Opener,
    ids: range,
    seed: int,
    processes: int,
    timeout: Timeout,
  ) -> None:
    """Opens the first part with `open_first`, and sends `open_part` to each subprocess."""
    parts = min(processes + 1, len(ids))
    spans = [lanes.share(len(ids), parts, part, part + 1) for part in range(parts)]
    self._name = env.name
    self._rows = [slice(span.start, span.stop) for span in spans]
    self._children: list[_Child] = []
    try:
      packed = shipping.pack(open_part)
    except Exception as error:
      raise errors.InputError(
        f"Environment {env.name} cannot be sent to a subprocess: {error}. Define its factory and "
        "wrappers at the top level of a module, or set Gym.processes = 0."
      ) from error
    with contextlib.ExitStack() as cleanup:
      cleanup.callback(self._dismiss)
      self._children.extend(_Child(env, ids[rows], timeout) for rows in self._rows[1:])
      self._local = cleanup.enter_context(open_first(ids[self._rows[0]], seed))
      for child in self._children:
        child.ask(packed, env.fields, env.info_keys, child.ids, seed)
      self._gather()
      for child in self._children:
        child.timeout_seconds = timeout.seconds
      self._cleanup = cleanup.pop_all()

  def step(self, action: Mapping[str, np.ndarray]) -> base.EnvStep:
    for child, rows in zip(self._children, self._rows[1:], strict=True):
      for path, array in child.buffer.action.items():
        array[:] = action[path][rows]
      child.ask()
    ours = self._local.step({path: array[self._rows[0]] for path, array in action.items()})
    self._gather()
    buffers = [child.buffer for child in self._children]
    ends = {"reward": ours.reward, "terminated": ours.terminated, "truncated": ours.truncated}
    return base.EnvStep(
      next_observation=_join(ours.next_observation, [buffer.successor for buffer in buffers]),
      info=_join(ours.info, [buffer.info for buffer in buffers]),
      **_join(ends, [buffer.ends for buffer in buffers]),
    )

  def restart(self, flags: np.ndarray) -> None:
    for child, rows in zip(self._children, self._rows[1:], strict=True):
      child.ask("restart", flags[rows])
    self._local.restart(flags[self._rows[0]])
    self._gather()

  def render(self) -> np.ndarray:
    return self._local.render()

  def save(self) -> Arrays:
    for child in self._children:
      child.ask("save")
    arrays = self._local.save()
    for child in self._children:
      arrays |= child.answer()
    return arrays

  def restore(self, arrays: Mapping[str, np.ndarray], progress: base.Progress = bool) -> list[int]:
    for child in self._children:
      numbers = set(map(str, child.ids))
      child.ask("replay", {key: arrays[key] for key in arrays if key.split("/")[0] in numbers})
    lost = self._local.replay(arrays, progress)
    episodes.warn_of_lost(self._name, lost := sum(self._gather(), lost))
    return lost

  def reclaim(self, progress: base.Progress = bool) -> list[int]:
    lost = self._local.reclaim(progress)
    self._join_observations()
    return lost

  def close(self) -> None:
    self._cleanup.close()

  def _gather(self) -> list[Any]:
    """Waits for every subprocess, and brings `observation` up to date."""
    answers = [child.answer() for child in self._children]
    self._join_observations()
    return answers

  def _join_observations(self) -> None:
    theirs = [child.buffer.observation for child in self._children]
    self.observation = _join(self._local.observation, theirs)

  def _dismiss(self) -> None:
    for child in self._children:
      child.hang_up()
    for child in self._children:
      child.reap()


def _spin(poll: Any) -> None:
  """Waits briefly without sleeping, since waking a core takes as long as many steps do."""
  deadline = time.perf_counter() + _SPIN_SECONDS
  while not poll.poll(0) and time.perf_counter() < deadline:
    os.sched_yield()


def _join(first: Arrays, rest: list[Arrays]) -> Arrays:
  return {key: np.concatenate([v, *(each[key] for each in rest)]) for key, v in first.items()}


def _serve() -> None:
  """The subprocess: opens its part, and answers requests until the parent hangs up or dies."""
  parent, pipe_descriptor, memory_descriptor = map(int, sys.argv[2:])
  # A pre-empted run needs its environments until it has saved.
  for number in host.STOP_SIGNALS:
    signal.signal(number, signal.SIG_IGN)
  signal.pthread_sigmask(signal.SIG_UNBLOCK, host.STOP_SIGNALS)
  threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
  pipe = connection.Connection(pipe_descriptor)
  with contextlib.suppress(EOFError, ConnectionError):
    packed, fields, keys, ids, seed = pickle.loads(pipe.recv_bytes())
    try:
      with _unpack(packed)(ids, seed) as envs:
        _answer(pipe, envs, _SharedArrays(memory_descriptor, fields, keys, len(ids)))
    except errors.LockstepError as error:
      pipe.send_bytes(pickle.dumps(error))


def _unpack(packed: bytes) -> Opener:
  try:
    return shipping.unpack(packed)
  except Exception as error:
    raise errors.InputError(
      f"A subprocess cannot load its environment: {episodes.explain(error)}. Put the environment "
      "in a module that can be imported, or set Gym.processes = 0."
    ) from error


def _answer(
  pipe: connection.Connection, envs: episodes.SeededVectorEnv, buffer: _SharedArrays
) -> None:
  reply, poll = b"", select.poll()
  poll.register(pipe, select.POLLIN)
  while True:
    _fill(buffer.observation, envs.observation)
    pipe.send_bytes(reply)
    _spin(poll)
    if request := pipe.recv_bytes():
      method, *arguments = pickle.loads(request)
      reply = pickle.dumps(getattr(envs, method)(*arguments))
    else:
      step, reply = envs.step(buffer.action), b""
      _fill(buffer.successor, step.next_observation)
      _fill(buffer.ends, step._asdict())
      _fill(buffer.info, step.info)


def _fill(targets: Arrays, sources: Mapping[str, Any]) -> None:
  for key, target in targets.items():
    target[:] = sources[key]


def _end_with(parent: int) -> None:
  """Ends this process once its parent is gone, even in the middle of a step."""
  while os.getppid() == parent:
    time.sleep(0.5)
  os._exit(errors.EXIT_FAILED)
