import gzip
import struct
import zlib

import numpy as np
import pytest

from trainer.data import tfrecord
from trainer.errors import InputError

# The first length, 0x8B1F, is stored as the two bytes that begin a gzip file.
PAYLOADS = [b"x" * 0x8B1F, b"", b"third"]
WHOLE = b"".join(map(tfrecord.frame, PAYLOADS))


def read(path, **options):
  return [record.payload for record in tfrecord.records(str(path), **options)]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_reads_what_tensorflow_writes_whatever_the_name(tmp_path, compression):
  import tensorflow as tf

  with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord"), compression) as out:
    for payload in PAYLOADS:
      out.write(payload)
  assert read(tmp_path / "a.tfrecord") == PAYLOADS
  assert read(tmp_path / "a.tfrecord", start=2) == PAYLOADS[2:]


def test_parses_tensorflows_example():
  import tensorflow as tf

  example = tf.train.Example()
  example.features.feature["f"].float_list.value.extend(np.arange(40) / 2)
  example.features.feature["i"].int64_list.value.extend([-1, 2**40])
  example.features.feature["b"].bytes_list.value.extend([b"\0", b""])
  example.features.feature["none"].float_list.SetInParent()
  features = tfrecord.parse(example.SerializeToString(), "a", 0)
  assert {key: list(tfrecord.values(features[key])) for key in features} == {
    "f": list(np.arange(40) / 2),
    "i": [-1, 2**40],
    "b": [b"\0", b""],
    "none": [],
  }


@pytest.mark.parametrize("cut", range(1, 21))
def test_a_cut_anywhere_in_the_last_record_is_named_or_counted(tmp_path, cut):
  path = tmp_path / "a.tfrecord"
  path.write_bytes(WHOLE[:-cut])
  with pytest.raises(InputError, match=r"a\.tfrecord: record 2 is cut short"):
    read(path)
  losses = {}
  assert read(path, losses=losses) == PAYLOADS[:2]
  assert losses == {str(path): {"2": 21 - cut}}


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_a_cut_compressed_file(tmp_path, compress):
  (tmp_path / "a").write_bytes(compress(WHOLE)[:-15])
  with pytest.raises(InputError, match="record 2 is cut short"):
    read(tmp_path / "a")


def test_skipping_goes_on_after_a_bad_payload(tmp_path):
  (tmp_path / "a").write_bytes(WHOLE.replace(b"xx", b"xy", 1))
  with pytest.raises(InputError, match="record 0 fails its checksum"):
    read(tmp_path / "a")
  assert read(tmp_path / "a", losses={}) == PAYLOADS[1:]


def test_an_oversized_record_is_refused_from_its_header(tmp_path):
  length = struct.pack("<Q", 1 << 40)
  (tmp_path / "a").write_bytes(gzip.compress(length + tfrecord._checksum(length)))
  with pytest.raises(InputError, match="over the limit of 1 GiB"):
    read(tmp_path / "a")
