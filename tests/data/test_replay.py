import functools
import io
import pathlib
import re

import numpy as np
import pytest
from PIL import Image

from trainer.data import specs
from trainer.data.format import Dataset
from trainer.data.lanes import Lanes
from trainer.data.replay import Replay
from trainer.data.writer import RolloutWriter
from trainer.errors import InputError, LockstepError

FIXTURE = pathlib.Path(__file__).parent.parent / "fixtures" / "replay_v1.npz"
KINDS = ["uniform", "proportional", "rank"]
ENVS = 7


def steps_at(env, time, gaps=True):
  """Steps that are a function of where and when they happened. Episodes last 4 + env steps."""
  env, time = np.broadcast_arrays(env, time)
  age, episode = time % (4 + env), time // (4 + env)
  ends = age == 3 + env
  state = functools.partial(np.stack, axis=-1, dtype=np.float32)
  return {
    "observation/state": state([env, episode, age]),
    "observation/pixels": np.uint8(age)[..., None, None] * np.ones((8, 8), np.uint8),
    "next_observation/state": state([env, episode, age + 1]),
    "next_observation/pixels": np.uint8(age + 1)[..., None, None] * np.ones((8, 8), np.uint8),
    "action": env,
    "reward": np.float32(time),
    "terminated": ends & (episode % 2 == 0),
    "truncated": ends & (episode % 2 == 1),
    "first": age == 0,
    "weight": np.float32(((time + env) % 13 != 12) | (not gaps)),
    "extra/half": np.float16(age),
    "my key": np.stack([env, time], axis=-1),
  }


def feed(replay, lanes, start, stop, gaps=True, **options):
  envs = lanes.of_worker(ENVS)
  replay.add(steps_at(np.array(envs)[:, None], np.arange(start, stop), gaps), envs, ENVS, **options)


def held(replay):
  """The (env, time) of each step that a large sample finds."""
  batch = replay.sample(1, 20_000, 1, 0)
  return set(map(tuple, batch["my key"][batch["weight"] > 0].tolist()))


def table(priorities, **options):
  replay = Replay(Lanes(1), 0, **{"capacity": len(priorities)} | options)
  replay.add({"x": np.arange(len(priorities))[None]}, range(1), 1, np.array([priorities]))
  return replay


def assert_same(a, b):
  assert a.keys() == b.keys()
  for key in a:
    np.testing.assert_array_equal(a[key], b[key], err_msg=key, strict=True)


class Cluster:
  """The replays of several workers, with a checkpointer that keeps the chunks it has."""

  def __init__(self, workers, **options):
    self.lanes = [Lanes(4, rank, workers) for rank in range(workers)]
    self.replays = [Replay(lanes, 3, **options) for lanes in self.lanes]
    self.chunks = {}

  def round(self, number):
    batches = []
    for replay, lanes in zip(self.replays, self.lanes, strict=True):
      feed(replay, lanes, 3 * number, 3 * number + 3)
      if number % 23 == 22:
        replay.purge(0.5)
      batches.append(batch := replay.sample(2, 10, 5, number, number / 100))
      replay.update_priorities(batch["ids"], np.sin(batch["reward"][..., 0] + number))
    return {key: np.concatenate([b[key] for b in batches], axis=1) for key in batches[0]}

  def save(self):
    self.arrays, makers = {}, {}
    for replay in self.replays:
      arrays, chunks = replay.save()
      assert not self.arrays.keys() & arrays and not makers.keys() & chunks
      self.arrays |= arrays
      makers |= chunks
    written = {name: make() for name, make in makers.items() if name not in self.chunks}
    self.chunks = {name: (written | self.chunks)[name] for name in makers}
    return sum(len(chunk["rows"]) for chunk in written.values())

  def resumed(self, workers, **options):
    other = Cluster(workers, **options)
    other.chunks = self.chunks
    for replay in other.replays:
      replay.restore(self.arrays, self.chunks.__getitem__)
    return other


@pytest.mark.parametrize("seed", range(8))
def test_sequences_are_what_happened_and_stop_only_at_gaps(seed):
  random, lanes = np.random.default_rng(seed), Lanes(3)
  replay = Replay(lanes, seed, int(random.integers(3, 300)), KINDS[seed % 3])
  now, breaks = 0, []
  for step in range(25):
    count, continues = int(random.integers(1, 12)), random.random() < 0.8
    feed(replay, lanes, now, now + count, continues=continues)
    breaks += [] if continues else [now]
    now += count
    batch = replay.sample(2, 16, 6, step)
    env, time = batch["my key"][..., :1, 0], batch["my key"][..., :1, 1] + np.arange(6)
    expected = steps_at(env, time)
    broken = np.isin(time, breaks) & (np.arange(6) > 0)
    real = np.cumprod((expected["weight"] > 0) & (time < now) & ~broken, axis=-1) > 0
    assert real[..., 0].all()
    expected["truncated"][..., :-1] |= ~real[..., 1:] & ~expected["terminated"][..., :-1]
    for key, array in expected.items():
      np.testing.assert_array_equal(batch[key][real], array[real], err_msg=key, strict=True)
      assert not batch[key][~real].any()


def test_an_abandoned_episode_is_cut_and_keeps_its_own_successor():
  replay = Replay(Lanes(1), 0)
  for times in ([0, 1], [4, 5]):
    replay.add(steps_at([[0]], times), range(1), 1)
  batch = replay.sample(1, 50, 3, 0)
  row = batch["ids"][0].argmin()
  assert batch["truncated"][0, row].tolist() == [False, True, False]
  assert batch["next_observation/state"][0, row].tolist() == [[0, 0, 1], [0, 0, 2], [0, 1, 1]]


def test_the_oldest_go_first_and_purging_keeps_the_newest():
  lanes = Lanes(ENVS)
  replay = Replay(lanes, 0, capacity=10 * ENVS)
  feed(replay, lanes, 0, 25, gaps=False)
  assert (replay.size, replay.added) == (70, 175)
  assert held(replay) == {(env, time) for env in range(ENVS) for time in range(15, 25)}
  replay.purge(0.1, at_least=2 * ENVS)
  assert held(replay) == {(env, time) for env in range(ENVS) for time in (23, 24)}
  replay.purge(0)
  batch = replay.sample(1, 7, 2, 0)
  assert not batch["weight"].any() and not batch["importance"].any() and (batch["ids"] < 0).all()


def test_memory_is_flat_and_observations_are_stored_once():
  replay, sizes = Replay(Lanes(1), 0, capacity=500), []
  frame = lambda time: np.full((1, 1, 1000), time % 251, np.uint8)  # noqa: E731
  for time in range(1500):
    final = time % 50 == 49
    replay.add(
      {"observation": frame(time), "next_observation": frame(time + 1 + final)}, range(1), 1
    )
    sizes.append(replay.nbytes)
  assert sizes[600] == sizes[-1] < 1.1 * 500 * 1000


@pytest.mark.parametrize(
  ("kind", "odds"), [("proportional", [2, 1, 4, 3]), ("rank", np.array([3, 4, 1, 2]) ** -0.5)]
)
def test_odds_strata_and_importance_weights(kind, odds):
  replay = table([4, 1, -16, 9], priority=kind, alpha=0.5, beta=0.5, final_beta=1, min_weight=0.3)
  batch = replay.sample(3, 1000, 1, 0, progress=0.5)
  for x in batch["x"][..., 0]:  # Independent draws would be off by about 15.
    np.testing.assert_allclose(np.bincount(x), 1000 * np.divide(odds, sum(odds)), atol=2)
  for progress, beta in ((0.5, 0.75), (2, 1)):
    expected = np.maximum(np.divide(min(odds), odds) ** beta, 0.3)[batch["x"][..., 0]]
    found = replay.sample(3, 1000, 1, 0, progress)["importance"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_importance_is_relative_to_a_whole_batch_when_a_lane_has_one_row():
  replay = Replay(Lanes(8), 0, priority="proportional", alpha=1)
  x = np.tile([1.0, 3.0], (8, 1))
  replay.add({"x": x}, range(8), 8, priorities=x)
  batch = replay.sample(10, 8, 1, 0)
  np.testing.assert_allclose(batch["importance"], 1 / batch["x"][..., 0], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_odds_stay_exact_through_many_updates(kind):
  random = np.random.default_rng(0)
  priorities = random.random(5000)
  replay = table(priorities, priority=kind, alpha=1)
  for step in range(40):
    ids = np.append(random.integers(0, 5000, 20), replay.sample(1, 5, 1, step)["ids"])
    priorities[ids] = values = random.random(25)
    replay.update_priorities(ids, values)
    order = np.argsort(-np.float32(priorities + 1e-6)[::-1], kind="stable")
    odds = 1 / (1 + np.argsort(order)[::-1]) if kind == "rank" else priorities + 1e-6
    batch = replay.sample(1, 500, 1, step)
    drawn = odds[batch["ids"][0]]
    np.testing.assert_allclose(batch["importance"][0], drawn.min() / drawn, rtol=1e-5)
    assert drawn.mean() == pytest.approx(np.sum(odds**2) / odds.sum(), rel=0.1)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_new_steps_start_at_the_top_and_stale_updates_are_ignored(kind):
  def priorities(replay):
    return replay.save()[0]["lane0/priorities"].round(3).tolist()

  replay = table([9, 2, 5], priority=kind)
  replay.update_priorities(np.array([0, 0]), np.array([7, 1]))
  replay.add({"x": [[3]]}, range(1), 1)
  replay.update_priorities(np.array([0, -1, 1]), np.array([8, 8, np.nan]))
  assert priorities(replay) == [2, 5, 5]
  replay = table([4, 2, 2], priority=kind, start_at_top=True)
  replay.add({"x": [[3, 4]]}, range(1), 1, np.array([[1, 6]]))
  assert priorities(replay) == [2, 4, 6]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("capacity", [10, 301, 2500])
def test_neither_the_worker_count_nor_restarts_change_anything(kind, capacity):
  options = {"capacity": capacity, "priority": kind, "beta": 0.4, "final_beta": 1.0}
  steady, restarted = Cluster(1, **options), Cluster(2, **options)
  for number in range(50):
    if number % 2 == 0:
      restarted.save()
    if number % 4 == 0:
      restarted = restarted.resumed(1 + number // 4 % 4, **options)
    assert_same(steady.round(number), restarted.round(number))
  assert sum(replay.added for replay in restarted.replays) == steady.replays[0].added


def test_saves_write_little_and_chunks_stay_few():
  cluster, written = Cluster(1, capacity=20_000), []
  for start in range(0, 8000, 40):
    feed(cluster.replays[0], cluster.lanes[0], start, start + 40)
    written.append(cluster.save())
    assert len(cluster.chunks) <= 4 * 24 and all(re.fullmatch(r"[\w-]+", n) for n in cluster.chunks)
  assert sum(written) < 3 * cluster.replays[0].added and max(written) < 2000
  assert cluster.save() == 0


@pytest.mark.parametrize("capacity", [40, 400])
def test_a_run_may_resume_with_another_capacity_and_priority(capacity):
  cluster = Cluster(1, capacity=100)
  for number in range(20):
    cluster.round(number)
  cluster.save()
  other = cluster.resumed(1, capacity=capacity, priority="rank")
  assert other.replays[0].size == min(capacity, 100)
  assert held(other.replays[0]) <= held(cluster.replays[0])
  other.round(20)
  other.save()
  assert_same(other.resumed(2, capacity=capacity, priority="rank").round(21), other.round(21))


def test_format_1_still_loads():
  replay = Replay(Lanes(1), 0, capacity=4, priority="proportional")
  with np.load(FIXTURE) as saved:
    replay.restore(specs.part(saved, "arrays"), lambda name: specs.part(saved, f"chunks/{name}"))
  batch = replay.sample(1, 40, 1, 0)
  assert held(replay) == {(0, time) for time in range(2, 6)} and replay.added == 6
  assert_same(steps_at(0, batch["my key"][..., 1]), {key: batch[key] for key in steps_at(0, 0)})


def test_a_dump_holds_the_live_steps_and_preloads_on_any_workers(tmp_path):
  cluster = Cluster(2, capacity=200)
  for number in range(25):
    cluster.round(number)
  fields = {"action": specs.Field((), "int64", classes=(ENVS,))}
  for rank, replay in enumerate(cluster.replays):
    replay.dump(tmp_path / str(rank), fields)
  datasets = [Dataset.open(tmp_path / rank) for rank in "01"]
  assert datasets[0].fields["action"].classes == (ENVS,)
  one, three = Cluster(1), Cluster(3)
  for replay in one.replays + three.replays:
    replay.preload(datasets)
  [replay] = one.replays
  assert (replay.size, replay.added) == (sum(r.size for r in cluster.replays), 0)
  assert held(replay) == held(cluster.replays[0]) | held(cluster.replays[1])
  batch = replay.sample(1, 300, 3, 0)
  real = batch["weight"] > 0
  for key, array in steps_at(*batch["my key"][real].T).items():
    assert key in ("first", "truncated") or np.array_equal(batch[key][real], array), key
  assert_same(one.round(30), three.round(30))


def test_a_table_of_examples_dumps_and_preloads_with_a_stride(tmp_path):
  replay = Replay(Lanes(1), 0)
  query = np.arange(600.0).reshape(600, 1, 1)
  replay.add({"query": query, "extra/target": -query}, range(600), 600, continues=False)
  replay.dump(tmp_path)
  for options, expected in [({}, range(0, 600, 30)), ({"max_steps": 5}, range(0, 150, 30))]:
    other = Replay(Lanes(2), 0)
    other.preload([Dataset.open(tmp_path)], stride=30, **options)
    batch = other.sample(1, 500, 2, 0)
    assert batch.keys() == {"query", "extra/target", "weight", "ids", "importance"}
    assert set(batch["query"][:, :, 0].flat) == set(expected) and not batch["weight"][..., 1].any()
    assert (batch["query"] == -batch["extra/target"]).all()
  small = Replay(Lanes(2), 0, capacity=4)
  small.preload([Dataset.open(tmp_path)])
  assert set(small.sample(1, 100, 1, 0)["query"].flat) == {596, 597, 598, 599}


def test_preloading_decodes_images_and_drops_a_step_with_no_successor(tmp_path):
  def png(shade):
    Image.new("L", (3, 2), shade % 256).save(file := io.BytesIO(), "PNG")
    return file.getvalue()

  with RolloutWriter(tmp_path) as writer:
    observation = {"camera": [png(t) for t in range(300)], "task": ["lift"] * 300}
    writer.add_episode(observation, np.arange(300), extra={"unused": np.ones(300)})
  replay = Replay(Lanes(1), 0)
  replay.preload([Dataset.open(tmp_path)])
  batch = replay.sample(1, 2000, 2, 0)
  assert replay.size == 299 and batch["observation/camera"].shape == (1, 2000, 2, 2, 3, 1)
  action = batch["action"][0, :, 0]
  assert (batch["next_observation/camera"][0, :, 0, 0, 0, 0] == (action + 1) % 256).all()
  assert (batch["weight"][0, :, 1] == (action < 298)).all()

  narrow = Replay(Lanes(1), 0)
  narrow.add({"action": np.zeros((1, 0), int)}, range(1), 1)
  narrow.preload([Dataset.open(tmp_path)])
  assert narrow.size == 300
  with pytest.raises(InputError, match=f"{tmp_path} cannot be preloaded.*'x'"):
    table([1]).preload([Dataset.open(tmp_path)])


@pytest.mark.parametrize(
  ("rollout", "message"),
  [
    ({"y": [[1]]}, "'x', 'y'"),
    ({"x": [[[1, 2]]]}, r"shape \(2,\)"),
    ({"x": [[0.5]]}, "float64"),
    ({"x": [1]}, "1 environments, T"),
    ({"x": [[1]], "weight": [[1, 1]]}, "weight"),
  ],
)
def test_a_wrong_rollout_is_refused_and_nothing_is_lost(rollout, message):
  replay = table([1, 1])
  with pytest.raises(InputError, match=message):
    replay.add(rollout, range(1), 1)
  assert (replay.size, replay.added) == (2, 2)


def test_wrong_settings_and_uses_are_refused():
  for name, value in {"capacity": 3, "priority": "best", "alpha": -1, "final_beta": 2}.items():
    with pytest.raises(InputError, match=f"Replay.{name} = "):
      Replay(Lanes(4), 0, **{name: value})
  with pytest.raises(InputError, match=r"Replay\.capacity.*GiB"):
    table([1], capacity=10**14)
  with pytest.raises(InputError, match="only numbers"):
    Replay(Lanes(1), 0).add({"x": [["text"]]}, range(1), 1)
  with pytest.raises(LockstepError, match="empty"):
    Replay(Lanes(1), 0).sample(1, 1, 1, 0)
  arrays, chunks = (replay := table([1])).save()
  with pytest.raises(InputError, match="1 lanes"):
    Replay(Lanes(2), 0).restore(arrays, chunks.get)
  replay.add({"x": [[1]]}, range(1), 1)
  with pytest.raises(RuntimeError, match="before it is added to"):
    next(iter(chunks.values()))()
