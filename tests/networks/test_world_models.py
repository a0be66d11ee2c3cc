import keras
import numpy as np
import pytest
import tensorflow as tf

from trainer import errors
from trainer.graph import variables
from trainer.networks.encoders import ConvNet
from trainer.networks.world_models import ImageModel, Sizes, VectorModel
from trainer.networks.world_models.image import Convolution
from trainer.networks.world_models.noisy import NoisyDense

VECTORS = Sizes((3,), action=2, policy=2, value=5, reward=3, continuous=False)
PICTURES = VECTORS._replace(observation=(6, 4, 2))
OPTIONS = {"head_hidden": (4,), "prefix_memory": 3, "value_heads": 2, "noisy_policy": True}


def vector(sizes=VECTORS, **options):
  return VectorModel(sizes, latent=4, hidden=4, encoder_blocks=0, dynamics_blocks=0, **options)


def image(**options):
  return ImageModel(PICTURES, channels=2, halvings=1, head_channels=1, **options)


def values(model):
  return variables.read(variables.named(model))


def scramble(model):
  random = np.random.default_rng(0)
  for variable in variables.named(model).values():
    variable.assign(random.uniform(0.1, 1, variable.shape))
  return values(model)


def test_the_published_image_model_has_the_papers_shapes():
  model = ImageModel(Sizes((96, 96, 12), 6, 12, 601, 601, continuous=True), prefix_memory=512)
  convolutions = [x for x in model.encoder.layers if isinstance(x, keras.layers.Conv2D)]
  work = sum(np.prod(x.kernel.shape) * np.prod(x.output.shape[1:3]) for x in convolutions)
  assert model.latent_shape == (6, 6, 64) and round(work / 1e6) == 149
  assert [x.units for x in model.policy.dense] == [64, 12]
  assert [x.units for x in model.reward.dense] == [32, 601]
  assert (model.reward.norms[0].momentum, model.reward.norms[0].epsilon) == (0.9, 1e-5)


@pytest.mark.parametrize("halvings, grid", [(0, (6, 4)), (1, (3, 2)), (2, (2, 1)), (3, (1, 1))])
def test_each_halving_halves_the_picture_and_rounds_up(halvings, grid):
  model = ImageModel(PICTURES, channels=2, halvings=halvings, blocks=0, head_channels=1)
  assert model.encode(tf.ones([1, 6, 4, 2])).shape == (1, *grid, 2)


def test_the_action_embedding_and_the_heads_normalisation_can_be_left_out():
  plain, embedded = (image(action_embedding=n).dynamics.count_params() for n in (0, 5))
  # A dense layer and its normalisation, and 5 planes in place of 2 for a 3 x 3 convolution.
  assert embedded - plain == (2 + 1) * 5 + 2 * 5 + (5 - 2) * 9 * 2
  heads = (vector(head_hidden=(4,), head_norm=norm).policy for norm in (None, "layer", "batch"))
  assert [head.norms[0].count_params() for head in heads] == [0, 2 * 4, 4 * 4]


@pytest.mark.parametrize("continuous", [False, True])
def test_outputs_start_at_zero_except_for_the_value_of_continuous_actions(continuous):
  model = vector(VECTORS._replace(continuous=continuous))
  latent = model.encode(tf.constant([[1.0, 2, 3]]))
  (value, policy), (reward, _) = model.predict(latent), model.predict_reward([latent], ())
  assert not np.any(policy) and not np.any(reward) and np.any(value) == continuous
  assert np.any(vector(zero_outputs=False).predict(latent)[1])


def test_scaled_latents_span_zero_to_one_and_a_constant_one_is_finite():
  latent = vector(scale_latents=True).encode(tf.constant([[1.0, 2, 3], [0, 0, 0]])).numpy()
  assert (latent[0].min(), latent[0].max()) == (0, 1) and not latent[1].any()


def test_unit_policy_features_have_length_one():
  model = vector(head_hidden=(2,), unit_policy_features=True)
  scramble(model)
  model.policy.dense[-1].set_weights([np.eye(2), np.zeros(2)])
  assert np.linalg.norm(model.predict(tf.constant([[1.0, 2, 3, 4]]))[1]) == pytest.approx(1)


def test_the_prefix_memory_is_carried_and_starts_again_at_the_horizon():
  model, latent = vector(prefix_memory=3, zero_outputs=False), tf.constant([[1.0, 2, 3, 4]])
  outputs = model.predict_reward([latent] * 3, model.initial_lstm_state(1), horizon=2)[0].numpy()
  second = model.predict_reward(
    [latent], model.predict_reward([latent], model.initial_lstm_state(1))[1]
  )[0]
  np.testing.assert_allclose(outputs[1:], [second[0], outputs[0]], atol=1e-6)
  assert not np.allclose(outputs[0], outputs[1])


@pytest.mark.parametrize("make", [vector, image])
def test_copy_takes_every_weight_and_reset_renews_all_the_heads_and_nothing_else(make):
  model, other = make(**OPTIONS), make(**OPTIONS)
  before = scramble(model)
  other.copy(model)
  np.testing.assert_equal(values(other), before)
  layers = model.reset_heads(seed=1)
  changed = {path for path, value in values(model).items() if (value != before[path]).any()}
  assert changed == {path for path in before if path.startswith(("necks", "values", "policy"))}
  assert len(variables.named(layers)) == len(changed)
  other.reset_heads(seed=1)
  np.testing.assert_equal(values(other), values(model))
  first, second = (head.dense[0].kernel.numpy() for head in model.values)
  assert (first != second).all()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("grid", [(1, 2), (6, 5), (40, 30)])
def test_a_convolution_is_the_same_however_it_is_computed(grid, stride):
  layer, x = Convolution(3, stride), tf.random.stateless_normal([2, *grid, 2], [0, 1])
  np.testing.assert_allclose(layer(x), tf.nn.conv2d(x, layer.kernel, stride, "SAME"), atol=1e-5)


def test_a_noisy_layer_by_hand():
  layer = NoisyDense(1, kernel_initializer="ones")
  layer.build((None, 4))
  layer.noise.assign([4, -9, 0, 1, 16])
  x = tf.ones([1, 4])
  assert layer(x, noisy=False)[0, 0] == 4
  assert layer(x)[0, 0] == 4 + 0.25 * ((2 - 3 + 0 + 1) + 1) * 4  # The scale is 0.5 / sqrt(4).
  layer.resample(tf.constant([1, 2]))
  assert layer(x)[0, 0] != 5


def test_a_vector_model_can_begin_with_a_network_for_images():
  model = vector(PICTURES, pictures=lambda: ConvNet([(5, 3, 1)], features=7))
  shapes = [weight.shape for weight in model.encoder.weights if weight.name == "kernel"]
  assert shapes == [(3, 3, 2, 5), (6 * 4 * 5, 7), (7, 4)]
  assert model.encode(tf.ones([1, 6, 4, 2])).shape == (1, 4)
  with pytest.raises(errors.InputError, match=r"VectorModel\.pictures.*needs an image"):
    vector(pictures=ConvNet)
  vector(PICTURES, pictures=lambda: ConvNet([(1, 2, 2), (1, 2, 1)], padding="valid"))
  with pytest.raises(errors.InputError, match=r"ConvNet\.padding.*nothing.*\(6, 4\)"):
    vector(PICTURES, pictures=lambda: ConvNet([(1, 3, 2), (1, 2, 1)], padding="valid"))


def test_an_action_gate_multiplies_the_change_of_the_latent():
  model = vector(action_gate=True)
  scramble(model)
  latent, action = tf.constant([[0.1, 0.2, -0.3, 0.4]]), tf.constant([[1.0, 0.0]])
  joint = next(x for x in model.dynamics.layers if isinstance(x, keras.layers.Multiply))
  gate, changes = joint.input[1]._keras_history.operation, []
  for scale in (0, 1, 2):
    gate.set_weights([np.outer([scale, 9], np.ones(4)), np.zeros(4)])
    changes.append(model.advance(latent, action))
  assert np.abs(changes[1] - changes[0]).min() > 0.01
  np.testing.assert_allclose(changes[2] - changes[1], changes[1] - changes[0], 1e-5)


def test_bad_sizes_are_named():
  with pytest.raises(errors.InputError, match=r"VectorModel\.head_hidden = "):
    vector(head_hidden=(4, 0))
