import gymnasium
import numpy as np
import pytest

from tests import harness
from trainer import errors
from trainer.envs.pool import EnvPool

pytest.importorskip("envpool", reason="needs the envpool extra, which is 740 MB and not locked")


def play(env, batch, ids, times):
  """Each environment's actions follow from its id and the time."""
  field, steps = env.fields["action"], []
  for time in times:
    draws = np.array([np.random.default_rng([number, time]).random(field.shape) for number in ids])
    action = (
      (draws * field.classes[0]).astype(np.int32) if field.classes else np.float32(2 * draws - 1)
    )
    steps.append(batch.step({"action": action})._asdict() | {"then": batch.observation})
  return steps


def column(steps, rows):
  return [[s["reward"][rows], s["terminated"][rows], s["then"]["observation"][rows]] for s in steps]


@pytest.mark.parametrize(
  "id, kwargs", [("Hopper-v5", {}), ("Breakout-v5", {"max_episode_steps": 25})]
)
def test_episodes_resume_exactly_however_the_environments_are_divided(id, kwargs):
  env = EnvPool(id, kwargs)
  with env.open(range(2), seed=3) as whole:
    before = play(env, whole, range(2), range(60))
    assert sum(step["terminated"] | step["truncated"] for step in before).min() > 1
    saved, after = whole.save(), play(env, whole, range(2), range(60, 120))
  with env.open(range(1, 2), seed=3) as part:
    np.testing.assert_equal(column(play(env, part, [1], range(60)), 0), column(before, 1))
    play(env, part, [1], range(40))
    assert part.restore(saved) == []
    np.testing.assert_equal(column(play(env, part, [1], range(60, 120)), 0), column(after, 1))


def test_an_episode_ends_with_its_own_observation_and_no_action_is_ignored():
  env, twin = EnvPool("CartPole-v1"), gymnasium.make("CartPole-v1").unwrapped
  with env.open(range(1), seed=0) as batch:
    ends = 0
    for _ in range(30):
      twin.reset()
      twin.state = batch.observation["observation"][0]
      step, (expected, _, terminated, *_) = batch.step({"action": np.int32([1])}), twin.step(1)
      np.testing.assert_allclose(step.next_observation["observation"][0], expected, atol=1e-5)
      assert (step.reward[0], step.terminated[0]) == (1, terminated)
      ends += terminated
  assert ends > 1


def test_dictionaries_and_info_are_read():
  with EnvPool("PendulumSwingup-v1").open(range(3), seed=0) as batch:
    assert batch.observation["observation/orientation"].shape == (3, 2)
  with EnvPool(info_keys=["reward_ctrl", "absent"]).open(range(1), seed=0) as batch:
    info = batch.step({"action": np.full([1, 6], 5.0)}).info
  assert info["reward_ctrl"] == pytest.approx(-0.1 * 6) and np.isnan(info["absent"])


@pytest.mark.parametrize(
  "settings, name",
  [
    ({"id": "Pong-v9"}, "EnvPool.id"),
    ({"kwargs": {"gravity": 1}}, "EnvPool.kwargs"),
    ({"kwargs": {"episodic_life": True}}, "episodic_life"),
    ({"threads": 0}, "EnvPool.threads"),
  ],
)
def test_bad_settings_are_refused(settings, name):
  with pytest.raises(errors.InputError, match=name):
    EnvPool(**settings)


def test_only_atari_is_rendered():
  with EnvPool("Pong-v5").open(range(1), seed=0, render=True) as batch:
    assert batch.render().shape == (210, 160, 3)
  with pytest.raises(errors.InputError, match=r"Evaluation\.environment"):
    EnvPool().open(range(1), seed=0, render=True)


@pytest.mark.slow
def test_a_run_resumes_exactly(tmp_path):
  settings = "gin/ppo_mujoco.gin", "gin/debug.gin", "Run.environment = @EnvPool()"
  settings += ("EnvPool.id = 'Hopper-v5'",)
  harness.train(tmp_path / "whole", *settings)
  assert harness.run(tmp_path / "cut", *settings, task=harness.stopping_task("update", 1)) == 75
  harness.train(tmp_path / "cut", *settings)
  harness.assert_same_run(tmp_path / "whole", tmp_path / "cut")
