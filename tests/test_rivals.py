"""The baselines that the scores compare with still train."""

import math

import pytest

from tests import harness


@pytest.mark.slow
@pytest.mark.parametrize(
  "name, module",
  [
    ("sac_dmc", "dm_control"),
    ("sac_walker", "dm_control"),
    ("sac_walker_repeat", "dm_control"),
    ("double_dqn_minatar", "minatar"),
  ],
)
def test_it_takes_updates_and_is_scored(tmp_path, name, module):
  pytest.importorskip(module)
  brief = "gin/debug.gin", "OffPolicy.min_steps = 200", "OffPolicy.updates = 4", "Run.jit = False"
  row = harness.train(tmp_path, f"examples/{name}.gin", *brief)["metrics"]
  assert row["optim/grad_mean"] > 0 and math.isfinite(row["eval/return_mean"])
