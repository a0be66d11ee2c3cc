import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.envs import toys
from trainer import errors
from trainer.data.specs import Field
from trainer.envs import gym, wrappers


def test_frames_are_stacked_oldest_first_and_never_across_episodes():
  batch = gym.Gym(factory=toys.Counter, wrappers=[wrappers.FrameStack(3)]).open(range(1), 0)
  counts = [batch.step(toys.act(a)).next_observation["observation"][0, :, 1] for a in (0, 0, 1, 0)]
  np.testing.assert_array_equal(counts, [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1]])


@pytest.mark.parametrize("in_info", [False, True])
def test_every_field_but_the_mask_is_stacked(in_info):
  parts = {
    "grey": spaces.Box(0, 255, (4, 4), np.uint8),
    "deep": spaces.Dict(floor=spaces.Discrete(3, start=5), height=spaces.Box(0, 2, (1,))),
  }
  mask = {"action_mask": np.array([1, 0])}
  space = spaces.Dict(parts if in_info else parts | {"action_mask": spaces.MultiBinary(2)})
  observation = space.sample() | mask | {"deep": {"floor": 6, "height": [1.0]}}
  env = gym.Gym(
    factory=lambda: toys.Echo(space, spaces.Discrete(2), observation, mask if in_info else {}),
    wrappers=[wrappers.FrameStack(2)],
  )
  assert env.fields == {
    "observation/grey": Field((2, 4, 4, 1), "uint8"),
    "observation/deep/floor": Field((2,), "int32", classes=(3, 3)),
    "observation/deep/height": Field((2, 1), low=(0, 0), high=(2, 2)),
    "observation/action_mask": Field((2,), "bool"),
    "action": Field((), "int32", classes=(2,)),
  }
  seen = env.open(range(1), 0).step(toys.act(0)).next_observation
  assert seen["observation/deep/floor"].tolist() == [[1, 1]]
  assert seen["observation/action_mask"].tolist() == [[True, False]]


def test_a_repeated_action_adds_up_rewards_and_stops_at_the_end():
  batch = gym.Gym(factory=toys.Counter, wrappers=[wrappers.ActionRepeat(3)]).open(range(2), 0)
  first, second = batch.step(toys.act(0, 1)), batch.step(toys.act(0, 0))
  assert first.reward.tolist() == [1 + 2 + 3, 1] and first.terminated.tolist() == [False, True]
  assert second.reward.tolist() == [4 + 5, 1 + 2 + 3] and second.truncated.tolist() == [True, False]


def test_gymnasiums_wrappers_mix_with_ours_in_order():
  stack = [wrappers.FrameStack(2), gymnasium.wrappers.FlattenObservation]
  env = gym.Gym(factory=toys.Counter, wrappers=stack)
  assert env.open(range(1), 0).observation["observation"].shape == (1, 6)


@pytest.mark.parametrize("make", [wrappers.FrameStack, wrappers.ActionRepeat])
@pytest.mark.parametrize("count", [0, 1.5, "2"])
def test_a_bad_count_is_refused(make, count):
  with pytest.raises(errors.InputError, match=rf"{make.__name__}\.\w+ is {count!r}"):
    make(count)
