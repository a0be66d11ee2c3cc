"""Models for runtimes other than TensorFlow, LiteRT and ONNX: converting, running and checking."""

import contextlib
import pathlib
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer import errors
from trainer.data import specs
from trainer.data.specs import Arrays, Tensors
from trainer.rundir.actions import MEMORY
from trainer.rundir.served_policy import ServedPolicy
from trainer.system import extras

FILES = {"litert": "policy.tflite", "onnx": "policy.onnx"}
_ONNX_OPSET = 18
_ONNX_OUTPUT = "output_"  # Before each output's name, which in ONNX cannot be an input's too.
_CHECKED_STEPS = 64  # Enough to use up several chunks of actions.
_CHECKED_CHOICES = 1024  # An error shows in a discrete action only where it changes the choice.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-3, 1e-4
_TEXT = "pick up the block"


def convert(kind: str, policy: ServedPolicy, weights: tf.Module) -> bytes:
  """The greedy policy, for a batch of one."""
  function = tf.function(policy.serve, autograph=False)
  traced = function.get_concrete_function(**policy.signature(sample=False, batch=1))
  converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], weights)
  # The runtime then names an operator that it lacks, where the converter would print the graph.
  converter.allow_custom_ops = True
  with _errors_as_refusals(kind):
    model = converter.convert()
    return _to_onnx(model) if kind == "onnx" else model


def _to_onnx(model: bytes) -> bytes:
  """From a LiteRT model, since tf2onnx fails on the conditionals of a TensorFlow graph."""
  onnx, tf2onnx = extras.need("onnx", "onnx"), extras.need("tf2onnx", "onnx")
  _keep_dense_biases()
  with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
    (path := pathlib.Path(scratch, FILES["litert"])).write_bytes(model)
    converted, _ = tf2onnx.convert.from_tflite(str(path), opset=_ONNX_OPSET)
  # It keeps the tensors' internal names, so those of the signature are put around them.
  signature, graph = _litert_signature(model), converted.graph
  inputs = {found["name"]: name for name, found in signature.get_input_details().items()}
  outputs = {found["name"]: name for name, found in signature.get_output_details().items()}
  for value in graph.input:
    inner, value.name = value.name, inputs[value.name]
    graph.node.insert(0, onnx.helper.make_node("Identity", [value.name], [inner]))
  for value in graph.output:
    inner, value.name = value.name, _ONNX_OUTPUT + outputs[value.name]
    graph.node.append(onnx.helper.make_node("Identity", [inner], [value.name]))
  return converted.SerializeToString()


def _keep_dense_biases() -> None:
  """tf2onnx 1.17 drops the bias of a dense layer whose input it flattens, so that is done first."""
  from tf2onnx import handler, utils
  from tf2onnx.tflite_handlers.tfl_math import TflFullyConnectedOp

  @handler.tfl_op("TFL_FULLY_CONNECTED")
  class Dense:
    @classmethod
    def to_tf(cls, graph: Any, node: Any, **options: Any) -> None:
      if not node.get_attr_int("keep_num_dims") and graph.get_rank(node.input[0]) != 2:
        rows = [-1, graph.get_shape(node.input[1])[1]]
        shape = graph.make_const(utils.make_name("rows"), np.array(rows, np.int64))
        flat = graph.insert_new_node_on_input(node, "Reshape", [node.input[0], *shape.output])
        flat.skip_conversion = True
        graph.set_shape(flat.output[0], rows)
      TflFullyConnectedOp.to_tf(graph, node, **options)


def _litert_signature(model: bytes) -> Any:
  with warnings.catch_warnings(action="ignore"):  # It advertises the same runtime's own package.
    return tf.lite.Interpreter(model_content=model).get_signature_runner()


def _onnx_signature(model: bytes) -> Callable[..., Arrays]:
  runtime = extras.need("onnxruntime", "onnx")
  session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
  names = [output.name.removeprefix(_ONNX_OUTPUT) for output in session.get_outputs()]
  return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


def runner(kind: str, model: bytes) -> Callable[..., Arrays]:
  """The model's function, from [1, ...] arrays or tensors by name to arrays."""
  run = _onnx_signature(model) if kind == "onnx" else _litert_signature(model)
  return lambda **inputs: run(**{name: np.asarray(value) for name, value in inputs.items()})


def check(
  kind: str,
  model: bytes,
  saved_model: Callable[..., Tensors],
  policy: ServedPolicy,
  spec: specs.Spec,
) -> None:
  """Raises InputError unless the model follows `policy`'s SavedModel on random observations."""
  random = np.random.default_rng(0)
  described = policy.describe()["observation"]
  fields = {path: specs.Field.from_json(field) for path, field in described.items()}
  memory = {MEMORY: np.zeros([1, policy.memory_size], np.float32)} if policy.memory_size else {}
  texts = {policy.names[path]: path for path in fields.keys() & spec.text.keys()}
  text = _TEXT[: policy.text_bytes]
  strings = {name: np.array([text], object) for name in texts}
  encoded = {name: specs.encode_text(p, text, policy.text_bytes)[None] for name, p in texts.items()}
  chooses = any(field.classes for field in spec.action.values())
  with _errors_as_refusals(kind):
    run = runner(kind, model)
  found, expected = [], []
  for _ in range(_CHECKED_CHOICES if chooses else _CHECKED_STEPS):
    step = memory | {
      policy.names[path]: _draw(field, spec.statistics.get(path), random)
      for path, field in fields.items()
      if path not in spec.text
    }
    with _errors_as_refusals(kind):
      found.append(run(**step, **encoded))
    outputs = saved_model(**{name: tf.constant(v) for name, v in (step | strings).items()})
    expected.append({name: value.numpy() for name, value in outputs.items()})
    memory = {name: expected[-1][name] for name in memory}
  for name in expected[0]:
    ours, theirs = (np.array([s[name] for s in steps], np.float64) for steps in (found, expected))
    gap = np.abs(ours - theirs)
    close = gap <= _RELATIVE_TOLERANCE * np.abs(theirs).max(axis=0) + _ABSOLUTE_TOLERANCE
    # Rounding may break one near tie the other way.
    if sum(not step.all() for step in close) > (1 if chooses else 0):
      raise _refusal(kind, f"its `{name}` differs from the SavedModel's by {gap.max():.3g}")


@contextlib.contextmanager
def _errors_as_refusals(kind: str) -> Iterator[None]:
  try:
    yield
  except (errors.InputError, OSError):
    raise
  except Exception as error:  # The converters and runtimes have no public class of errors.
    raise _refusal(kind, error) from None


def _refusal(kind: str, cause: Exception | str) -> errors.InputError:
  line = str(cause).strip().partition("\n")[0].rstrip(".")
  return errors.InputError(
    f"--format={kind} cannot hold this policy: {line}. Export it with --format=saved_model."
  )


def _draw(field: specs.Field, seen: specs.Statistics | None, random: Any) -> np.ndarray:
  """A random [1, ...] observation, on the scale of the training data where that is known."""
  if field.classes:
    value = random.integers(field.classes) + np.array(field.start or 0)
  elif field.dtype in ("bool", "uint8"):
    value = random.integers(2 if field.dtype == "bool" else 256, size=field.size)
  elif seen and seen.mean.size == field.size:
    value = random.normal(seen.mean, np.sqrt(seen.variance))
  else:
    value = random.normal(size=field.size)
  return np.reshape(value, [1, *field.shape]).astype(field.dtype)
