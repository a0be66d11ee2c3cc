import numpy as np
import pytest

from trainer import errors
from trainer.data import specs
from trainer.envs.atari import Atari, _Screen

pytest.importorskip("ale_py")


def play(copies, actions):
  return [copies.step({"action": np.int32([action])}) for action in actions]


def test_a_lost_life_is_flagged_and_the_episode_resumes_exactly_after_it():
  env = Atari("breakout", life_flag=True, sticky=0.25)
  assert env.fields["observation/pixels"].shape == (96, 96, 3) and env.fields["action"].classes == (
    4,
  )
  with env.open(range(1), seed=0) as copies:
    steps = play(copies, [1, 2, 2, 2] * 15)
    lost = [step.next_observation["observation/life_lost"][0] for step in steps]
    assert 0 < sum(lost) < 5 and not any(step.terminated[0] for step in steps)
    saved, expected = copies.save(), play(copies, [1, 3, 3])[-1].next_observation
    assert copies.restore(saved) == []
    np.testing.assert_equal(play(copies, [1, 3, 3])[-1].next_observation, expected)


def test_a_subprocess_plays_the_same_game():
  frames = []
  for processes in (0, 1):
    with Atari("breakout", size=32, processes=processes).open(range(2), seed=0) as batch:
      frames.append([batch.step({"action": np.int32([1, 2])}).next_observation for _ in range(5)])
  np.testing.assert_equal(*frames)


def test_training_settings_give_signs_of_rewards_and_a_time_limit():
  env = Atari("ms_pacman", size=32, grey=True, reward_sign=True, max_steps=90)
  assert env.fields[specs.OBSERVATION].shape == (32, 32, 1)
  with env.open(range(1), seed=0) as copies:
    steps = play(copies, [3] * 90)
    assert copies.render().shape == (210, 160, 3)
  assert {step.reward[0] for step in steps} == {0, 1}  # A pellet is worth 10.
  assert [step.truncated[0] for step in steps] == [False] * 89 + [True]


def test_episodes_start_idly_and_a_picture_is_the_brighter_of_two_frames():
  screen = _Screen("pong", 210, True, repeat=4, noops=5, sticky=0.0, life_flag=False)
  idle = {screen.reset(seed=seed) and screen._ale.getEpisodeFrameNumber() for seed in range(4)}
  assert len(idle) > 1 and idle <= {1, 2, 3, 4, 5}
  frames = iter([np.uint8([[9, 1]]), np.uint8([[3, 7]])])
  screen._screen = lambda: next(frames)
  assert screen.step(0)[0][0, [0, -1], 0].tolist() == [9, 7]


def test_an_export_names_the_call_that_makes_its_environment():
  env = Atari("pong", size=20, grey=True, life_flag=True)
  call = env.interface.not_held[0].partition("trainer.envs.atari.")[2]
  assert eval(call).observation_space == env.make().observation_space


def test_an_unknown_game_is_named():
  with pytest.raises(errors.InputError, match=r"Atari\.game = 'Pong'.* pong,"):
    Atari("Pong")
