"""Pretrained encoders, from a tiny preset in a folder and from the hub."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import demonstrations, harness
from trainer.cli import commands, flags
from trainer.errors import InputError
from trainer.graph import variables
from trainer.networks.pretrained import Pretrained

hub = pytest.importorskip("keras_hub")


@pytest.fixture
def preset(tmp_path):
  sizes = {"input_conv_filters": [64], "input_conv_kernel_sizes": [3], "stackwise_num_blocks": [1]}
  sizes |= {"stackwise_num_filters": [64], "stackwise_num_strides": [1]}
  hub.models.ResNetBackbone(**sizes, block_type="basic_block").save_to_preset(tmp_path / "preset")
  converter = hub.layers.ResNetImageConverter(scale=[0.01, 0.02, 0.03], offset=[-1.0, 0.0, 1.0])
  converter.save_to_preset(tmp_path / "preset")
  return str(tmp_path / "preset")


def backbone_weights(preset):
  backbone = hub.models.Backbone.from_preset(preset)
  return {f"backbone/{p}": v for p, v in variables.read(variables.named(backbone)).items()}


def arguments(tmp_path, preset):
  data = demonstrations.write_reaching(tmp_path / "data", True, 4, without=["task", "wrist"])
  return harness.paths(data), f"Pretrained.preset = {preset!r}", "Run.jit = False"


@pytest.mark.parametrize("channels", [3, 1])
def test_pixels_are_normalised_as_the_preset_says(preset, channels):
  layer, images = Pretrained(preset), tf.fill([1, 8, 8, channels], 100 / 255 - 0.5)
  found = layer(images)
  # 100 * (0.01, 0.02, 0.03) + (-1, 0, 1)
  places = hub.models.Backbone.from_preset(preset)(tf.ones([1, 8, 8, 1]) * [0.0, 2.0, 4.0])
  wanted = layer.norm(layer.dense(tf.reshape(layer.reduce(places), [1, -1])))
  np.testing.assert_allclose(found, wanted, atol=1e-4)
  np.testing.assert_array_equal(layer(0 * images + 1), layer(0 * images + 0.5))  # A flag is white.


@pytest.mark.parametrize(
  "setting, step", [("frozen = True", 0), ("learning_rate_scale = 0.1", 1e-3)]
)
def test_the_backbone_is_frozen_or_learns_more_slowly(tmp_path, preset, setting, step):
  more = "Encoder.pictures = @Pretrained", f"Pretrained.{setting}", "Run.eager = True"
  more += "Run.epochs = 1", "Run.steps_per_epoch = 1", "Optimizer.learning_rate = 0.01"
  harness.train(tmp_path / "run", *harness.IMITATION, *arguments(tmp_path, preset), *more)
  trained = harness.weights(tmp_path / "run")
  moved = {
    path: abs(trained[f"policy/network/pictures/top/{path}"] - value).max()
    for path, value in backbone_weights(preset).items()
  }
  # Adam's first step is as long as its learning rate.
  assert max(moved.values()) == pytest.approx(step, rel=0.01)
  assert not any(distance for path, distance in moved.items() if "moving" in path)


@pytest.mark.slow
def test_a_run_resumes_exports_and_acts_without_the_preset(tmp_path, preset):
  run, before = tmp_path / "run", backbone_weights(preset)
  settings = "gin/flow_imitation.gin", "gin/debug.gin", *arguments(tmp_path, preset)
  settings += "FlowNetwork.image_encoder = @Pretrained", "Pretrained.frozen = True"
  settings += "FlowImitation.augmentations = [@color_jitter]", "FlowNetwork.blocks = 1"
  assert harness.run(run, *settings, task=harness.stopping_task("update", 1)) == 75
  shutil.rmtree(preset)
  harness.train(run, *settings)
  for path, value in before.items():
    kept = harness.weights(run)[f"averaged/encoders/observation/top/{path}"]
    np.testing.assert_array_equal(kept, value)
  commands.export(flags.parse(["export", str(run / "export"), str(tmp_path / "again")]))
  observation = demonstrations.InstructedReach(cameras=True).reset(seed=0)[0]
  actions = [trainer.load(path).act(observation) for path in (run, tmp_path / "again")]
  np.testing.assert_array_equal(*actions)


def test_what_cannot_be_used_is_refused(tmp_path, preset):
  with pytest.raises(InputError, match=r"Pretrained\.preset"):
    Pretrained(str(tmp_path / "absent"))
  (tmp_path / "preset/image_converter.json").unlink()
  with pytest.raises(InputError, match=r"Pretrained\.mean"):
    Pretrained(preset)
  assert Pretrained(preset, mean=[0.5] * 3, std=[0.25] * 3)(tf.zeros([1, 8, 8, 3])).shape == (
    1,
    128,
  )


@pytest.mark.slow
def test_resnet_18_from_the_hub():
  layer = Pretrained()
  assert layer(tf.zeros([2, 84, 84, 3])).shape == (2, 128)
  assert layer.backbone.count_params() == 11_186_112
  assert abs(variables.named(layer)["backbone/3/moving_variance"].numpy() - 1).max() > 0.1
