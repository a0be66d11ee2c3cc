"""Several datasets at once: their weights, their fields and the units of their actions."""

import functools
import itertools

import numpy as np
import pytest

import trainer
from tests import harness
from tests.data.test_pipeline import numbered
from trainer.cli import commands, flags
from trainer.data import catalog, specs
from trainer.data.episode_set import EpisodeSet
from trainer.data.lanes import Lanes
from trainer.data.pipeline import Pipeline
from trainer.data.plan import BatchPlan, Sampling
from trainer.data.survey import Surveyor
from trainer.errors import InputError
from trainer.sources.mixture import ComponentSettings
from trainer.sources.recorded_data import RecordedData

LINE = np.linspace(-1, 1, 101)[:, None]


def opened(entries, normalization="quantile"):
  resolve = functools.partial(catalog.resolve, cache_dir=None)
  settings = ComponentSettings(entries, None, 0, None, catalog.ImportOptions(), normalization)
  components = [entry.open(resolve, 0) for entry in settings.entries()]
  return RecordedData(components, Surveyor("", lambda: None))


def write(path, observation, action, episodes=1, fields=None, extra=None):
  with trainer.RolloutWriter(path, fields) as writer:
    for _ in range(episodes):
      writer.add_episode(observation, action, extra=extra)
  return str(path)


def read(pipeline, path, batches, *position):
  stacks = pipeline.stacks(*position)
  rows = (
    np.where(stack["weight"][k] > 0, stack[path][k], -1)
    for count, stack in stacks
    for k in range(int(count))
  )
  return np.stack(list(itertools.islice(rows, batches)))


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(2, 2, in_order=True)])
def test_steps_are_drawn_by_weight_on_any_workers_and_from_any_position(tmp_path, sampling):
  datasets = numbered(tmp_path / "a", [5, 7] * 10), numbered(tmp_path / "b", [4] * 3, first=1000)

  def pipeline(lanes):
    plan = BatchPlan(EpisodeSet.of(datasets), lanes, 4, sampling, 900, 0, [(20, 1), (3, 3)])
    return Pipeline(plan, ["observation"], 8)

  whole = pipeline(Lanes(2))
  sizes = [whole.plan.batches_in(number) for number in range(11)]
  steps = read(whole, "observation", sum(sizes))
  counts = np.bincount(steps[steps >= 0].astype(int))
  # 11 passes of 132 steps: a quarter is 3 times the first's 120, and the rest 91 times the 12.
  assert set(counts[:120]) <= {3, 4} and counts[:120].sum() == pytest.approx(363, abs=7)
  assert set(counts[1000:]) == {90, 91}
  later = read(pipeline(Lanes(2, 1, 2)), "observation", 60, 2, 5)
  np.testing.assert_array_equal(later, steps[sum(sizes[:2]) + 5 :][:60, 2:])


@pytest.mark.parametrize(
  "method, scale, shift",
  [
    ("quantile", 0.1, -5),  # The outlier lies beyond the 99th percentile.
    ("range", 2 / 1000, -1 - 40 * 2 / 1000),
    (None, 1, 0),
  ],
)
def test_each_datasets_actions_are_brought_to_the_units_of_the_first(
  tmp_path, method, scale, shift
):
  outlying = np.where(LINE == 1, 1040, 50 + 10 * LINE)
  paths = write(tmp_path / "a", LINE, LINE), write(tmp_path / "b", LINE, outlying)
  spec = opened([{"paths": path} for path in paths], method).spec
  units = specs.Spec.from_json(spec.to_json()).action_units
  assert (units["a"]["action"].scale, units["a"]["action"].shift) == ((1,), (0,))
  assert units["b"]["action"].scale + units["b"]["action"].shift == pytest.approx((scale, shift))
  assert spec.statistics["action"].maximum == pytest.approx(1040 * scale + shift)


def test_a_dataset_may_have_its_own_normalization(tmp_path):
  first, same = write(tmp_path / "a", LINE, LINE), write(tmp_path / "b", LINE, LINE / 2)
  servo = {"paths": write(tmp_path / "c", LINE, 50 + 10 * LINE), "action_normalization": "quantile"}
  units = opened([{"paths": first}, {"paths": same}, servo], None).spec.action_units
  found = [units[name]["action"].scale + units[name]["action"].shift for name in "abc"]
  np.testing.assert_allclose(found, [(1, 0), (1, 0), (0.1, -5)], rtol=1e-5)


def test_an_element_that_seldom_or_never_moves_stays_finite(tmp_path):
  rare = (np.arange(1000) == 0).astype(float)
  first = write(tmp_path / "a", rare, np.stack([rare, 0 * rare, rare], axis=1))
  second = write(tmp_path / "b", rare, np.stack([10 * rare, rare, 0 * rare + 3], axis=1))
  units = opened([{"paths": first}, {"paths": second}]).spec.action_units["b"]["action"]
  assert (units.scale, units.shift) == ((0.1, 1, 1), (0, -0.5, -2.5))


def test_fields_are_renamed_and_rescaled_as_they_are_read(tmp_path, monkeypatch):
  monkeypatch.setattr("trainer.data.writer.CHUNK_STEPS", 2)
  steps, words = np.arange(5.0), list("abcde")
  first = write(tmp_path / "a", {"q": steps, "task": words}, steps, extra={"own": steps})
  second = write(tmp_path / "b", {"joints": np.float32(steps)}, 7 + 2 * steps, extra={"say": words})
  rename = {"observation/q": "observation/joints", "observation/task": "extra/say"}
  data = opened([{"paths": first}, {"paths": second, "rename": rename}], "standard")
  plan = BatchPlan(data.training, Lanes(1), 10, Sampling(), 1 << 20, 0)
  reads = "observation", "action", "extra"
  _, stack = next(Pipeline(plan, reads, 1, 1, data.spec.fields, data.rescalings).stacks())
  seen = stack["observation/q"].numpy().ravel()
  assert sorted(seen) == sorted([*steps, *steps]) and "extra/own" not in stack
  np.testing.assert_allclose(stack["action"].numpy().ravel(), seen, atol=1e-6)
  np.testing.assert_array_equal(stack["observation/task"].numpy().ravel(), ord("a") + seen)


@pytest.mark.parametrize(
  "entry, named",
  [
    ({"weight": 0}, "weight"),
    ({"wieght": 1}, "wieght"),
    ({"action_normalization": "median"}, "action_normalization"),
    ({"name": "a"}, "name"),
    ({"name": "two words"}, "name"),
    ({}, "observation/joints"),
    ({"rename": {"observation/q": "observation/typo"}}, "Records.rename"),
    ({"rename": {"observation/q": "action"}}, "Records.rename"),
    ({"rename": {"observation/speed": "observation/joints"}}, "Records.rename"),
  ],
)
def test_a_mixture_that_does_not_fit_is_refused(tmp_path, entry, named):
  first = write(tmp_path / "a", {"q": LINE}, LINE)
  second = write(tmp_path / "b", {"joints": LINE, "speed": LINE}, LINE)
  with pytest.raises(InputError, match=named):
    opened([{"paths": first}, {"paths": second} | entry])


def test_a_mixture_resumes_validates_apart_and_serves_each_datasets_own_units(tmp_path):
  bounded = {"action": trainer.Field((1,), low=(1000.0,), high=(2000.0,))}
  entries = [
    {"paths": write(tmp_path / "arm", LINE, LINE, 4), "weight": 3},
    {"paths": write(tmp_path / "servo", LINE[::2], 1500 + 500 * LINE[::2], 3, bounded)},
  ]
  arguments = (
    *(*harness.IMITATION, f"Records.paths = {entries!r}", "Records.action_normalization = 'range'"),
    *("Head.std = 'fixed'", "MLP.hidden = ()", "Optimizer.learning_rate = 0.05", "Run.epochs = 5"),
    *("Run.updates_per_call = 4", "Run.jit = False"),
  )
  result = harness.train(tmp_path / "whole", *arguments)
  row = result["metrics"]
  assert (row["validation/arm/count"], row["validation/servo/count"]) == (101, 51)
  assert row["validation/loss"] == pytest.approx(
    0.75 * row["validation/arm/loss"] + 0.25 * row["validation/servo/loss"]
  )
  assert result["traces"] == 1
  assert harness.run(tmp_path / "run", *arguments, task=harness.stopping_task("update", 7)) == 75
  harness.train(tmp_path / "run", *arguments)
  harness.assert_same_run(tmp_path / "run", tmp_path / "whole")

  def served(export):
    serve = harness.signatures(export)["serving_default"]
    return serve(observation=[[-0.5], [0.5], [3.0]])["action"].numpy().ravel()

  np.testing.assert_allclose(served(tmp_path / "run/export"), [-0.5, 0.5, 3], rtol=0.05)
  commands.export(flags.parse(["export", str(tmp_path / "run"), "--dataset=servo"]))
  np.testing.assert_allclose(served(tmp_path / "run/export_servo"), [1250, 1750, 2000], atol=15)
