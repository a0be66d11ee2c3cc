import math

import gin
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import trainer
from trainer import config
from trainer.data import specs
from trainer.data.specs import Field, Spec
from trainer.graph import variables
from trainer.networks import augment, distributions, encoders, inputs

both_ways = pytest.mark.parametrize("jit", [False, True])
KEY = tf.constant([1, 2])


@both_ways
def test_masked_choices_stay_finite_and_legal(jit):
  legal = tf.constant([[1, 0, 1], [0, 1, 0], [0, 0, 0]]) > 0

  @tf.function(jit_compile=jit, autograph=False)
  def compute(logits):
    with tf.GradientTape() as tape:
      tape.watch(logits)
      choice = distributions.Categorical(logits, legal, 0)
      entropy, log_prob = choice.entropy(), choice.log_prob(tf.constant([2, 1, 0]))
      total = entropy + log_prob
    many = distributions.Categorical(tf.tile(logits[None], [4000, 1, 1]), legal, 0)
    return entropy, log_prob, tape.gradient(total, logits), many.sample(KEY), choice.mode()

  entropy, log_prob, gradient, samples, mode = compute(tf.math.log([[1.0, 100.0, 3.0]] * 3))
  # The legal odds are 1 : 3 in the first row, and certain in the second.
  np.testing.assert_allclose(entropy[:2], [-0.25 * math.log(0.25) - 0.75 * math.log(0.75), 0], 1e-5)
  np.testing.assert_allclose(log_prob[:2], [math.log(0.75), 0], 1e-5)
  assert np.isfinite([entropy, log_prob]).all() and np.isfinite(gradient).all()
  assert set(samples.numpy()[:, 0]) == {0, 2} and set(samples.numpy()[:, 1]) == {1}
  assert np.mean(samples[:, 0] == 2) == pytest.approx(0.75, abs=0.03)
  assert mode.numpy().tolist() == [2, 1, 0] and not samples.numpy()[:, 2].any()


def test_an_element_with_no_legal_action_is_idle_whatever_was_recorded():
  idle = distributions.Categorical(tf.constant([[1.0, 2, 3]]), tf.zeros([1, 3], tf.bool), 0)
  assert idle.log_prob([2]) == 0 and idle.entropy() == 0


def test_a_board_is_scaled_by_its_bounds_unless_its_weights_were_trained_without_them():
  board = Field((1, 1, 2), "uint8", limits=((0, 2), (1, 10)))
  prepare = inputs.Inputs(Spec({"observation": board}))
  seen = {"observation": tf.constant([[[[1, 4]]]], tf.uint8)}
  np.testing.assert_allclose(prepare(seen), [[[[1, 2 / 8 - 0.5]]]], 1e-6)
  np.testing.assert_allclose(prepare({"observation": [[[[0, 2]]]]}), [[[[0, -0.5]]]])
  variables.write(variables.named(prepare), {}, "an older checkpoint")
  np.testing.assert_allclose(prepare(seen), [[[[1 / 255 - 0.5, 4 / 255 - 0.5]]]], 1e-6)


@both_ways
def test_keypoints_are_each_channels_peak_and_centre_of_mass(jit):
  image = np.zeros([1, 3, 5, 2], np.float32)
  image[0, 0, 4, 0], image[0, 2, 2, 0] = 2.9, 1.0  # At (-1, 1) and (1, 0). The other is empty.
  network = encoders.ConvNet([], features=6, activation="linear", keypoints=True)
  network(image)
  network.dense.kernel.assign(np.eye(6))
  found = tf.function(network, jit_compile=jit)(image)
  np.testing.assert_allclose(found, [[2.9, 0, -1.9 / 4, 0, 2.9 / 4, 0]], atol=1e-6)


@both_ways
@pytest.mark.parametrize("legal", [None, [[True, True], [True, True]]])
def test_choices_broadcast_against_their_distribution(jit, legal):
  chances = np.float32([[0.25, 0.75], [0.9, 0.1]])

  @tf.function(jit_compile=jit, autograph=False, input_signature=[tf.TensorSpec([None, 2])])
  def compute(logits):
    choice = distributions.Categorical(logits, legal and tf.constant(legal), 0)
    return choice.log_prob(1), choice.log_prob(tf.range(2)[:, None])

  second, every = compute(np.log(chances))
  np.testing.assert_allclose(np.exp(second), [0.75, 0.1], rtol=1e-5)
  np.testing.assert_allclose(np.exp(every), chances.T, rtol=1e-5)


@both_ways
def test_a_gaussian_agrees_with_scipy(jit):
  mean, std = np.float32([[1, -2]] * 4000), np.float32([0.5, 3])

  @tf.function(jit_compile=jit, autograph=False)
  def compute(mean):
    gaussian = distributions.Gaussian(mean, tf.constant(std), 1)
    return (drawn := gaussian.sample(KEY)), gaussian.log_prob(drawn), gaussian.entropy()

  drawn, log_prob, entropy = compute(mean)
  truth = scipy.stats.norm(mean, std)
  assert scipy.stats.kstest(truth.cdf(drawn).ravel(), "uniform").pvalue > 0.01
  np.testing.assert_allclose(log_prob, truth.logpdf(drawn).sum(1), rtol=1e-5)
  np.testing.assert_allclose(entropy, truth.entropy().sum(1), rtol=1e-5)


def squashed(mean, std=1.0):
  return distributions.SquashedGaussian(mean, tf.constant(std), 1, tf.zeros([]), tf.constant(2.0))


@both_ways
def test_a_squashed_gaussian_is_finite_at_its_bounds_and_far_from_them(jit):
  @tf.function(jit_compile=jit, autograph=False)
  def compute(mean, action):
    with tf.GradientTape() as tape:
      tape.watch(mean)
      log_prob, entropy = squashed(mean).log_prob(action), squashed(mean).entropy()
      total = log_prob + entropy
    return log_prob, entropy, tape.gradient(total, mean)

  results = compute(
    tf.constant([[0.0], [0.0], [20.0], [20.0]]), tf.constant([[0.0], [2], [-2], [2]])
  )
  assert all(np.isfinite(result).all() for result in results)
  # At the centre tanh has slope 1, and doubling the range halves the density.
  assert results[0][0].numpy() == pytest.approx(-0.5 * math.log(2 * math.pi) - math.log(2))


@both_ways
def test_an_action_on_a_bound_has_the_whole_tail_beyond_it(jit):
  mean = np.float32([-300, -20, -5.3, -5.1, -1, 0, 3.8, 6, 40])

  @tf.function(jit_compile=jit, autograph=False)
  def compute(mean):
    with tf.GradientTape() as tape:
      tape.watch(mean)
      log_prob = squashed(mean[:, None]).log_prob(tf.constant([2.0]))
    return log_prob, tape.gradient(log_prob, mean)

  log_prob, gradient = compute(mean)
  beyond = scipy.stats.norm(mean.astype(float))
  tail, edge = beyond.logsf(math.atanh(0.999)), beyond.logpdf(math.atanh(0.999))
  np.testing.assert_allclose(log_prob, tail - math.log(2 * 0.001), rtol=1e-5, atol=1e-4)
  np.testing.assert_allclose(gradient, np.exp(edge - tail), rtol=1e-4, atol=1e-6)


def test_a_squashed_gaussian_integrates_to_one_and_to_its_entropy():
  actions = np.linspace(-1.997, 1.997, 20001, dtype=np.float32)
  log_density = squashed(tf.constant([0.3]), 0.7).log_prob(actions[:, None]).numpy()
  assert np.trapezoid(np.exp(log_density), actions) == pytest.approx(1, abs=1e-3)
  entropy = np.trapezoid(-np.exp(log_density) * log_density, actions)
  assert squashed(tf.constant([0.3]), 0.7).entropy().numpy() == pytest.approx(entropy, abs=2e-3)


@both_ways
@pytest.mark.parametrize(("greedy", "expected"), [("median", 1.5232), ("mean", 1.1008)])
def test_a_squashed_gaussians_greedy_action(jit, greedy, expected):
  # 2 tanh(1), and twice the integral of tanh(u) against the density of N(1, 1).
  policy = distributions.SquashedGaussian(tf.ones([1]), tf.ones([1]), 1, 0.0, 2.0, greedy)
  assert tf.function(policy.mode, jit_compile=jit)().numpy() == pytest.approx(expected, abs=2e-3)


def test_heads_follow_the_spec():
  fields = {
    "observation": Field((2,)),
    "action/free": Field((2,)),
    "action/bounded": Field((1,), low=(0.0,), high=(4.0,)),
    "action/pick": Field((2,), "int64", classes=(2, 3)),
  }
  moments = specs.Statistics(9, np.array([10.0, 20]), np.array([4.0, 9]), np.zeros(2), np.zeros(2))
  actions = trainer.Policy(Spec(fields, {"action/free": moments}))(tf.zeros([1, 1, 2])).actions
  kinds = {path: type(part).__name__ for path, part in actions.parts.items()}
  assert kinds == {
    "action/free": "Gaussian",
    "action/bounded": "SquashedGaussian",
    "action/pick": "Categorical",
  }
  action = actions.mode()
  assert action["free"].numpy().tolist() == [[[10, 20]]] and action["bounded"].numpy() == 2
  # Three standard normals at their means, scaled by 2, 3 and 2, and uniform choices of 2 and 3.
  expected = -1.5 * math.log(2 * math.pi) - math.log(2 * 3 * 2) - math.log(2 * 3)
  assert actions.log_prob(action).numpy() == pytest.approx(expected, rel=1e-5)


def test_inputs_are_standardised_one_hot_and_resized():
  fields = {
    "observation/x": Field((2,), "float64"),
    "observation/kind": Field((), "int32", classes=(3,)),
    "observation/frames": Field((2, 12, 8, 1), "uint8"),
    "observation/note": Field((), "string", "text"),
    "observation/action_mask": Field((3,), "bool"),
  }
  moments = specs.Statistics(9, np.array([1.0, 5]), np.array([4.0, 0]), np.zeros(2), np.zeros(2))
  frames = np.random.default_rng(0).integers(256, size=[1, 2, 12, 8, 1], dtype=np.uint8)
  observation = {"x": np.array([[5.0, 6]]), "kind": tf.constant([2]), "frames": tf.constant(frames)}
  prepare = trainer.Inputs(Spec(fields, {"observation/x": moments}), picture_size=(5, 16))
  prepared = prepare(specs.flatten(observation, "observation"))
  assert prepared.keys() == {"x", "kind", "frames"}
  assert prepared["x"].numpy().tolist() == [[2, 10]] and prepared["kind"].numpy().tolist() == [
    [0, 0, 1]
  ]
  oracle = tf.image.resize(frames[..., 0].transpose(0, 2, 3, 1), (5, 16), antialias=True)
  np.testing.assert_allclose(prepared["frames"], oracle / 255 - 0.5, atol=1e-5)


def test_running_moments_equal_those_of_all_the_data():
  data, moments = np.random.default_rng(0).normal(3, 2, [50, 2]), inputs.Moments((2,), None)
  for part in (data[:7], data[7:]):
    moments.absorb(len(part), part.sum(0), np.square(part).sum(0))
  np.testing.assert_allclose([moments.mean, moments.variance], [data.mean(0), data.var(0)], 1e-5)


@both_ways
def test_augmentation_belongs_to_the_example_and_only_to_training(jit):
  spec = Spec({"observation": Field((9, 9, 1), "uint8")})
  dot = np.zeros([16, 2, 9, 9, 1], np.uint8)
  dot[:, :, 4, 4] = 100

  def change(rows, training=True):
    def compute(pictures):
      context = trainer.Context(training, KEY, tf.constant(rows), 16, {})
      return augment.augment(
        pictures, spec, [augment.random_shift, augment.random_intensity], context
      )

    return tf.function(compute, jit_compile=jit, autograph=False)(dot[rows]).numpy()

  whole = change(np.arange(16))
  np.testing.assert_array_equal(change(np.arange(8, 16)), whole[8:])
  np.testing.assert_array_equal(whole[:, 0], whole[:, 1])
  np.testing.assert_array_equal(change(np.arange(16), training=False), dot)
  flat = whole[:, 0].reshape(16, -1)
  assert len(set(flat.argmax(1))) > 8 and len(set(flat.sum(1))) > 8
  assert (abs(flat.sum(1) - 100) <= 10.001).all()


SMALL = Spec({"observation": Field((2,)), "action": Field((), "int32", classes=(2,))})


def test_memory_is_the_same_unrolled_or_stepped_and_clears_at_episode_starts():
  policy = trainer.Policy(SMALL, value=True, memory=3)
  observation = tf.random.stateless_normal([1, 4, 2], KEY)
  output = policy(observation, first=tf.constant([[True, False, True, False]]))
  state = tf.zeros([1, 3])
  for time in (2, 3):
    _, state, _ = policy.act(observation[:, time], state, None)
    np.testing.assert_allclose(state, output.states[:, time], atol=1e-6)
  successors = policy.value_after(tf.roll(observation, -1, axis=1), output.states)
  np.testing.assert_allclose(successors[0, 0::2], output.value[0, 1::2], atol=1e-5)


@pytest.mark.parametrize("stop", [False, True])
def test_the_value_gradient_can_be_kept_out_of_a_shared_network(stop):
  policy = trainer.Policy(SMALL, value=True, share_network=True, stop_value_gradient=stop)
  with tf.GradientTape() as tape:
    value = policy(tf.ones([1, 1, 2])).value
  assert (tape.gradient(value, policy.network.weights[0].value) is None) == stop


def test_a_users_own_configurable_keras_model():
  config.Config(
    (), ("import tests.plugins", "Policy.network = @OwnModel", "OwnModel.width = 7")
  ).load()
  policy = trainer.Policy(SMALL)
  shapes = {path: tuple(v.shape) for path, v in variables.named(policy).items()}
  assert shapes["network/body/1/kernel"] == (2, 7) and len(variables.seeds(policy)) == 1


@pytest.mark.parametrize("mean", [3.0, 5.0])
def test_a_saturated_squashed_gaussian_gives_unbiased_policy_gradients(mean):
  """The score has mean 0 only if samples on a bound get the whole tail's probability."""
  means = tf.fill([20_000, 1], mean)
  with tf.GradientTape() as tape:
    tape.watch(means)
    log_prob = squashed(means).log_prob(tf.stop_gradient(squashed(means).sample(KEY)))
  assert np.mean(tape.gradient(log_prob, means)) == pytest.approx(0, abs=0.02)


def test_an_action_element_that_never_varied_takes_the_scale_of_the_others():
  moments = specs.Statistics(9, np.ones(3), np.array([4.0, 0, 16]), np.zeros(3), np.zeros(3))
  head = trainer.Head(Spec({"action": Field((3,))}, {"action": moments}))
  assert head.parts["action"].radius.numpy().tolist() == [2, 3, 4]


def test_weights_do_not_cross_between_squashed_and_plain_heads_or_to_fewer_layers():
  spec = Spec({"observation": Field((2,)), "action": Field((1,), low=(-1.0,), high=(1.0,))})
  saved = variables.read(variables.named(trainer.Policy(spec)))
  for binding, message in [
    ("Head.squash = False", "Head.squash = True"),
    ("MLP.hidden = (256,)", "is gone"),
  ]:
    gin.clear_config()
    gin.parse_config(binding)
    with pytest.raises(trainer.InputError, match=message):
      variables.write(variables.named(trainer.Policy(spec)), saved, "there")


@pytest.mark.parametrize(
  "bindings, message",
  [
    ("fixed_model.width = 3", r"Policy\.network.*\[2\]"),
    ("fixed_model.width = 2\nfixed_model.activity_regularizer = 'l2'", "activity regulariser"),
    ("Inputs.picture_size = (8, 8)", "Inputs.picture_size"),
  ],
)
def test_networks_that_do_not_fit_are_refused(bindings, message):
  gin.parse_config(f"import tests.plugins\nPolicy.network = @fixed_model\n{bindings}")
  with pytest.raises(trainer.InputError, match=message):
    trainer.Policy(SMALL)


def test_a_stack_of_grey_frames_is_read_channels_first():
  frames = np.random.default_rng(0).integers(256, size=[1, 4, 6, 8], dtype=np.uint8)
  prepared = trainer.Inputs(Spec({"observation": Field((4, 6, 8), "uint8")}))(
    {"observation": tf.constant(frames)}
  )
  np.testing.assert_allclose(prepared, frames.transpose(0, 2, 3, 1) / 255 - 0.5, atol=1e-6)
