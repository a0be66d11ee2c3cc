"""Finds the GPUs that TensorFlow can use, and divides them among the workers that see them."""

import platform
from collections.abc import Sequence

import tensorflow as tf

from trainer import errors
from trainer.system import cuda, extras


def usable() -> dict[str, tf.config.PhysicalDevice]:
  """TensorFlow's visible GPUs, by a name that is unique in the cluster. Call it before any op.

  Raises:
    InputError: if the driver has a GPU and TensorFlow would fall back to the CPU.
  """
  names, found = cuda.gpus(), tf.config.list_physical_devices("GPU")
  if names and not found:
    raise errors.InputError(
      f"This machine has {len(names)} NVIDIA GPU(s), but TensorFlow cannot load CUDA's libraries. "
      f"{extras.how_to_install('cuda')} {cuda.ON_THE_CPU}"
    )
  if found:
    # TF32 keeps 10 bits of each factor. `Run.precision` is the way to trade precision for speed.
    tf.config.experimental.enable_tensor_float_32_execution(False)
  names = names or [f"{platform.node()}{gpu.name}" for gpu in found]  # Another maker's.
  visible = tf.config.get_visible_devices("GPU")
  return {name: gpu for name, gpu in zip(names, found, strict=False) if gpu in visible}


def divide(seen: Sequence[list[str]]) -> list[list[str]]:
  """From the GPUs that each worker sees to those that it uses.

  Workers that see the same ones get an equal number each, or share them if there are too few.
  """
  shares = []
  for rank, names in enumerate(seen):
    place, each = seen[:rank].count(names), len(names) // seen.count(names)
    if names and not each:
      shares.append([names[place % len(names)]])
    else:
      shares.append(names[place * each : (place + 1) * each])
  return shares


def suit_nccl(shares: Sequence[list[str]]) -> bool:
  """Whether every replica has a GPU to itself: NCCL refuses two ranks on one."""
  used = [name for share in shares for name in share]
  return all(shares) and len(set(used)) == len(used)
