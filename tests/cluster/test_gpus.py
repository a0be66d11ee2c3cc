"""How GPUs are found and divided. The driver, and TensorFlow's list of devices, are stand-ins."""

import ctypes
import types

import pytest
import tensorflow as tf

from trainer import errors
from trainer.cluster import gpus, strategy
from trainer.cluster.layout import ClusterLayout
from trainer.system import cuda

SECOND = "GPU-01000000-0000-0000-0000-000000000000"


class Driver:
  """The calls of libcuda that are used."""

  def __init__(self, count, status):
    self.cuInit = lambda flags: status
    self.cuDeviceGetCount = lambda out: self._store(out._obj, count)
    self.cuDeviceGet = lambda out, ordinal: self._store(out._obj, ordinal)
    self.cuDeviceGetUuid_v2 = lambda out, device: self._store(out, bytes([device.value]))

  def _store(self, out, value):
    out.value = value
    return 0


@pytest.fixture
def machine(monkeypatch):
  """Gives the driver `count` GPUs. Returns a list that follows TensorFlow's visible ones."""

  def make(count, status=0, has_libraries=True):
    found = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(count)]
    found *= has_libraries
    visible = list(found)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver(count, status))
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: found)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: visible)
    monkeypatch.setattr(
      tf.config, "set_visible_devices", lambda own, kind: visible.__setitem__(slice(None), own)
    )
    return visible

  yield make
  tf.config.experimental.enable_tensor_float_32_execution(True)


def test_a_gpu_that_tensorflow_cannot_use_is_refused_unless_it_is_hidden(machine, monkeypatch):
  machine(1, has_libraries=False)
  with pytest.raises(errors.InputError, match=r"(?s)\[cuda\].*CUDA_VISIBLE_DEVICES"):
    gpus.usable()
  monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
  assert gpus.usable() == {}


def test_a_broken_driver_is_refused_unless_it_is_hidden(machine, monkeypatch):
  machine(0, status=803)
  with pytest.raises(errors.InputError, match=r"803.*CUDA_VISIBLE_DEVICES"):
    gpus.usable()
  monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
  assert gpus.usable() == {}


@pytest.mark.parametrize("status", [34, 100])
def test_a_driver_without_a_gpu_leaves_the_cpu(machine, status):
  machine(0, status)
  assert gpus.usable() == {}


def test_no_driver_leaves_the_cpu(monkeypatch):
  monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
  monkeypatch.setattr(cuda, "DRIVER", "libabsent.so")
  assert cuda.gpus() == []


def test_float32_is_float32_and_a_gpu_that_the_user_hid_stays_hidden(machine):
  visible = machine(2)
  del visible[0]
  assert gpus.usable() == {SECOND: visible[0]}
  assert not tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize(
  ("seen", "shares", "nccl"),
  [
    (["", ""], ["", ""], False),
    (["abcd", "abcd"], ["ab", "cd"], True),
    (["abc", "abc"], ["a", "b"], True),
    (["ab", "ab", "ab"], ["a", "b", "a"], False),
    (["ab", "cd", "ab", "cd"], ["a", "c", "b", "d"], True),  # Two hosts.
    (["a", "b"], ["a", "b"], True),  # The scheduler has divided them.
    (["ab", "bc"], ["ab", "bc"], False),
  ],
)
def test_workers_divide_the_gpus_that_they_all_see(seen, shares, nccl):
  divided = gpus.divide([list(names) for names in seen])
  assert ["".join(share) for share in divided] == shares
  assert gpus.suit_nccl(divided) == nccl


@pytest.mark.parametrize(("count", "own", "nccl"), [(2, "GPU:1", True), (1, "GPU:0", False)])
def test_the_second_of_two_workers_takes_its_gpu(machine, monkeypatch, count, own, nccl):
  visible, layout = machine(count), ClusterLayout.local(2, 0, False).seen_by("worker:1")
  twins = types.SimpleNamespace(reduce=lambda stage, value, op: value * 2)
  monkeypatch.setattr(strategy, "_join_workers", lambda *arguments: arguments[2:])
  assert strategy.create(layout, twins, 1.0, False, None) == ("GPU", 1, nccl)
  assert [gpu.name for gpu in visible] == [f"/physical_device:{own}"]
