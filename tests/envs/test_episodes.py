import json
import pathlib

import numpy as np
import pytest

from tests.envs import toys
from trainer import errors
from trainer.envs import episodes, gym, wrappers

FIXTURE = pathlib.Path(__file__).parent.parent / "fixtures" / "episodes_v1.json"
RECALL = "trainer.envs.recall:Recall-v0"


@pytest.mark.parametrize(
  "settings",
  [
    {},
    {"vectorize": False},
    {"processes": 1},
    {"id": "Pendulum-v1"},
    {"id": "FrozenLake-v1"},  # Its steps are random too.
    {"id": RECALL, "wrappers": [wrappers.FrameStack(2)]},
  ],
  ids=["native", "separate", "subprocess", "continuous", "slippery", "stacked"],
)
def test_resuming_on_another_division_changes_nothing(settings, tmp_path, caplog):
  env, random = gym.Gym(**settings), np.random.default_rng(0)
  field = env.fields["action"]
  actions = random.uniform(0, 2, (150, 5, *field.shape)).astype(field.dtype)
  with env.open(range(5), 3) as batch:
    expected = toys.play(batch, actions)
  saved = {}
  for ids in range(2), range(2, 5):
    with env.open(ids, 3) as batch:
      np.testing.assert_array_equal(toys.play(batch, actions[:70, ids]), expected[:70, ids])
      saved |= batch.save()
  np.savez(tmp_path / "saved.npz", **saved)
  for ids in range(4), range(4, 5):
    with env.open(ids, 3) as batch, np.load(tmp_path / "saved.npz") as arrays:
      batch.restore(arrays)
      again = batch.save()
      assert again and all(np.array_equal(again[key], saved[key]) for key in again)
      np.testing.assert_array_equal(toys.play(batch, actions[70:, ids]), expected[70:, ids])
  assert "did not repeat" not in caplog.text


@pytest.mark.parametrize("processes", [0, 1])
def test_an_environment_that_does_not_repeat_is_named_and_starts_anew(processes, caplog):
  with gym.Gym(factory=toys.Forgetful, processes=processes).open(range(4, 6), 0) as batch:
    batch.step(toys.act(0, 0))
    batch.restore(batch.save())
    assert "Forgetful did not repeat the saved episodes of copies 4, 5." in caplog.text
    np.testing.assert_array_equal(batch.observation["observation"][:, 1], [0, 0])
    np.testing.assert_array_equal(batch.step(toys.act(0, 0)).reward, [1, 1])


def test_a_copy_that_was_not_saved_is_reported_and_the_rest_resume(caplog):
  env = gym.Gym(factory=toys.Counter)
  with env.open(range(1), 0) as first, env.open(range(2), 0) as second:
    first.step(toys.act(0))
    second.restore(first.save())
    np.testing.assert_array_equal(second.observation["observation"][:, 1], [1, 0])
  assert "of copies 1." in caplog.text


def test_seeds_differ_by_run_copy_and_episode():
  seeds = {episodes.episode_seed(*each) for each in np.ndindex(12, 12, 12)}
  assert len(seeds) == 12**3 and min(seeds) >= 0 and max(seeds) < 2**31


def test_format_1_is_still_read_and_a_later_one_is_refused(caplog):
  saved = {key: np.array(value) for key, value in json.loads(FIXTURE.read_text()).items()}
  with gym.Gym(RECALL, {"cues": 100}).open(range(2), 0) as batch:
    batch.restore(saved)  # Copy 1 has just seen its cue, so its checksum tests the seed too.
    assert "did not repeat" not in caplog.text
    assert batch.observation["observation/clock"][0, 0] == pytest.approx(2 / 3)
    saved["0/position"][0] = 2
    with pytest.raises(errors.InputError, match="format 2"):
      batch.restore(saved)
