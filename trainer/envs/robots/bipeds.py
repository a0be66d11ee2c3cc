"""The bipedal skills benchmark (Gehring et al. 2021), on the Control Suite's robots."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import gin
import numpy as np

from trainer import config
from trainer.envs import hosted
from trainer.envs.robots import biped_tasks, courses, legged, simulation
from trainer.envs.robots.simulation import Observation
from trainer.system import extras, host

_TASKS: dict[str | None, type[biped_tasks.BipedTask]] = {
  None: biped_tasks.BipedTask,
  "hurdles": courses.HurdleCourse,
  "limbo": courses.LimboCourse,
  "hurdles_limbo": courses.MixedCourse,
  "stairs": courses.StairCourse,
  "gaps": courses.GapCourse,
  "goal_wall": biped_tasks.GoalWall,
  "pole_balance": biped_tasks.PoleBalance,
}
_STEP_SECONDS, _START_HEIGHT, _RESET_NOISE = 0.025, 1.3, 0.1


@gin.configurable
@config.fixed_on_resume("robot")
@config.keeps_scores("video_size")
class BipedalSkills(hosted.HostEnvironment):
  """A robot of the bipedal skills benchmark (Gehring et al. 2021), alone or on one of its tasks.

  Args:
    robot: the planar Walker, whose actions are torques, or the Humanoid, whose actions are target
      positions of its joints.
    task: one of the seven sparse tasks; None for a flat world with no reward and no time limit,
      in which to learn skills.
    wrappers: functions that each wrap the environment, such as `@ActionRepeat()`, innermost first.
    video_size: height and width of video frames, in pixels.
  """

  def __init__(
    self,
    robot: Literal["walker", "humanoid"] = "walker",
    task: Literal[
      "hurdles", "limbo", "hurdles_limbo", "stairs", "gaps", "goal_wall", "pole_balance"
    ]
    | None = None,
    wrappers: Sequence[Callable[..., Any]] = (),
    video_size: int = 480,
  ):
    config.require(video_size > 0, "BipedalSkills.video_size", video_size, "must be positive")
    self.features = (legged.Walker if robot == "walker" else legged.Humanoid).features
    super().__init__(
      f"{robot} {task}" if task else robot,
      lambda render: Biped(robot, task, video_size),
      owner="BipedalSkills",
      source="@BipedalSkills()",
      wrappers=wrappers,
      trusted=True,
    )


class Biped(simulation.MujocoRobot):
  """One robot on one task. A fall terminates the episode, and on a task it pays -1."""

  def __init__(self, robot: str, task: str | None, video_size: int = 480):
    self._planar, spec = robot == "walker", _robot(robot)
    # The task's own bodies and joints are not the robot's to observe.
    self._body_names = [body.name for body in spec.bodies[1:]]
    self._joint_names = [joint.name for joint in spec.joints]
    self.task = _TASKS[task](spec, self._planar)
    self._substeps = round(_STEP_SECONDS / spec.option.timestep)
    super().__init__(spec, video_size)

  def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, Any]:
    super().reset(seed=seed)
    model, data, random = self.model, self.data, self.np_random
    self._mujoco.mj_resetData(model, data)
    data.qpos += random.uniform(-_RESET_NOISE, _RESET_NOISE, model.nq)
    data.qvel += random.normal(0, _RESET_NOISE, model.nv)
    self.task.reset(model, data, random)
    self._mujoco.mj_forward(model, data)
    self._steps = 0
    self._simulate()  # The benchmark starts one step in.
    return self._observe(), {}

  def step(self, action: Any) -> tuple[Observation, float, bool, bool, Any]:
    self.data.ctrl[:] = action
    reward, over = self._simulate()
    self._steps += 1
    pitched = self._planar and abs(self.data.qpos[2]) > simulation.MOST_PITCH
    if fell := bool(pitched or self._height() < simulation.LEAST_HEIGHT):
      reward = self.task.fall_reward
    return self._observe(), reward, fell or over, self._steps >= self.task.steps, {}

  def _simulate(self) -> tuple[float, bool]:
    """Advances one step. Returns the task's reward, and whether the task has ended."""
    mujoco, model, data = self._mujoco, self.model, self.data
    # The halves of `mj_step` in reverse, which keeps poses and contacts as new as the joints.
    mujoco.mj_step2(model, data)
    if type(self.task).watch is not biped_tasks.BipedTask.watch:
      for _ in range(self._substeps - 1):
        mujoco.mj_step1(model, data)
        self.task.watch(data)
        mujoco.mj_step2(model, data)
    else:
      mujoco.mj_step(model, data, self._substeps - 1)
    mujoco.mj_rnePostConstraint(model, data)  # For the contact forces on each body.
    mujoco.mj_step1(model, data)
    self.task.watch(data)
    return self.task.advance(model, data)

  @functools.cached_property
  def _indices(self) -> tuple[np.ndarray, np.ndarray, list[int], list[int]]:
    """The robot's entries of `qpos` but for x and y, its entries of `qvel`, its bodies and feet."""
    model, joints = self.model, [self.model.joint(name).id for name in self._joint_names]
    of_position = np.searchsorted(model.jnt_qposadr, range(model.nq), side="right") - 1
    positions = np.flatnonzero(np.isin(of_position, joints))
    return (
      np.delete(positions, [1] if self._planar else [0, 1]),
      np.flatnonzero(np.isin(model.dof_jntid, joints)),
      [model.body(name).id for name in self._body_names],
      [model.body(f"{side}_foot").id for side in ("left", "right")],
    )

  def _height(self) -> float:
    x, _, z = self.data.xpos[biped_tasks.TORSO]
    return z - self.task.ground(x)

  def _observe(self) -> Observation:
    data, (positions, velocities, bodies, feet) = self.data, self._indices
    if self._planar:
      rotation = data.xmat[biped_tasks.TORSO].reshape(3, 3)
      offsets = (data.xpos[feet] - data.xpos[biped_tasks.TORSO]) @ rotation
      features = np.concatenate([data.qpos[:3], offsets[:, ::2].ravel()])
    else:
      features = simulation.humanoid_features(data)
    forces = data.cfrc_ext[bodies].clip(-1, 1).ravel()
    body = np.concatenate([data.qpos[positions], data.qvel[velocities], forces])
    body[0] = features[0 if self._planar else 2] = self._height()
    return {"body": body, "features": features} | self.task.observe(data)


def _robot(name: str) -> Any:
  """The Control Suite's model of a robot on a floor, as the benchmark has it."""
  host.draw_without_display()
  suite = pathlib.Path(extras.need("dm_control", "dmc").__file__).parent / "suite"
  mujoco = extras.need("mujoco", "dmc")
  spec = mujoco.MjSpec.from_file(str(suite / f"{name}.xml"))
  spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR
  for texture in spec.textures:  # Each environment would hold a sky of 11 MB.
    texture.width = texture.height = 32
  floor, torso = spec.geom("floor"), spec.body("torso")
  floor.friction, floor.pos, floor.size = biped_tasks.FRICTION, [0, 0, 0], [0, 0, 1]
  torso.pos[2] = _START_HEIGHT
  following = mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM
  torso.add_camera(name="track", pos=[0, -4.5, 0.5], euler=[80, 0, 0], mode=following)
  if name == "walker":
    spec.joint("rootz").ref = _START_HEIGHT  # So that the joint's position is the torso's height.
    return spec
  # Position control: the torque is the motor's gear times the error in radians, up to that gear.
  for motor in spec.actuators:
    gain, (low, high) = motor.gear[0], np.radians(spec.joint(motor.target).range)
    motor.gear[0], motor.biastype = 1, mujoco.mjtBias.mjBIAS_AFFINE
    motor.gainprm[0] = gain * (high - low) / 2
    motor.biasprm[:2] = gain * (high + low) / 2, -gain
    motor.forcerange = -gain, gain
  return spec
