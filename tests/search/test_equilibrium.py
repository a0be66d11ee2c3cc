"""Regret matching, piKL, joint search and double oracle, on games given as tables."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tools.bench.regret_matching import solve_all
from trainer.errors import InputError
from trainer.search.double_oracle import DoubleOracle
from trainer.search.equilibrium import PiKL, RegretMatching
from trainer.search.joint_search import JointAnchor, JointSearch
from trainer.search.one_step import OneStep, from_table

KEY = tf.constant([3, 4])
BIASED = np.array([[0, -0.5, 1], [0.5, 0, -0.1], [-1, 0.1, 0]], np.float32)
ANCHOR = np.array([0.5, 0.3, 0.2], np.float32)


def compiled(fn, jit=True):
  found = tf.function(fn, jit_compile=jit, autograph=False)()
  return tf.nest.map_structure(np.asarray, found)


def zero_sum(matrix):
  return np.stack([matrix, -matrix], axis=-1).astype(np.float32)


def solve(solver, table, anchor=None, jit=True):
  """The solution of one game, without the batch's axis."""
  mask = tf.ones([1, table.shape[-1], len(table)], tf.bool)
  log_anchor = None if anchor is None else tf.broadcast_to(np.log(anchor), mask.shape)
  found = compiled(
    lambda: solver.solve(from_table(tf.constant(table[None])), mask, log_anchor), jit
  )
  return tf.nest.map_structure(lambda x: x[0], found)


def game_of(table, games=1, slots=None):
  """Copies of a game whose actions are single numbers, with the first `slots` as candidates."""
  shape = [games, table.shape[-1], slots or len(table)]

  def payoffs(joint, seats):
    return tf.gather_nd(table, tf.concat([joint[..., 0], seats[..., None]], axis=-1))

  actions = tf.broadcast_to(tf.range(shape[2]), shape)[..., None]
  return OneStep(payoffs, actions, tf.ones(shape, tf.bool))


def nash_conv(matrix, policy):
  return (matrix @ policy[1]).max() - (policy[0] @ matrix).min()


@pytest.mark.parametrize("iterations, wanted, jit", [(256, 0.012, False), (1024, 0.0024, True)])
def test_biased_rock_paper_scissors(iterations, wanted, jit):
  found = solve(RegretMatching(iterations), zero_sum(BIASED), jit=jit)
  assert nash_conv(BIASED, found.policy) <= wanted
  np.testing.assert_allclose(found.policy, [[1 / 16, 10 / 16, 5 / 16]] * 2, atol=0.03)


@pytest.mark.parametrize("optimistic", [False, True])
def test_regret_matching_agrees_with_running_sums_in_numpy(optimistic):
  table = np.random.default_rng(0).normal(size=[5, 5, 2]).astype(np.float32) - 3
  found = solve(RegretMatching(12, optimistic), table, jit=optimistic)
  for ours, theirs in zip(found, solve_all(table[None], 12, optimistic), strict=False):
    np.testing.assert_allclose(ours, theirs[0], atol=1e-4)


@pytest.mark.parametrize("solver, jit", [(RegretMatching(8), True), (PiKL(8, (0.1, 1.0)), False)])
def test_tables_too_large_for_the_cache_are_solved_in_groups_to_the_same_end(solver, jit):
  random = np.random.default_rng(0)
  table = from_table(tf.constant(random.normal(size=[67, 40, 40, 2]), tf.float32))
  mask = tf.constant(random.random([67, 2, 40]) < 0.8)
  anchor = tf.constant(random.normal(size=mask.shape), tf.float32)
  grouped = compiled(lambda: solver.solve(table, mask, anchor), jit)
  whole = solver.solve(table.__call__, mask, anchor)
  for ours, theirs in zip(grouped[:4], whole, strict=False):
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.parametrize("solver", [RegretMatching(30), PiKL(30, (0.0, 0.5))])
def test_empty_slots_change_nothing_even_if_all_payoffs_are_negative(solver):
  table = zero_sum(BIASED) - 5
  padded = np.pad(table, [(0, 1), (0, 1), (0, 0)], constant_values=100)[None]
  mask = tf.constant([[[True] * 3 + [False]] * 2])
  log_anchor = tf.where(mask, 0.0, np.nan)
  found = compiled(lambda: solver.solve(from_table(tf.constant(padded)), mask, log_anchor), False)
  wanted = solve(solver, table, jit=False)
  np.testing.assert_allclose(found.policy[0], np.pad(wanted.policy, [(0, 0), (0, 1)]), atol=1e-3)
  assert not found.action_values[..., 3].any()


@pytest.mark.parametrize(
  "lambda_, wanted, jit",
  [
    (1, [0.4821, 0.3863, 0.1316], False),
    (0.1, [0.1249, 0.7025, 0.1726], True),
    (1e3, ANCHOR, False),
  ],
)
def test_pikl_finds_its_fixed_point(lambda_, wanted, jit):
  found = solve(PiKL(2048, (lambda_,)), zero_sum(BIASED), ANCHOR, jit)
  np.testing.assert_allclose(found.policy, [wanted] * 2, atol=0.002)


def test_pikl_follows_its_formula_from_the_first_iteration():
  policy, seen = np.full(3, 1 / 3), []
  for count in range(1, 7):  # The game is symmetric, so one player's view serves both.
    earned = (BIASED + np.array([0.3, 0, 0])) @ policy
    seen.append([*policy, *earned, policy @ earned])
    weights = np.arange(1, count + 1) / count
    means = np.average(seen, axis=0, weights=weights)
    spread = np.sqrt(np.average((np.array(seen)[:, 6] - means[6]) ** 2, weights=weights))
    eta = 10 / (3 * (spread + 1e-6) * np.sqrt(weights.sum()))
    policy = np.exp((means[3:6] + 0.1 * np.log(ANCHOR)) / (0.1 + 1 / (eta * weights.sum())))
    policy /= policy.sum()
  matrix = (BIASED + np.array([0.3, 0, 0])).astype(np.float32)
  found = solve(PiKL(6), np.stack([matrix, matrix.T], axis=-1), ANCHOR, jit=False)
  ours = [*found.policy[1], *found.action_values[1], found.values[1]]
  np.testing.assert_allclose(ours, means, atol=1e-5)


def test_dil_pikl_models_a_mixture_and_plays_its_own_lambda():
  found = solve(PiKL(2048, (0.1, 1.0), own_lambda=0.3), zero_sum(BIASED), ANCHOR)

  def response(lambda_):
    odds = ANCHOR * np.exp(BIASED @ found.policy[1] / lambda_)
    return odds / odds.sum()

  np.testing.assert_allclose(found.policy[0], (response(0.1) + response(1.0)) / 2, atol=0.003)
  np.testing.assert_allclose(found.play[0], response(0.3), atol=0.003)


def test_tables_callbacks_and_samples_agree_for_three_players():
  random = np.random.default_rng(1)
  table = random.normal(size=[3, 3, 3, 3]).astype(np.float32)
  a, b, c = policy = random.dirichlet([1] * 3, size=3).astype(np.float32)
  wanted = [
    np.einsum("ijk,j,k->i", table[..., 0], b, c),
    np.einsum("ijk,i,k->j", table[..., 1], a, c),
    np.einsum("ijk,i,j->k", table[..., 2], a, b),
  ]
  for evaluate in from_table(tf.constant(table[None])), game_of(table).exact():
    np.testing.assert_allclose(evaluate(tf.constant(policy[None]), 0)[0], wanted, atol=1e-5)
  sampled = game_of(table, 4000).sampled(KEY, 2)(tf.tile(policy[None], [4000, 1, 1]), 1)
  np.testing.assert_allclose(np.mean(sampled, axis=0), wanted, atol=0.06)


def test_sampled_regret_matching_nears_the_equilibrium():
  game, solver = game_of(zero_sum(BIASED), 32), RegretMatching(2048)
  found = compiled(lambda: solver.solve(game.sampled(KEY, 2048), game.mask))
  assert np.mean([nash_conv(BIASED, policy) for policy in found.policy]) < 0.05


@pytest.mark.parametrize("jit", [False, True])
def test_joint_search_keeps_the_correlation_of_its_anchor(jit):
  table = np.array([[[1, 0], [0, 0]], [[0, 0.5], [0, 1]]], np.float32)
  together = np.array([[0.4, 0.1], [0.2, 0.3]], np.float32)
  marginals = np.stack([together.sum(axis=1), together.sum(axis=0)])
  pairs = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [4, 1, 2, 3], axis=0).astype(np.int32)
  anchor = JointAnchor(
    lambda key, count: tf.tile(pairs[None, ..., None], [40, 1, 1, 1]),
    lambda joint: tf.gather_nd(np.log(together), joint[..., 0]),
    tf.tile(np.log(marginals)[None], [40, 1, 1]),
  )
  solver = JointSearch(lambda_=0.5, eta=4, samples=10, draws=300, keep=5)
  found = compiled(lambda: solver(game_of(table, 40), anchor, KEY), jit)

  earned = np.array([[0.6, 0], [0.25, 0.5]])  # The second player meets each row half the time.
  responses = np.exp((earned + 0.5 * np.log(marginals)) / 0.75)
  wanted = np.outer(*responses) * (together / np.outer(*marginals)) ** (0.5 / 0.75)
  wanted /= wanted.sum()
  weights = np.zeros([2, 2])
  np.add.at(weights, (found.joint[..., 0, 0], found.joint[..., 1, 0]), found.joint_weights / 40)
  np.testing.assert_allclose(found.action_values[0], earned, atol=1e-6)
  np.testing.assert_allclose(weights, wanted, atol=0.015)
  np.testing.assert_allclose(found.policy.mean(0), [wanted.sum(1), wanted.sum(0)], atol=0.015)
  np.testing.assert_allclose(found.values.mean(0), np.tensordot(wanted, table), atol=0.015)
  assert not found.joint_weights[:, 4].any()  # There are only four distinct joint actions.


def grow(table, oracle, active=(True,), iterations=64, jit=False):
  """Runs double oracle from each player's first action, with all of them as the pool."""
  games, solver = len(active), RegretMatching(iterations)
  pool = tf.broadcast_to(tf.range(len(table))[:, None], [games, len(table), 1])

  def run():
    start = game_of(table, games, slots=1)
    game, found = oracle(
      start, lambda game, key: solver(game, None, key), lambda *_: pool, tf.constant(active), KEY
    )
    return game.actions[..., 0], game.mask, found.policy

  return compiled(run, jit)


def test_double_oracle_solves_blotto_from_one_candidate():
  splits = np.array([s for s in itertools.product(range(6), repeat=3) if sum(s) == 5])
  matrix = np.sign(np.sign(splits[:, None] - splits).sum(axis=-1))
  actions, mask, policy = grow(zero_sum(matrix), DoubleOracle(20), (True, False), 2048, jit=True)
  whole = np.einsum("npc,npca->npa", policy, np.eye(len(splits))[actions])
  assert nash_conv(matrix, whole[0]) < 0.02 and nash_conv(matrix, whole[1]) == 2
  assert (mask[0].sum(axis=-1) < len(splits)).all() and mask[1].sum() == 2


@pytest.mark.parametrize(
  "settings, added",
  [
    ({}, 1),
    ({"min_gain": 0.6}, 0),
    ({"min_relative_gain": 0.3}, 0),
    ({"min_relative_gain": 0.2}, 1),
  ],
)
def test_double_oracle_adds_only_what_gains_enough(settings, added):
  own = np.array([-2, -1.5], np.float32)  # A gain of 0.5, or a quarter, whatever the others do.
  table = np.stack(np.meshgrid(own, own, own, indexing="ij"), axis=-1)
  _, mask, _ = grow(table, DoubleOracle(2, samples=2, **settings))
  assert (mask.sum(axis=-1) == 1 + added).all()


def test_double_oracle_can_shuffle_who_goes_first():
  chicken = np.array([[[0, 0], [0, 1]], [[1, 0], [-1, -1]]], np.float32)  # Only one will dare.
  first = {
    shuffle: grow(chicken, DoubleOracle(1, shuffle=shuffle), (True,) * 40)[1][:, 0, 1].mean()
    for shuffle in (False, True)
  }
  assert first[False] == 1 and 0.2 < first[True] < 0.8


@pytest.mark.parametrize(
  "part, setting, value",
  [
    (RegretMatching, "iterations", 0),
    (PiKL, "lambdas", ()),
    (PiKL, "lambdas", (-1,)),
    (PiKL, "own_lambda", -1),
    (JointSearch, "keep", 1000),
    (JointSearch, "eta", 0),
    (DoubleOracle, "rounds", 0),
    (DoubleOracle, "min_gain", -1),
  ],
)
def test_bad_settings_are_named(part, setting, value):
  with pytest.raises(InputError, match=f"{part.__name__}.{setting} = "):
    part(**{setting: value})
