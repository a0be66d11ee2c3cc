"""Checks traced functions against the GPU kernels that TensorFlow's wheel registers.

The registry tells whether a kernel exists for an op and its types. It does not tell whether that
kernel accepts the op's shapes and other attributes, nor how fast or how repeatable it is.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from trainer.learner import calls
from trainer.learner.runtime import Runtime

_GRAPH = ("GPU", "DEFAULT")  # A DEFAULT kernel serves any device that has none of its own.
_XLA = ("XLA_GPU_JIT",)


@dataclasses.dataclass
class KernelReport:
  """Ops, each with its types, as in "Cumsum(int32)".

  Attributes:
    checked: all that were looked up.
    failing: those that would stop a run on a GPU.
    on_host: those outside XLA that have no GPU kernel, which TensorFlow would run on the CPU.
  """

  checked: set[str] = dataclasses.field(default_factory=set)
  failing: set[str] = dataclasses.field(default_factory=set)
  on_host: set[str] = dataclasses.field(default_factory=set)

  def add_variable(self, dtype: tf.DType) -> None:
    node = tf.compat.v1.NodeDef(op="VarHandleOp")
    node.attr["dtype"].type = dtype.as_datatype_enum
    self._add_node(node, in_xla=False)

  def add_function(self, function: Any) -> None:
    """Adds every trace of a `tf.function`, with the functions, loops and branches inside it."""
    for concrete in function._list_all_concrete_functions():
      library = {f.signature.name: f for f in concrete.graph.as_graph_def().library.function}
      waiting, seen = [(concrete.function_def, False)], set()
      while waiting:
        body, in_xla = waiting.pop()
        in_xla |= "_XlaMustCompile" in body.attr and body.attr["_XlaMustCompile"].b
        for node in body.node_def:
          self._add_node(node, in_xla)
          called = {(name, in_xla) for name in _called_by(node)} - seen
          waiting += [(library[name], in_xla) for name, _ in called]
          seen |= called

  def _add_node(self, node: Any, in_xla: bool) -> None:
    types = {a.name: _types(node, a) for a in _definition(node.op).attr if "type" in a.type}
    names = sorted({tf.as_dtype(t).name for found in types.values() for t in found})
    label = f"{node.op}({', '.join(names)})" + " in XLA" * in_xla
    self.checked.add(label)
    for constraints in _kernels(node.op, _XLA if in_xla else _GRAPH):
      if all(types.get(name, set()) <= allowed for name, allowed in constraints.items()):
        return
    # An op cannot leave its variable's device, and a part of an XLA function cannot leave the rest.
    arguments = [*_definition(node.op).input_arg, *_definition(node.op).output_arg]
    tied = any(argument.type == tf.resource.as_datatype_enum for argument in arguments)
    (self.failing if in_xla or tied else self.on_host).add(label)


@contextlib.contextmanager
def watching() -> Iterator[KernelReport]:
  """Reports, once it ends, on every variable and every compiled function that a run made in it."""
  report, functions, compile_function = KernelReport(), [], Runtime._graph_function

  def make_variable(create: Any, **options: Any) -> Any:
    variable = create(**options)
    report.add_variable(variable.dtype)
    return variable

  def make_function(*arguments: Any, **options: Any) -> Any:
    functions.append(compile_function(*arguments, **options))
    return functions[-1]

  with (
    tf.variable_creator_scope(make_variable),
    mock.patch.object(Runtime, "_graph_function", make_function),
  ):
    yield report
  for function in functions:
    if isinstance(function, calls.DirectFunction):  # Not under `Run.eager`.
      report.add_function(function)


def _called_by(node: Any) -> list[str]:
  named = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
  return [name for name in named if name]


def _types(node: Any, attribute: Any) -> set[int]:
  value = node.attr.get(attribute.name, attribute.default_value)
  return {value.type, *value.list.type} - {0}


@functools.cache
def _definition(op: str) -> Any:
  return op_def_registry.get(op)


@functools.cache
def _kernels(op: str, devices: tuple[str, ...]) -> list[dict[str, set[int]]]:
  """For each of an op's kernels, the types that it allows for each attribute."""
  if devices == _XLA:
    _register_xla_kernels()
  return [
    {rule.name: set(rule.allowed_values.list.type) for rule in kernel.constraint}
    for kernel in kernels.get_registered_kernels_for_op(op).kernel
    if kernel.device_type in devices and not kernel.label
  ]


@functools.cache
def _register_xla_kernels() -> None:
  """They appear, for every back end, when XLA first sees a function."""
  function = tf.function(lambda x: -x, jit_compile=True, autograph=False)
  function.experimental_get_compiler_ir(tf.zeros([]))()
