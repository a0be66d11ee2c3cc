import math

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from trainer.losses import soft


@pytest.fixture(params=[False, True], ids=["plain", "xla"])
def compiled(request):
  return lambda fn: tf.function(fn, jit_compile=True, autograph=False) if request.param else fn


def test_the_squashed_density_is_that_of_a_transformed_normal(compiled):
  mean, log_std, noise = np.random.default_rng(0).uniform(-1, 0.5, (3, 4, 2)).astype(np.float32)
  action, log_prob = compiled(soft.squash)(mean, log_std, noise)
  normal = scipy.stats.norm(mean, np.exp(log_std)).logpdf(np.arctanh(action))
  np.testing.assert_allclose(action, np.tanh(mean + np.exp(log_std) * noise), atol=1e-6)
  np.testing.assert_allclose(log_prob, normal - np.log1p(-np.square(action)), atol=1e-4)


def test_a_saturated_draw_keeps_its_gradient():
  mean = tf.constant([30.0])
  with tf.GradientTape() as tape:
    tape.watch(mean)
    _, log_prob = soft.squash(mean, tf.zeros([1]), tf.zeros([1]))
  # -log(1 - tanh(u)^2) tends to 2u - log 4.
  np.testing.assert_allclose(log_prob, [60 - math.log(4) - math.log(2 * math.pi) / 2], rtol=1e-6)
  np.testing.assert_allclose(tape.gradient(log_prob, mean), [2])


def test_a_backup_stops_at_the_end(compiled):
  inputs = tf.constant([1.0, 1.0]), tf.constant([False, True]), tf.constant([4.0, np.nan])
  np.testing.assert_allclose(compiled(soft.backup)(*inputs, 0.5), [3, 1])


def test_rewards_are_summed_up_to_the_next_choice(compiled):
  reward = tf.constant([[1.0, 2.0, 4.0]] * 5)
  terminated = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 0, 0], [0, 0, 0]], bool)
  truncated = np.array([[0, 0, 0], [0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]], bool)
  phase = tf.constant([0, 1, 0, 0, 2])
  total, last, factor = compiled(soft.n_step_rewards)(reward, terminated, truncated, 0.5, phase)
  # Each discounted reward is 1. The second row's end comes after its next choice.
  np.testing.assert_allclose(total, [3, 2, 2, 1, 1], rtol=1e-6)
  assert last.numpy().tolist() == [2, 1, 1, 0, 0]
  np.testing.assert_allclose(factor, [0.125, 0.25, 0, 0.5, 0.5], rtol=1e-6)


def test_the_hierarchical_value(compiled):
  logits, q = tf.math.log([[0.25, 0.75]]), tf.constant([[4.0, 8.0]])
  inputs = tf.constant([[2.0, -1.0]]), tf.constant([0.5, 4.0]), tf.constant(2.0)
  entropy = 0.25 * math.log(4) + 0.75 * math.log(4 / 3)
  expected = 0.25 * (4 - 1) + 0.75 * (8 + 4) + 2 * (entropy - math.log(2))
  value = compiled(soft.hierarchical_value)(logits, q, *inputs)
  np.testing.assert_allclose(value, [expected], rtol=1e-6)
