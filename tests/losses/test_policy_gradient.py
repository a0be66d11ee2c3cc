import numpy as np
import pytest
import tensorflow as tf

from trainer.losses import policy_gradient as losses


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def check(request):
  """Compares a loss, and its gradient by the first argument; the others must get none."""

  def run(loss, rows, expected, gradient, **options):
    def differentiate(*arguments):
      with tf.GradientTape() as tape:
        tape.watch(arguments)
        value = loss(*arguments, **options)
      return value, *tape.gradient(value, arguments)

    function = tf.function(differentiate, jit_compile=True) if request.param else differentiate
    value, first, *others = function(*(tf.constant(np.float32([row])) for row in rows))
    np.testing.assert_allclose([value[0], first[0]], [expected, gradient], rtol=1e-5, atol=1e-6)
    assert all(other is None for other in others)

  return run


def test_the_clip_caps_gains_but_not_losses(check):
  rows = np.log([1.5, 0.5, 1.5, 0.5, 1, 1e80]), np.zeros(6), [2, 2, -1, -1, 3, 1]
  # min(3, 2.4), min(1, 1.6), min(-1.5, -1.2), min(-0.5, -0.8), 3, min(1e80, 1.2)
  expected = [-2.4, -1, 1.5, 0.8, -3, -1.2]
  check(losses.clipped_surrogate, rows, expected, [0, -1, 1.5, 0, -3, 0], clip=0.2)


def test_score_function(check):
  check(losses.score_function, ([-1, -2], [3, -0.5]), [3, -1], [-3, 0.5])


def test_value_error_keeps_a_gradient_for_large_errors(check):
  rows = [1, 10, -3], [0, 0, 1]
  check(losses.value_error, rows, [0.5, 50, 8], [1, 10, -4])
  # 2 * (10 - 1) and 2 * (4 - 1)
  check(losses.value_error, rows, [0.5, 18, 6], [1, 2, -2], huber_delta=2.0)


def test_sampled_entropy_has_the_gradient_of_the_negative_entropy(check):
  check(losses.sampled_entropy, ([-2, -0.5],), [2, -0.25], [-1, 0.5])
  logits = tf.Variable([[0.3, -1.0, 2.0]])
  with tf.GradientTape(persistent=True) as tape:
    log_p = tf.nn.log_softmax(logits)
    exact = tf.exp(log_p) * log_p
    expected = tf.stop_gradient(tf.exp(log_p)) * losses.sampled_entropy(log_p)
  np.testing.assert_allclose(*(tape.gradient(y, logits) for y in (expected, exact)), atol=1e-6)


def test_approximate_kl_averages_to_the_divergence(check):
  check(losses.approximate_kl, ([0, 1],), [0, np.e - 2], [0, np.e - 1])
  mu, pi = np.array([[0.2, 0.8]]), np.array([[0.6, 0.4]])
  found = np.sum(mu * losses.approximate_kl(np.log(pi / mu)))
  assert found == pytest.approx(0.2 * np.log(1 / 3) + 0.8 * np.log(2))


def test_shapes_never_broadcast():
  with pytest.raises(ValueError, match="incompatible"):
    losses.value_error(tf.zeros([2, 3, 1]), tf.zeros([2, 3]))
