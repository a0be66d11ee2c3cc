"""The flow's maths, its actions, and what it remembers while it acts."""

import numpy as np
import pytest
import tensorflow as tf

from trainer.algorithm import Context
from trainer.algorithms.flow import FlowImitation, maths
from trainer.algorithms.flow.actions import ActionVector
from trainer.algorithms.flow.frames import ActionFrame
from trainer.data.specs import Field, Spec, Statistics
from trainer.data.statistics import measure
from trainer.errors import InputError
from trainer.rundir.actions import FlatPolicy

SEEN = Statistics(
  9, *np.array([[10, 5], [4, 0], [4, 5], [14, 5]], float)
)  # The second is constant.
SPEC = Spec({"observation/at": Field((2,)), "action": Field((2,))}, {"action": SEEN})


@pytest.mark.parametrize("jit", [False, True])
def test_the_velocity_error(jit):
  error = tf.function(maths.velocity_error, jit_compile=jit)
  data, noise = tf.fill([2, 1, 1], 4.0), tf.fill([2, 1, 1], 2.0)
  found = error(lambda point, time: point, data, noise, tf.constant([0.5, 0.9]))
  # The points are 3 and 3.8. ((3 - 4) / 0.5)^2 = 4, and with the cap ((3.8 - 4) / 0.25)^2 = 0.64.
  np.testing.assert_allclose(tf.squeeze(found), [4, 0.64], rtol=1e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_the_exact_denoiser_of_a_gaussian_carries_noise_to_its_quantiles(jit):
  def denoise(point, time):  # E[data | point], for data from N(3, 0.5^2).
    t = time[:, None, None]
    return 3 + 0.25 * t / (0.25 * t**2 + (1 - t) ** 2) * (point - 3 * t)

  noise = tf.reshape([-2.0, 0.0, 1.0], [3, 1, 1])
  found = tf.function(maths.integrate, jit_compile=jit)(denoise, noise, 200)
  np.testing.assert_allclose(tf.squeeze(found), [2, 3, 3.5], atol=0.01)


def test_the_densest_sample_is_not_the_one_between_two_modes():
  samples = tf.constant([[-1.2, -1, -0.9, 0, 0.9, 0.95, 1, 1.05]])[..., None]
  assert tf.argmax(maths.densest(samples), -1).numpy()[0] in (5, 6)


def test_actions_are_standardised_and_come_back_in_range_and_legal():
  fields = {"action/arm": Field((2,)), "action/tools": Field((2,), "int32", classes=(2, 3))}
  actions = ActionVector(Spec(fields, {"action/arm": SEEN}))
  vector = actions.encode(
    {"action/arm": tf.constant([[[13.0, 5]]]), "action/tools": tf.constant([[[1, 2]]])}
  )
  np.testing.assert_allclose(vector[0, 0], [1.5, 0, -1, 1, -1, -1, -1, 1])
  wild = tf.constant([[9, 9, -0.5, -0.9, 1, 0, -0.5, 1]])
  mask = {"observation/action_mask/tools": tf.constant([[[True] * 3, [True, True, False]]])}
  assert actions.decode(wild, {})["action/tools"].numpy().tolist() == [[0, 2]]
  assert actions.decode(wild, mask)["action/tools"].numpy().tolist() == [[0, 0]]
  np.testing.assert_allclose(actions.decode(wild, {})["action/arm"], [[14, 5]])


def scene(points):
  """Actions have the mean 0 and the units 1, 3 and 2, whose mean is 2 in a plane and in space."""
  size = len(points[0])
  moves = Statistics(9, np.zeros(size), np.array([1, 9, 4])[:size], *np.outer([-1, 1], [5] * size))
  fields = dict.fromkeys(["action", "observation/at"], Field((size,)))
  fields["observation/object"] = Field((size * len(points),))
  seen = Statistics(9, *[np.ravel(points).astype(float)] * 4)
  return Spec(fields, {"action": moves, "observation/object": seen})


@pytest.mark.parametrize(
  "points, target, expected, robot",
  [
    ([[2, 0], [2, 4]], [3, 5], [2, -1], [-0.5, 0.5]),  # Its axes are +y and -x.
    ([[0, 0, 0], [0, 3, 0], [0, 3, 3]], [3, 5, 7], [2, 3, 1], [-0.5, 0, 0.5]),  # +y, +z and +x.
  ],
)
def test_chunks_are_measured_from_the_robot_along_the_objects_axes(points, target, expected, robot):
  spec = scene(points)
  actions = ActionVector(spec)
  frame = ActionFrame(spec, actions, "at", "object")
  window = {"observation/at": tf.ones([1, 1, len(target)])}
  window["observation/object"] = tf.reshape(np.float32(points), [1, 1, -1])
  vector = actions.encode({"action": tf.constant([[target]])})
  local = frame.from_world(vector, window)
  np.testing.assert_allclose(local[0, 0], expected, rtol=1e-5)
  np.testing.assert_allclose(frame.to_world(local, window), vector, rtol=1e-5)
  np.testing.assert_allclose(frame.describe(window)[0, : len(robot)], robot, atol=1e-6)


def test_a_distant_object_is_described_by_the_direction_of_the_workspace_and_its_axes():
  spec = scene(points := [[2000, 0], [2000, 4]])
  window = {"observation/at": tf.constant([[[2000.0, 2]]])}
  window["observation/object"] = tf.reshape(np.float32(points), [1, 1, -1])
  found = ActionFrame(spec, ActionVector(spec), "at", "object").describe(window)[0]
  # Its axes are +y and -x, and the workspace lies towards -x.
  np.testing.assert_allclose(found, [0, 0, 0, 1, 0, 0.5, -0.5, 0], atol=2e-3)


@pytest.mark.parametrize(
  "points, anchor",
  [([[2, 0], [2, 4]], None), ([[2, 0]], "at"), ([[0, 0, 0], [1, 1, 0], [2, 2, 0]], "at")],
)
def test_keypoints_that_give_no_frame_are_refused(points, anchor):
  with pytest.raises(InputError, match=r"FlowImitation\.keypoints"):
    FlowImitation(scene(points), relative_to=anchor, keypoints="object")


def test_it_plans_from_its_history_and_only_when_the_queue_is_empty(monkeypatch):
  flow, windows = FlowImitation(SPEC, history=3, chunk=4, execute=3), []

  def plan(window, step, key):
    windows.append(window["observation/at"].numpy()[0, :, 0].tolist())
    return tf.constant([[[-1.0, 0], [0, 0], [1, 0]]])

  monkeypatch.setattr(flow, "_plan", plan)
  policy, taken = FlatPolicy(flow, SPEC), []
  state = tf.nest.map_structure(tf.constant, policy.start(1))
  for time in range(1, 61):  # Past the wrap of its step count.
    action, state, _ = policy({"observation/at": tf.fill([1, 2], float(time))}, state, None)
    taken.append(action["action"].numpy()[0, 0])
  assert taken == [8, 10, 12] * 20
  assert windows == [[1, 1, 1], *([t - 2, t - 1, t] for t in range(4, 61, 3))]


@pytest.mark.parametrize("step, moved", [(0, 0.9), (80, 0.1), (10**6, 0.01)])
def test_the_average_warms_up_to_its_decay(step, moved):
  flow = FlowImitation(SPEC, ema_decay=0.99)
  flow.network.exit.bias.assign(tf.ones_like(flow.network.exit.bias))
  flow.after_update(Context(True, tf.constant([0, step]), tf.range(1), 1, {}))
  np.testing.assert_allclose(flow.averaged.exit.bias, moved, rtol=1e-5)


@pytest.mark.parametrize(
  "setting, value", [("execute", 17), ("history", 0), ("relative_to", "state"), ("crop", 0.0)]
)
def test_a_bad_setting_is_named(setting, value):
  with pytest.raises(InputError, match=f"FlowImitation.{setting}"):
    FlowImitation(SPEC, **{setting: value})


def test_a_joint_that_is_held_still_does_not_swamp_the_others():
  """One moves, one is constant in float64, and one jitters a little off its position."""
  random = np.random.default_rng(0)
  action = random.normal(size=(999, 3)) * [1, 0, 1e-5] + [0, 0.1, 0.5]
  state = action + np.array([0.01, 0.02, 0.03])
  seen = {"action": measure(action), "observation/at": measure(state)}
  spec = Spec(dict.fromkeys(seen, Field((3,))), seen)
  assert ActionVector(spec).statistics[1, 1] == 1
  unit = ActionVector(spec, "observation/at").statistics[1]
  np.testing.assert_allclose(unit, [action[:, 0].std(), 0.02, 0.03], rtol=1e-5)
