import functools
import json
import pathlib

import gin
import numpy as np
import pytest
import tensorflow as tf

from trainer import config
from trainer.errors import InputError
from trainer.losses.returns import Trajectory, gae, monte_carlo, n_step, vtrace

ESTIMATORS = [monte_carlo, n_step, gae, vtrace]
both_ways = pytest.mark.parametrize("jit", [False, True])
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def trajectory(reward, **given):
  zeros = np.zeros_like(reward)
  fields = {name: given.get(name, zeros) for name in Trajectory._fields} | {"reward": reward}
  flags = ("terminated", "truncated")
  return Trajectory(**{k: np.array(v, bool if k in flags else "f4") for k, v in fields.items()})


def random_trajectory(ends=0.1):
  random = np.random.default_rng(0)
  reward, value, next_value, log_ratio = random.normal(size=(4, 5, 21))
  terminated, truncated = random.random((2, 5, 21)) < ends
  next_value[:, :-1] = np.where((terminated | truncated)[:, :-1], next_value[:, :-1], value[:, 1:])
  fields = Trajectory(reward, value, next_value, terminated, truncated, log_ratio)
  return trajectory(**fields._asdict())


def function(estimator, jit, **options):
  bound = functools.partial(estimator, **{"discount": 0.9} | options)
  return tf.function(lambda steps: bound(steps), jit_compile=True) if jit else bound


def slow(x, discount, steps=99, lambda_=1.0, rho_bar=None, c_bar=None):
  """Sums each step's weighted temporal differences forwards, term by term."""
  delta = x.reward + discount * x.next_value * ~x.terminated - x.value
  ratio = np.exp(x.log_ratio)
  rho, c = (np.minimum(ratio, bar) if bar else np.ones_like(ratio) for bar in (rho_bar, c_bar))
  ends = x.terminated | x.truncated
  error, length = np.zeros(delta.shape), delta.shape[1]
  for b, t in np.ndindex(delta.shape):
    for k in range(t, min(t + steps, length)):
      error[b, t] += (discount * lambda_) ** (k - t) * c[b, t:k].prod() * rho[b, k] * delta[b, k]
      if ends[b, k]:
        break
  if rho_bar is None:
    return x.value + error, error
  later = np.pad(error[:, 1:], [(0, 0), (0, 1)]) * ~ends
  return x.value + error, rho * (delta + discount * lambda_ * later)


@both_ways
def test_values_worked_by_hand(jit):
  value, log_ratio = np.array([[0.5, 1, 0.25]]), np.log([[2, 0.5, 1]])
  x = trajectory([[1, 0, 2]], value=value, next_value=[[1, 0.25, 0.5]], log_ratio=log_ratio)
  # The last target is 2 + 0.9 * 0.5 = 2.45, and the temporal differences are 1.4, -0.775 and 2.2.
  for estimator, options, target in [
    (monte_carlo, {}, [2.9845, 2.205, 2.45]),  # 1 + 0.9 * (0 + 0.9 * 2.45)
    (n_step, {"steps": 2}, [1.2025, 2.205, 2.45]),  # 1 + 0 + 0.81 * 0.25
    (gae, {}, [2.71567, 2.007, 2.45]),  # 0.5 + 1.4 + 0.81 * (-0.775 + 0.81 * 2.2)
  ]:
    close(function(estimator, jit, **options)(x), [[target], target - value])
  # 0.5 + 1.4 + 0.9 * 0.5 * (-0.775 + 0.9 * 2.2)
  close(function(vtrace, jit)(x), [[[2.44225, 1.6025, 2.45]], [[1.94225, 0.6025, 2.2]]])


@both_ways
@pytest.mark.parametrize(
  ("estimator", "options"),
  [
    (monte_carlo, {}),
    (n_step, {"steps": 1}),
    (n_step, {"steps": 5}),
    (n_step, {"steps": 21}),
    (gae, {"lambda_": 0.7}),
    (vtrace, {"rho_bar": 2.0, "c_bar": 1.2, "lambda_": 0.9}),
  ],
)
def test_against_forward_sums_with_terminations_and_cuts(estimator, options, jit):
  x = random_trajectory()
  close(function(estimator, jit, **options)(x), slow(x, 0.9, **options))


@both_ways
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_time_limit_bootstraps_and_a_termination_does_not(estimator, jit):
  estimate = function(estimator, jit)
  ends = np.arange(20) % 5 == 4
  flags = {"truncated": [ends, ends * 0], "terminated": [ends * 0, ends]}
  value = np.zeros((2, 20))
  for _ in range(40):
    next_value = np.where(ends, value, np.roll(value, -1, axis=1))
    steps = trajectory(np.ones((2, 20)), value=value, next_value=next_value, **flags)
    value = estimate(steps).target.numpy()
  np.testing.assert_allclose(value[0], 10, atol=0.2)
  close(value[1], np.tile([4.0951, 3.439, 2.71, 1.9, 1], 4))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_nothing_leaks_over_an_end_and_no_gradient_flows(estimator):
  row = [[1.0, 1.0, np.nan, np.nan]]
  x = trajectory(row, next_value=[[0, np.nan, 0, 0]], log_ratio=row, terminated=[[0, 1, 0, 0]])
  value = tf.Variable(x.value)
  with tf.GradientTape() as tape:
    found = estimator(x._replace(value=value), 0.9)
  assert np.isfinite(np.array(found)[..., :2]).all()
  assert tape.gradient(found, value) is None


@pytest.mark.parametrize("estimator", [n_step, vtrace])
def test_compiles_inside_a_loop_of_updates(estimator):
  x = random_trajectory()

  def update(value):
    with tf.GradientTape() as tape:
      tape.watch(value)
      loss = 0.5 * tf.square(value - estimator(x._replace(value=value), 0.9).target)
    return [value - tape.gradient(loss, value)]

  def twice(value):
    return tf.while_loop(lambda _: True, update, [value], maximum_iterations=2)

  value = tf.constant(x.value)
  close(tf.function(twice, jit_compile=True)(value), update(*update(value)))


def test_gae_agrees_with_tf_agents():
  value_ops = pytest.importorskip("tf_agents.utils.value_ops")
  x = random_trajectory(ends=0)
  x = x._replace(terminated=random_trajectory().terminated)
  discounts = np.float32(0.9) * ~x.terminated
  expected = value_ops.generalized_advantage_estimation(
    x.value, x.next_value[:, -1], discounts, x.reward, td_lambda=0.8, time_major=False
  )
  close(gae(x, 0.9, lambda_=0.8).advantage, expected)


def test_vtrace_agrees_with_rlax():
  cases = json.loads((pathlib.Path(__file__).parent / "../fixtures/vtrace_rlax.json").read_text())
  assert len(cases) == 3
  for case in cases:
    close(vtrace(trajectory(**case), **case["options"]), [case["target"], case["advantage"]])


def test_bad_shapes_and_options_are_refused():
  x = random_trajectory()
  with pytest.raises(ValueError, match="incompatible"):
    gae(x._replace(value=x.value[:, :1]), 0.9)
  gin.bind_parameter("gae.lambda_", 95)
  with pytest.raises(InputError, match=r"^gae.lambda_ = 95: .* 1.$"), config.building():
    gae(x, 0.9)
