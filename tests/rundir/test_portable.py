"""LiteRT and ONNX exports: they play as the SavedModel does, or are not written."""

import json
import re
import shutil
import subprocess
import sys

import gin
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import marks
from tests.acting.test_serving import CASES, Picky, Restless, play
from tools import runs
from trainer.acting.policy_agent import PolicyAgent
from trainer.algorithms.flow import FlowImitation
from trainer.cli import commands, flags
from trainer.data import specs, statistics
from trainer.envs.gym import Gym
from trainer.graph import variables
from trainer.rundir import portable, serving
from trainer.rundir.served_policy import ServedPolicy

RUN = runs.ROOT / "tests/fixtures/records_run_v1"
STORED = runs.ROOT / "tests/fixtures/litert_v1"
SPEC = specs.Spec({"observation": specs.Field((2,)), "action": specs.Field((2,))})
OBSERVATIONS = np.random.default_rng(0).normal(size=[16, 4]).astype(np.float32)


def agents(kind, algorithm, spec, path, interface=None):
  """One that runs the converted model, and one that runs the TensorFlow graph."""
  random = np.random.default_rng(0)
  for weight in variables.named(algorithm).values():
    if weight.trainable:  # A new layer's zero biases and unit scales would hide their loss.
      weight.assign_add(random.normal(0, 0.05, weight.shape).astype(np.float32))
  described = json.loads(json.dumps(serving.save(algorithm, spec, path, kind, interface)))
  run = portable.runner(kind, (path / portable.FILES[kind]).read_bytes())
  served = ServedPolicy(algorithm, spec, interface)
  graph = tf.function(served.serve, autograph=False)
  return (
    PolicyAgent(run, None, described["names"], described["interface"], spec),
    PolicyAgent(graph, None, served.names, served.describe(), spec),
  )


def export(*arguments):
  return commands.export(flags.parse(["export", *map(str, arguments)]))["export"]


@pytest.mark.parametrize("kind", [marks.slow("litert"), "onnx"])
@pytest.mark.parametrize(
  "field, bindings",
  [
    (specs.Field((3,)), ""),
    marks.slow(specs.Field((2, 3)), "MLP.normalization = 'layer'"),
    marks.slow(specs.Field((3,)), "MLP.normalization = 'batch'\nPolicy.memory = 4"),
    marks.slow(specs.Field((36, 36, 3), "uint8"), ""),
    marks.slow(specs.Field((36, 36, 3), "uint8"), "ConvNet.keypoints = True"),
  ],
)
def test_it_holds_every_weight_of_the_standard_policy(tmp_path, kind, field, bindings):
  gin.parse_config(bindings)
  spec = specs.Spec(SPEC.fields | {"observation": field})
  ours, theirs = agents(kind, trainer.Imitation(spec, sequence_length=2), spec, tmp_path)
  for observation in np.random.default_rng(0).integers(4, size=[3, *field.shape]):
    np.testing.assert_allclose(ours.act(observation), theirs.act(observation), atol=1e-4)


class Recurrent(Restless):
  """Without the 64-bit counter in its state."""

  initial_state = trainer.Algorithm.initial_state

  def act(self, observation, state, key):
    return self.policy.act(observation, state, key)


@pytest.mark.parametrize(
  "kind, make, name",
  [
    ("litert", Restless, "stack around repeat"),
    marks.slow("litert", Restless, "masks, and repeat around stack"),
    marks.slow("onnx", Recurrent, "stack around repeat"),
    marks.slow("onnx", Recurrent, "masks, and repeat around stack"),
  ],
)
def test_it_holds_recurrent_state_and_wrappers_for_every_kind_of_space(tmp_path, kind, make, name):
  environment = Gym(factory=lambda: Picky(*CASES[name].arguments), wrappers=CASES[name].wrappers)
  algorithm = make(spec := trainer.Spec(environment.fields))
  ours, theirs = (
    [play(agent, environment.make(), seed) for seed in range(3)]
    for agent in agents(kind, algorithm, spec, tmp_path, environment.interface)
  )
  assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("kind", [marks.slow("litert"), "onnx"])
def test_it_holds_a_flow_policys_history_and_chunk_and_takes_its_instruction(tmp_path, kind):
  fields = {
    "observation/state": specs.Field((2,)),
    "observation/camera": specs.Field((8, 8, 3), "uint8"),
    "observation/task": specs.Field((), "string", "text"),
    "action": specs.Field((2,)),
  }
  seen = statistics.measure(np.random.normal(size=[200, 2]))
  spec = specs.Spec(fields, {"observation/state": seen, "action": seen})
  gin.bind_parameter("FlowNetwork.width", 16)
  algorithm = FlowImitation(spec, chunk=4, execute=3, integration_steps=2, text_bytes=8, crop=0.75)
  states, images = np.random.normal(size=[7, 2]), np.random.randint(256, size=[7, 8, 8, 3])

  def actions(agent, task):
    agent.reset()
    steps = zip(states, images, strict=True)
    return [agent.act({"state": state, "camera": image, "task": task}) for state, image in steps]

  ours, theirs = agents(kind, algorithm, spec, tmp_path)
  for task in ("left", "dröp"):
    np.testing.assert_allclose(actions(ours, task), actions(theirs, task), atol=1e-4)
  assert not np.allclose(actions(ours, "left"), actions(ours, "dröp"), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind, size, history", [("litert", 3, 1), ("onnx", 2, 2)])
def test_it_holds_the_frame_of_an_objects_keypoints(tmp_path, kind, size, history):
  widths = {"observation/at": size, "observation/object": 3 * size, "action": size}
  values = {path: np.random.normal(size=[5, width]) for path, width in widths.items()}
  fields = {path: specs.Field((width,)) for path, width in widths.items()}
  spec = specs.Spec(fields, {path: statistics.measure(rows) for path, rows in values.items()})
  gin.bind_parameter("FlowNetwork.width", 16)
  algorithm = FlowImitation(spec, history, 4, 2, 2, relative_to="at", keypoints="object")
  ours, theirs = agents(kind, algorithm, spec, tmp_path)
  for at, points in zip(values["observation/at"], values["observation/object"], strict=True):
    observation = {"at": at, "object": points}
    np.testing.assert_allclose(ours.act(observation), theirs.act(observation), atol=1e-4)


class Formula(trainer.Algorithm):
  def __init__(self, formula):
    self._formula = formula

  def act(self, observation, state, key):
    return self._formula(observation), state, {}


def test_a_mixtures_actions_are_in_the_datasets_own_units_and_bounds(tmp_path):
  units = specs.Rescaling(specs.Field((2,), low=(0, 0), high=(9, 9)), (0.5, 0.5), (1.0, 1.0))
  spec = specs.Spec(SPEC.fields, action_units={"arm": {"action": units}}, acts_for="arm")
  ours, _ = agents("litert", Formula(tf.identity), spec, tmp_path)
  assert ours.act([3.0, 7.0]).tolist() == [(3 - 1) / 0.5, 9]


@pytest.mark.parametrize("kind", portable.FILES)
def test_an_operator_that_the_runtime_lacks_is_named(tmp_path, capfd, kind):
  with pytest.raises(trainer.InputError, match="BesselJ0"):
    serving.save(Formula(tf.math.special.bessel_j0), SPEC, tmp_path, kind)
  assert len(capfd.readouterr().err.splitlines()) < 20  # Not the whole graph.


def test_a_model_that_differs_from_the_saved_model_is_refused(tmp_path):
  serving.save(Formula(tf.sin), SPEC, tmp_path, "litert")
  other = ServedPolicy(Formula(lambda x: 1.01 * tf.sin(x)), SPEC)
  with pytest.raises(trainer.InputError, match="`action`"):
    portable.check("litert", (tmp_path / "policy.tflite").read_bytes(), other.serve, other, SPEC)


def test_a_model_that_makes_one_choice_in_a_hundred_differently_is_refused(tmp_path):
  spec = specs.Spec(SPEC.fields | {"action": specs.Field((), "int32", classes=2)})

  def beyond(edge):
    return Formula(lambda x: tf.cast(x[:, 0] > edge, tf.int32))

  serving.save(beyond(0.0), spec, tmp_path, "litert")
  other = ServedPolicy(beyond(0.025), spec)
  with pytest.raises(trainer.InputError, match="`action`"):
    portable.check("litert", (tmp_path / "policy.tflite").read_bytes(), other.serve, other, spec)


def test_the_command_replaces_only_its_own_files_and_load_plays_the_result(tmp_path):
  run_dir = shutil.copytree(RUN, tmp_path / "run")
  out = run_dir / "export_litert"
  assert export(run_dir, "--format=litert") == str(out)
  (out / "notes.txt").write_text("mine")
  export(run_dir, out, "--format=litert", "--gin_param=Run.precision='mixed_bfloat16'")
  names = {path.name for path in out.iterdir()} - {"lockstep.owned"}
  assert names == {"policy.tflite", "lockstep.json", "config.gin", "notes.txt"}
  expected = list(map(trainer.load(run_dir).act, OBSERVATIONS))
  assert set(expected) == {0, 1}
  for folder in (out, STORED, export(run_dir, "--format=onnx")):
    assert list(map(trainer.load(folder).act, OBSERVATIONS)) == expected
  with pytest.raises(trainer.InputError, match="greedy"):
    trainer.load(out).act(OBSERVATIONS[0], sample=True)

  export(run_dir)
  (theirs := run_dir / "export/policy.tflite").write_text("mine")
  with pytest.raises(trainer.InputError, match=r"policy\.tflite"):
    export(run_dir, run_dir / "export", "--format=litert")
  assert theirs.read_text() == "mine" and (run_dir / "export/saved_model.pb").exists()
  (out / "policy.tflite").write_bytes(b"damaged")
  with pytest.raises(trainer.InputError, match="export_litert"):
    trainer.load(out)


def test_the_manuals_lines_need_only_the_litert_runtime(tmp_path):
  pytest.importorskip("ai_edge_litert")
  blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (runs.ROOT / "docs/policies.md").read_text())
  (code,) = (block for block in blocks if "ai_edge_litert" in block)
  shutil.copytree(STORED, tmp_path / "runs/clone/export_litert")
  code += f"print([int(act(observation)) for observation in {OBSERVATIONS.tolist()}])\n"
  code += "import sys; assert 'tensorflow' not in sys.modules"
  output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
  assert json.loads(output) == list(map(trainer.load(STORED).act, OBSERVATIONS))
