"""Gumbel search against mctx's, with the same model and weights."""

import functools
import pathlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tools import peers
from tools.bench import Row, alternate, row
from trainer.learner.runtime import Runtime
from trainer.search import tree

WIDTH, ACTIONS, SECONDS = 128, 6, 1.0
CASES = [(8, 16), (8, 32), (256, 16), (256, 32)]  # The batch, and simulations.


def make_weights() -> dict[str, np.ndarray]:
  random = np.random.default_rng(0)
  shapes = {"first": WIDTH, "second": WIDTH, "heads": ACTIONS + 2}
  weights = {name: random.normal(0, (2 / WIDTH) ** 0.5, [WIDTH, n]) for name, n in shapes.items()}
  weights["actions"] = random.normal(0, 0.5, [ACTIONS, WIDTH])
  weights["states"] = np.tanh(random.normal(size=[256, WIDTH]))
  return {name: value.astype(np.float32) for name, value in weights.items()}


class Model:
  """Two dense layers from a state and an action to the next, and linear heads."""

  def __init__(self, weights: dict[str, np.ndarray]):
    self._weights = {name: tf.Variable(v) for name, v in weights.items() if name != "states"}

  def predict(self, state: tf.Tensor) -> tree.Transition:
    outputs = state @ self._weights["heads"]
    return tree.Transition(tree.Node(state, outputs[:, -2], outputs[:, :-2]), outputs[:, -1], 0.997)

  def step(self, state: tf.Tensor, action: tf.Tensor, simulation: Any) -> tree.Transition:
    hidden = state @ self._weights["first"] + tf.gather(self._weights["actions"], action)
    return self.predict(tf.tanh(tf.nn.relu(hidden) @ self._weights["second"]))

  def search(self, simulations: int, state: tf.Tensor, key: Any) -> dict[str, tf.Tensor]:
    """With the settings that are mctx's defaults."""
    rule = tree.GumbelSearch(simulations, considered=16, normalize="node", min_range=1e-8)
    found = tree.search(self.predict(state).node, self.step, rule, key)
    return {"action": found.action, "policy": found.policy}


def compiled(fn: Callable[..., Any], simulations: int, state: np.ndarray) -> Callable[[], Any]:
  """Called as acting calls it, from NumPy arrays to NumPy arrays."""
  signature = [tf.TensorSpec(state.shape), tf.TensorSpec([2], tf.int32)]
  function = Runtime().lean_function(functools.partial(fn, simulations), signature)[0]
  arrays = [state, np.zeros(2, np.int32)]

  def call() -> Any:
    return {name: value._numpy() for name, value in function(arrays).items()}

  call()
  return call


def per_second(call: Callable[[], Any], work: int) -> float:
  now = time.perf_counter
  start, calls = now(), 0
  while now() - start < SECONDS:
    call()
    calls += 1
  return calls * work / (now() - start)


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  weights, found = make_weights(), []
  model = Model(weights)
  with peers.warmed("mctx", "search") as mctx:
    for batch, simulations in CASES:
      states, path = weights["states"][:batch], scratch / f"{batch}-{simulations}.npz"
      policy = model.search(simulations, tf.constant(states), None)["policy"]
      np.savez(path, **weights | {"states": states, "policy": policy})
      call = compiled(model.search, simulations, states)
      ours, theirs = alternate(
        repeats,
        functools.partial(per_second, call, batch * simulations),
        functools.partial(mctx, SECONDS, case=str(path), simulations=simulations),
      )
      name = f"Gumbel search, batch {batch}, {simulations} simulations / mctx"
      found.append(row(name, ours, theirs, 1.5, "simulations/s"))
  return found
