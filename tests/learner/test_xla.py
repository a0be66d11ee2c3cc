"""XLA's options, as its own dump of each compilation gives them."""

import os

import numpy as np
import pytest
import tensorflow as tf

from trainer.learner.runtime import Runtime
from trainer.search import tree


def search(state):
  def model(state, action, simulation):
    return tree.Transition(tree.Node(state, state[:, 0], state), tf.cast(action, tf.float32), 0.5)

  found = tree.search(tree.Node(state, state[:, 0], state), model, tree.GumbelSearch(4))
  return {"action": found.action}


@pytest.fixture
def compiled_with(tmp_path, monkeypatch):
  """Gives the options of the last compilation."""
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
