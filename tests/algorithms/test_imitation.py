import io
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import trainer
from tests import harness, marks
from tools import runs
from trainer.data import catalog
from trainer.learner.settings import Run
from trainer.run import assemble
from trainer.rundir.checkpoint import Checkpoint

SERVE = """
import json, sys
import numpy as np, tensorflow as tf
model, arrays = tf.saved_model.load(sys.argv[1]), dict(np.load(sys.argv[2]))
assert "trainer" not in sys.modules and "tensorflow_probability" not in sys.modules
greedy = model.signatures["serving_default"](**arrays)
one = model.signatures["serving_default"](**{name: value[:1] for name, value in arrays.items()})
samples = [model.signatures["sample"](seed=[0, seed], **arrays) for seed in (1, 1, 2)]
print(json.dumps([{n: v.numpy().tolist() for n, v in x.items()} for x in [greedy, one, *samples]]))
"""


def png(shade):
  Image.new("RGB", (12, 10), (shade,) * 3).save(buffer := io.BytesIO(), "PNG")
  return buffer.getvalue()


@pytest.mark.slow
def test_nested_data_with_images_text_and_mixed_actions_trains_and_exports(tmp_path):
  random = np.random.default_rng(0)
  fields = {"action/arm/push": trainer.Field((1,), low=(10.0,), high=(30.0,))}
  with trainer.RolloutWriter(tmp_path / "data", fields) as writer:
    for _ in range(20):
      bright, position = random.integers(2, size=20), random.uniform(-60, 60, [20, 1])
      observation = {
        "Left camera": {"rgb": [png(255 * int(b)) for b in bright]},
        "position": position,
        "action_mask": {"grip": np.tile([True, True, False], [20, 1])},
        "instruction": ["pick it up"] * 20,
      }
      action = {"grip": bright, "arm": {"push": 20 + position / 8}}
      writer.add_episode(observation, action)
  more = "Run.epochs = 15", "Optimizer.learning_rate = 0.01", "Inputs.picture_size = (8, 8)"
  more += ("Imitation.augmentations = [@random_shift, @random_intensity]",)
  result = harness.train(
    tmp_path / "run", *harness.IMITATION, harness.paths(tmp_path / "data"), *more
  )
  best = result["best_metrics"]
  assert best["validation/accuracy"] == 1 and best["validation/action_error"] < 2  # Of 19.
  assert best["validation/illegal_share"] == 0

  raw = {
    "Left camera/rgb": np.full([3, 10, 12, 3], np.reshape([0, 255, 0], [3, 1, 1, 1]), np.uint8),
    "position": np.array([[-40], [0], [40]], np.float32),
    "action_mask/grip": np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]], bool),
  }
  names = json.loads((tmp_path / "run/export/lockstep.json").read_text())["names"]
  np.savez(tmp_path / "in.npz", **{names[f"observation/{path}"]: v for path, v in raw.items()})
  command = [sys.executable, "-c", SERVE, tmp_path / "run/export", tmp_path / "in.npz"]
  greedy, one, *samples = json.loads(subprocess.check_output(command, cwd=tmp_path))
  agent = assemble.trained(Run(), Checkpoint.find(tmp_path / "run"))
  expected, *_ = agent.act(raw, np.zeros([3, 0], np.float32), None)
  assert greedy["grip"] == expected["grip"].numpy().tolist() == [0, 1, 2]
  np.testing.assert_allclose(greedy["arm_push"], expected["arm/push"], rtol=1e-5)
  np.testing.assert_allclose(greedy["arm_push"], [[15], [20], [25]], atol=2)
  np.testing.assert_allclose(one["arm_push"], greedy["arm_push"][:1], rtol=1e-5)
  assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_learns_with_float32_weights(tmp_path, precision):
  data = harness.paths(harness.write_linear(tmp_path / "data", 20))
  more = f"Run.precision = '{precision}'", "Run.epochs = 6", "Optimizer.learning_rate = 0.02"
  row = harness.train(tmp_path / "run", *harness.IMITATION, data, *more)["metrics"]
  assert (
    row["validation/action_error"]
    < 0.05 * runs.rows(tmp_path / "run")[0]["validation/action_error"]
  )
  assert harness.weights(tmp_path / "run")["policy/network/torso/dense/0/kernel"].dtype == "float32"
  assert ("optim/loss_scale" in row) == (precision == "mixed_float16")


@pytest.mark.slow
def test_a_recurrent_policy_recalls_a_cue_from_an_earlier_sequence(tmp_path):
  with trainer.RolloutWriter(tmp_path / "data") as writer:
    for cue in np.random.default_rng(0).integers(2, size=200):
      writer.add_episode(np.array([[2.0 * cue - 1], [0], [0], [0], [0]]), [cue] * 5)
  more = "Policy.memory = 8", "Imitation.sequence_length = 2", "Optimizer.learning_rate = 0.03"
  row = harness.train(
    tmp_path / "run", *harness.IMITATION, harness.paths(tmp_path / "data"), *more, "Run.epochs = 5"
  )["metrics"]
  assert (row["validation/accuracy"], row["validation/count"]) == (1, 50)
  assert row["validation/perplexity"] == pytest.approx(np.exp(row["validation/cross_entropy"]))


@pytest.mark.slow
def test_bridge_trains_from_its_cameras(tmp_path, shared_data, monkeypatch):
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
  data = (
    harness.paths(shared_data / "rlds/bridge_dataset"),
    "Records.observation = ['image_0', 'image_1']",
  )
  harness.train(tmp_path / "run", "gin/imitation.gin", *data)
  _, first, *_, last = runs.rows(tmp_path / "run")
  assert (last["train/count"], last["validation/count"]) == (230, 20)
  assert last["train/action_error"] < 0.5 * first["train/action_error"]


@pytest.mark.parametrize("folds", [[0], marks.slow([0, 1, 2, 3])])
def test_kitchen_generalises_to_an_episode_that_it_has_not_seen(tmp_path, shared_data, folds):
  source = str(shared_data / "rlds/tf_agents_kitchen")
  (dataset,) = catalog.resolve(source, options=catalog.ImportOptions(), cache_dir=str(tmp_path))
  episodes, ratios = list(dataset.read_episodes()), []
  for number, episode in enumerate(episodes):
    with trainer.RolloutWriter(tmp_path / f"episode{number}", dataset.fields) as writer:
      writer.add_episode(episode["observation"], episode["action"])
  for fold in folds:
    rest = [number for number in range(4) if number != fold]
    split = harness.paths(*(tmp_path / f"episode{number}" for number in rest))
    held_out = harness.paths(tmp_path / f"episode{fold}", setting="validation_paths")
    # The last epoch, not the best: choosing by the held-out episode would flatter the result.
    row = harness.train(tmp_path / f"run{fold}", "gin/imitation.gin", split, held_out)["metrics"]
    mean = np.concatenate([episodes[number]["action"] for number in rest]).mean(axis=0)
    ratios.append(
      row["validation/action_error"] / np.square(episodes[fold]["action"] - mean).mean()
    )
  print("error relative to predicting the mean:", np.round(ratios, 3), np.mean(ratios))
  assert np.mean(ratios) <= (0.25 if len(folds) == 4 else 0.41)  # Ridge regression gets 0.41.


@pytest.mark.parametrize("named", [False, True])
def test_an_rlds_validation_split_is_used_when_its_files_are_there(tmp_path, shared_data, named):
  source, copy = shared_data / "rlds/bridge_dataset/1.0.0", tmp_path / "bridge"
  copy.mkdir()
  for path in source.iterdir():
    (copy / path.name).symlink_to(path)
  (shard,) = source.glob("*-train.*")
  first_record = next(iter(tf.data.TFRecordDataset(str(shard)))).numpy()
  with tf.io.TFRecordWriter(str(copy / shard.name.replace("train", "val"))) as writer:
    writer.write(first_record)
  info = json.loads((source / "dataset_info.json").read_text())
  for split in info["splits"]:
    split["shardLengths"] = ["25" if split["name"] == "train" else "1"]
  (copy / "dataset_info.json").unlink()
  (copy / "dataset_info.json").write_text(json.dumps(info))
  settings = f"Records.cache_dir = {str(tmp_path / 'cache')!r}", "Records.observation = 'state'"
  settings += (harness.paths(copy, setting="validation_paths"),) * named
  row = harness.train(tmp_path / "run", *harness.IMITATION, harness.paths(copy), *settings)[
    "metrics"
  ]
  assert (row["train/count"], row["validation/count"]) == (250, 10)


def test_a_users_own_examples_train_through_a_field_map_in_gin(tmp_path):
  with tf.io.TFRecordWriter(str(tmp_path / "steps.tfrecord"), "GZIP") as writer:
    for step in range(60):
      example = tf.train.Example()
      example.features.feature["q"].float_list.value.append(step % 2)
      example.features.feature["command"].int64_list.value.append(step % 2)
      example.features.feature["run"].int64_list.value.append(step // 6)
      writer.write(example.SerializeToString())
  settings = "Records.field_map = {'observation': 'q', 'action': 'command', 'episode_id': 'run'}"
  cache, data = f"Records.cache_dir = {str(tmp_path / 'cache')!r}", tmp_path / "steps.tfrecord"
  row = harness.train(tmp_path / "run", *harness.IMITATION, harness.paths(data), settings, cache)[
    "metrics"
  ]
  assert (row["validation/accuracy"], row["validation/count"]) == (1, 6)
