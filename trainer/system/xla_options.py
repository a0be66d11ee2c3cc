"""The options of XLA's CPU compiler, of which TensorFlow has one set for the whole process."""

import contextlib
import ctypes
import os

_SCHEDULER = "--xla_cpu_enable_concurrency_optimized_scheduler"
# A loop over no more bytes than this becomes one kernel, and not one for each operation.
_SMALL_LOOP = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold"
# Eigen's convolutions are faster than YNNPACK's, most of all for the gradient of the weights.
_LIBRARIES = "--xla_cpu_experimental_ynn_fusion_type=-individual_convolution"

GENERAL = f"{_LIBRARIES} {_SCHEDULER}=true {_SMALL_LOOP}=1024"
# For operations so small that handing one to another thread costs more than it saves.
SERIAL = f"{_LIBRARIES} {_SCHEDULER}=false {_SMALL_LOOP}=10000000"


def use(options: str) -> None:
  """Sets them for what is compiled from now on. The user's own `XLA_FLAGS` take precedence.

  TensorFlow must have been imported. A build that hides XLA's parser keeps XLA's defaults.
  """
  own = os.environ.get("XLA_FLAGS")
  with contextlib.suppress(OSError, AttributeError):
    parse = ctypes.CDLL("libtensorflow_framework.so.2")["_ZN3xla28ParseDebugOptionFlagsFromEnvEb"]
    os.environ["XLA_FLAGS"] = options
    parse(True)
    del os.environ["XLA_FLAGS"]  # So that no subprocess inherits them, and no other copy of XLA.
    os.environ.update({} if own is None else {"XLA_FLAGS": own})
    parse(True)
