"""Direct calls of graph functions, and XLA's options as its own dumps give them."""

import collections
import os
import secrets

import numpy as np
import pytest
import tensorflow as tf

from trainer.learner import numbering
from trainer.learner.runtime import Runtime
from trainer.search import tree


def test_a_call_goes_to_the_trace_for_its_own_names_shapes_and_types():
  def differences(first, named):
    return {name: first - v for name, v in named.items()}

  function, one = Runtime(jit=False).function(differences), np.float32(1)
  cases = [
    ((one, {"b": np.float32([3]), "a": tf.constant([2.0])}), {"a": [-1], "b": [-2]}),
    ((one, {"a": np.float32([5]), "b": np.float32([7])}), {"a": [-4], "b": [-6]}),
    ((one, {"a": np.float32([5]), "c": np.float32([7])}), {"a": [-4], "c": [-6]}),
    ((one, {"a": np.float32([5]), "c": np.float32([7, 8])}), {"a": [-4], "c": [-6, -7]}),
    ((np.int64(1), {"a": np.int64([5]), "c": np.int64([7, 8])}), {"a": [-4], "c": [-6, -7]}),
    ((2, {"a": np.int64([5]), "c": np.int64([7, 8])}), {"a": [-3], "c": [-5, -6]}),
  ]
  for arguments, expected in cases:
    found = function(*arguments)
    assert {name: value.numpy().tolist() for name, value in found.items()} == expected
  assert function.experimental_get_tracing_count() == 5


def search(state):
  def model(state, action, simulation):
    return tree.Transition(tree.Node(state, state[:, 0], state), tf.cast(action, tf.float32), 0.5)

  found = tree.search(tree.Node(state, state[:, 0], state), model, tree.GumbelSearch(4))
  return {"action": found.action}


@pytest.fixture
def compiled_with(tmp_path, monkeypatch):
  """Gives the options of the last compilation."""
  # Under new names, since code that an earlier run of the tests kept would not be compiled.
  monkeypatch.setattr(numbering, "traces", collections.defaultdict(lambda: secrets.randbits(60)))
  monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}")
  yield lambda: max(tmp_path.glob("*.debug_options")).read_text()
  monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=")
  Runtime()


@pytest.mark.parametrize("lean", [False, True])
def test_only_a_function_that_searches_is_compiled_serially(compiled_with, lean):
  runtime, state, own = Runtime(), np.zeros([1, 2], np.float32), os.environ["XLA_FLAGS"]
  if lean:
    found = runtime.lean_function(search, [tf.TensorSpec([1, 2])])[0]([state])
  else:
    found = runtime.function(search)(state)
  assert found["action"][0] == 1 and "10000000" in compiled_with()
  runtime.function(lambda x: x + x)(state)
  assert "10000000" not in compiled_with() and os.environ["XLA_FLAGS"] == own
  assert "INDIVIDUAL_DOT" in compiled_with() and "CONVOLUTION" not in compiled_with()


def test_the_users_flags_take_precedence(compiled_with, monkeypatch):
  own = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=77"
  monkeypatch.setenv("XLA_FLAGS", f"{os.environ['XLA_FLAGS']} {own}")
  Runtime().function(lambda x: x * x)(tf.zeros([]))
  assert '"77"' in compiled_with()
