"""Where and how graph code runs: the strategy, and XLA."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import ops

from trainer.data.specs import Tensors
from trainer.learner import allocator, calls, numbering
from trainer.learner.exchange import Exchange, Peers, cheapest, ring_sum
from trainer.learner.workload import Workload
from trainer.system import xla_options

# The most work in one call: a few seconds' worth, since a run can stop only between calls.
_CALL_FLOPS = {"CPU": 2e11, "GPU": 5e13}


@dataclasses.dataclass
class Runtime:
  """Compiles functions, and runs them on every replica.

  A collective cannot be inside an XLA function on a CPU. So the work between two collectives is
  wrapped by `compile`, and the whole by `fuse`, which is XLA as well if there is only one replica
  and the update may be in an XLA loop.

  Attributes:
    strategy: the distribution strategy.
    jit: whether to use XLA.
    eager: whether to build no graphs at all.
    exchange: see `Run.exchange`.
    functions: all that were compiled, to count their traces.
    workload: that of an update, once the learner has been made.
  """

  strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)
  jit: bool = True
  eager: bool = False
  exchange: Exchange | None = None
  functions: list[Any] = dataclasses.field(default_factory=list)
  workload: Workload = dataclasses.field(default_factory=Workload)

  def __post_init__(self) -> None:
    allocator.keep_freed_memory()
    xla_options.use(xla_options.GENERAL)

  @property
  def replicas(self) -> int:
    return self.strategy.num_replicas_in_sync

  @property
  def local_replicas(self) -> int:
    return len(self.strategy.extended.worker_devices) if self.replicas > 1 else 1

  @property
  def loops_in_xla(self) -> bool:
    """On a CPU, a convolution's gradient is up to 20 times slower inside an XLA loop."""
    return not (self.workload.convolves and _device() == "CPU")

  @property
  def longest_call(self) -> int:
    """The most updates that one call should make. Workers' own values may differ."""
    return max(1, int(_CALL_FLOPS[_device()] / max(1, self.workload.flops)))

  def function(self, fn: Callable[..., Any], jit: bool = True) -> Any:
    """A graph function that is called from Python."""
    function = self._graph_function(fn, jit)
    if self.eager or not (jit and self.jit):
      return function
    return calls.TunedFunction(function, function.get_concrete_function)

  def fuse(self, fn: Callable[..., Any]) -> Any:
    """Wraps a function that is called from Python, and may hold collectives."""
    return self._graph_function(fn, jit=self._fuses)

  def compile(self, fn: Callable[..., Any]) -> Any:
    """Wraps a part of a fused function that holds no collective."""
    return self.function(fn, jit=True) if self.jit and not self._fuses else fn

  def _graph_function(self, fn: Callable[..., Any], jit: bool) -> Any:
    if self.eager:
      return fn
    traced = numbering.on_its_own(fn)
    self.functions.append(tf.function(traced, autograph=False, jit_compile=jit and self.jit))
    return calls.DirectFunction(self.functions[-1])

  @property
  def _fuses(self) -> bool:
    return self.replicas == 1 and self.loops_in_xla

  def lean_function(
    self, fn: Callable[..., Tensors], signature: list[tf.TensorSpec]
  ) -> tuple[Callable[[list[Any]], Tensors], Tensors]:
    """Compiles a small function that is called very often, from a list of arrays to tensors.

    Returns it, and stand-ins for its results. `tf.function` spends several times as long on
    matching its arguments as a small network takes to run, so this goes straight to the runtime.
    """
    dtypes = [spec.dtype for spec in signature]
    if self.eager:

      def call_eagerly(arrays: list[Any]) -> Tensors:
        return {name: tf.identity(v) for name, v in fn(*map(tf.cast, arrays, dtypes)).items()}

      return call_eagerly, self.shapes_of(fn, *signature)
    concrete = self.function(fn, jit=True).get_concrete_function(*signature)
    names, captured = sorted(concrete.structured_outputs), concrete.captured_inputs
    atomic, eager = concrete.inference_fn, context.context()
    types = [dtype.as_numpy_dtype for dtype in dtypes]
    host = ops.EagerTensor(0, "").device  # With its name, a tensor is made in a third of the time.

    def call(arrays: list[Any]) -> Tensors:
      inputs = [
        ops.EagerTensor(np.asarray(array, dtype), host)
        for array, dtype in zip(arrays, types, strict=True)
      ]
      outputs = execute.quick_execute(atomic.name, len(names), inputs + captured, None, eager)
      return dict(zip(names, outputs, strict=True))

    return calls.TunedFunction(call, lambda _: concrete), concrete.structured_outputs

  def shapes_of(self, fn: Callable[..., Any], *signature: Any) -> Any:
    """Stand-ins for the results of `fn`, from tracing it, or if eager from running it on zeros."""
    if self.eager:
      return fn(*tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), signature))
    return tf.function(fn, autograph=False).get_concrete_function(*signature).structured_outputs

  def on_replicas(self, fn: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Calls `fn` on each replica of this worker, and returns the results in order."""
    if self.replicas == 1:
      return (fn(*args),)
    results = self.strategy.run(tf.autograph.experimental.do_not_convert(fn), args)
    return self.strategy.experimental_local_results(results)

  def replica(self) -> int:
    """Within `on_replicas`, the caller's number among all replicas."""
    if self.replicas == 1:
      return 0
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))

  def all_sum(self, value: tf.Tensor, purpose: str) -> tf.Tensor:
    """Within `on_replicas`, the sum over all replicas. Each in a function needs its own purpose."""
    if self.replicas == 1:
      return value
    flat, peers = tf.reshape(value, [-1]), Peers(purpose, self.replica(), self.replicas)
    total = self._exchange_for(flat.shape[0])(flat, peers)
    with tf.control_dependencies(peers.sent):
      return tf.reshape(total, value.shape)

  def worker_sum(self, value: tf.Tensor) -> tf.Tensor:
    """Within `on_replicas`, the sum over this worker's replicas."""
    if self.local_replicas == 1:
      return value
    return tf.distribute.get_replica_context().merge_call(
      lambda strategy, each: tf.add_n(strategy.experimental_local_results(each)), (value,)
    )

  def sum_over_workers(self, value: tf.Tensor, purpose: str) -> tf.Tensor:
    """Outside `on_replicas`, the sum of one value from each worker."""

    def contribute() -> tf.Tensor:
      is_first = self.replica() % self.local_replicas == 0
      return self.all_sum(tf.identity(value) if is_first else tf.zeros_like(value), purpose)

    return self.on_replicas(contribute)[0]

  def _exchange_for(self, size: int) -> Exchange:
    if tf.executing_eagerly():  # A message would wait for its receiver, who is sending too.
      return ring_sum
    if self.exchange:
      return self.exchange
    # The strategy knows best how to reach GPUs, and the devices of one worker.
    if _device() == "GPU" or self.local_replicas > 1:
      return ring_sum
    return cheapest(size, self.replicas)

  @contextlib.contextmanager
  def creating_variables(self) -> Iterator[None]:
    """Variables made here are mirrored, and each replica writes only to its own copy.

    Keras asks for some to be aggregated on write, which would put a collective inside XLA.
    """

    def unaggregated(create: Callable[..., Any], **options: Any) -> Any:
      local = {
        "aggregation": tf.VariableAggregation.NONE,
        "synchronization": tf.VariableSynchronization.AUTO,
      }
      return create(**options | local)

    with self.strategy.scope(), tf.variable_creator_scope(unaggregated):
      yield


def _device() -> str:
  return "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
