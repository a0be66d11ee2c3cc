"""Batched, compiled regret matching against the same solver vectorised in NumPy."""

import functools
import pathlib
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tools.bench import Row, alternate, row
from trainer.search import equilibrium, one_step

GAMES, ITERATIONS, CANDIDATES = 512, 256, (4, 10, 50)
_LARGE = 20  # From this many actions, NumPy is faster with a matrix product for each game.


def solve_all(
  tables: np.ndarray, iterations: int, optimistic: bool = True
) -> tuple[np.ndarray, ...]:
  """The [N, 2, C] policies, [N, 2, C] action values and [N, 2] values of [N, C, C, 2] games."""
  own_first = np.ascontiguousarray(np.stack([tables[..., 0], tables[..., 1].swapaxes(1, 2)]))
  # The games are the last axis of the rest, since NumPy is slow to sum over a short one.
  policy = np.full([2, tables.shape[1], len(tables)], 1 / tables.shape[1], tables.dtype)
  policies, earnings, regrets = np.zeros([3, *policy.shape], tables.dtype)
  games_last = np.ascontiguousarray(own_first.transpose(0, 2, 3, 1))
  for weight in range(1, iterations + 1):
    if tables.shape[1] < _LARGE:
      earned = np.einsum("pabn,pbn->pan", games_last, policy[::-1])
    else:
      others = np.ascontiguousarray(policy[::-1].swapaxes(1, 2))
      earned = np.ascontiguousarray((own_first @ others[..., None])[..., 0].swapaxes(1, 2))
    regret = earned - (policy * earned).sum(axis=1, keepdims=True)
    policies += weight * policy
    earnings += weight * earned
    regrets += weight * regret
    policy = np.maximum(regrets + weight * regret if optimistic else regrets, 0)
    players, games = np.nonzero(~policy.any(axis=1))
    policy[players, regrets[players, :, games].argmax(axis=1), games] = 1
    policy /= policy.sum(axis=1, keepdims=True)
  sums = policies, earnings, (earnings - regrets)[:, 0]
  return tuple(np.moveaxis(each, -1, 0) / (iterations * (iterations + 1) / 2) for each in sums)


def _rate(solve: Callable[[], object]) -> float:
  start = time.process_time()
  solve()
  return GAMES / (time.process_time() - start)


def _measure(size: int, repeats: int) -> list[list[float]]:
  tables = np.random.default_rng(0).uniform(-1, 1, [GAMES, size, size, 1]) * [1, -1]
  tables = tables.astype(np.float32)

  @tf.function(jit_compile=True, autograph=False)
  def batched(table: tf.Tensor) -> one_step.Solution:
    mask = tf.ones([GAMES, 2, size], tf.bool)
    return equilibrium.RegretMatching(ITERATIONS).solve(one_step.from_table(table), mask)

  peer = functools.partial(solve_all, tables, ITERATIONS)
  np.testing.assert_allclose(batched(tables).values, peer()[2], atol=0.02)
  ours = functools.partial(_rate, lambda: batched(tables).policy.numpy())
  return alternate(repeats, ours, functools.partial(_rate, peer))


def rows(scratch: pathlib.Path, repeats: int) -> list[Row]:
  """Time is the CPU's, summed over threads, so more cores give neither an advantage."""
  return [
    row(f"Regret matching, {size} x {size} / NumPy", *_measure(size, repeats), None, "games/CPU s")
    for size in CANDIDATES
  ]
