"""What a task of the bipedal skills benchmark does, and the two that give the robot an object."""

import math
from typing import Any

import numpy as np

from trainer.envs.robots.simulation import Observation
from trainer.system import extras

TORSO = 1  # The robot's first body.
FRICTION = (1, 0.005, 0.0001)  # Of the floor, walls and obstacles: sliding, torsional and rolling.
_OBJECT_NOISE = 0.01


class BipedTask:
  """A flat world with no rewards. A task adds its parts to the model's `spec` as it is made.

  Attributes:
    planar: whether the robot is the Walker, which moves in the plane y = 0.
    steps: the time limit of an episode.
    fall_reward: replaces the reward of a step on which the robot falls.
  """

  steps: float = math.inf
  fall_reward = 0.0

  def __init__(self, spec: Any, planar: bool):
    self.planar, self._mujoco = planar, extras.need("mujoco", "dmc")

  def reset(self, model: Any, data: Any, random: np.random.Generator) -> None:
    """Draws a new episode."""

  def watch(self, data: Any) -> None:
    """Looks at the contacts after each step of the simulator. To override it slows stepping."""

  def advance(self, model: Any, data: Any) -> tuple[float, bool]:
    """After each of the robot's steps: the reward, and whether the episode terminates."""
    return 0.0, False

  def observe(self, data: Any) -> Observation:
    return {}

  def ground(self, x: float) -> float:
    """The level that the torso's height is measured from, in metres."""
    return 0.0


class RewardedTask(BipedTask):
  """Base class of the seven tasks."""

  steps, fall_reward = 1000, -1.0

  def _solid(self, body: Any, shape: str, **settings: Any) -> Any:
    """Adds a geom that the robot and the ball collide with."""
    kind = getattr(self._mujoco.mjtGeom, f"mjGEOM_{shape}")
    return body.add_geom(
      type=kind, **{"contype": 0, "conaffinity": 1, "friction": FRICTION} | settings
    )

  def _wall(self, spec: Any, position: Any, facing: Any, rgba: Any = (0, 0, 0, 0)) -> Any:
    """Adds an endless upright plane, of which 6 by 2 m are drawn."""
    axes = [-facing[1], facing[0], 0, 0, 0, 1]
    return self._solid(
      spec.worldbody, "PLANE", pos=[*position, 1], xyaxes=axes, size=[3, 1, 1], rgba=rgba
    )


class GoalWall(RewardedTask):
  """Shoot a ball at a target on a wall, from behind a line. The episode ends when the wall is hit.

  It observes the ball's position, with x and y relative to the torso, and its velocity.
  """

  steps = 250
  _BALL_X, _LINE_X, _WALL_X, _TARGET_RADIUS = 2.5, 4.0, 6.5, 0.4

  def __init__(self, spec: Any, planar: bool):
    super().__init__(spec, planar)
    self._targets = {(0.0, 1.0): 1.0} if planar else {(-1.0, 0.65): 1.0, (1.0, 1.35): 2.0}
    self._wall(spec, [self._WALL_X, 0], [-1, 0], rgba=[0, 0.5, 0.1, 1]).name = "wall"
    shapes, joints = self._mujoco.mjtGeom, self._mujoco.mjtJoint
    for centre in self._targets:
      size = [0.01, self._TARGET_RADIUS, self._TARGET_RADIUS]
      spec.worldbody.add_site(type=shapes.mjGEOM_ELLIPSOID, pos=[self._WALL_X, *centre], size=size)
    spec.worldbody.add_site(type=shapes.mjGEOM_BOX, pos=[self._LINE_X, 0, 0], size=[0.1, 3, 0.01])
    ball = spec.worldbody.add_body(name="ball", pos=[self._BALL_X, 0, 0.25])
    free = {"damping": 0, "armature": 0, "limited": False}
    if planar:
      ball.add_joint(type=joints.mjJNT_SLIDE, axis=[1, 0, 0], **free)
      ball.add_joint(type=joints.mjJNT_SLIDE, axis=[0, 0, 1], **free)
      ball.add_joint(type=joints.mjJNT_HINGE, axis=[0, 1, 0], **free)
    else:
      ball.add_freejoint()
    # With its priority, its own bounce and friction hold in every contact.
    contact = {"priority": 1, "condim": 6, "friction": [0.7, 0.005, 0.005], "solref": [-1e4, -30]}
    self._solid(ball, "SPHERE", name="ball", size=[0.15, 0, 0], mass=0.1, contype=1, **contact)

  def reset(self, model: Any, data: Any, random: np.random.Generator) -> None:
    _calm(model, data, random, "ball")
    self._ball, self._dofs = model.body("ball").id, model.body("ball").dofnum[0]
    self._pair = {model.geom("ball").id, model.geom("wall").id}
    self._hit: np.ndarray | None = None

  def watch(self, data: Any) -> None:
    if self._pair in map(set, data.contact.geom.tolist()):
      self._hit = data.xpos[self._ball, 1:].copy()

  def advance(self, model: Any, data: Any) -> tuple[float, bool]:
    if (hit := self._hit) is None or data.xpos[TORSO, 0] > self._LINE_X:
      return 0.0, hit is not None
    targets = self._targets.items()
    return sum(pay for at, pay in targets if math.dist(at, hit) <= self._TARGET_RADIUS), True

  def observe(self, data: Any) -> Observation:
    position = data.xpos[self._ball] - data.xpos[TORSO] * [1, 1, 0]
    if self.planar:
      position = [position[0], position[2], math.remainder(data.qpos[-1], math.tau)]
    return {"task": np.concatenate([position, data.qvel[-self._dofs :]])}


class PoleBalance(RewardedTask):
  """Keep up a pole that stands on the robot, for 1 a step, until it tilts by 37 degrees.

  It observes the pole's joint. Like the benchmark, it does not show the joint's velocity.
  """

  _LENGTH, _LEAST_COSINE = 0.5, 0.8

  def __init__(self, spec: Any, planar: bool):
    super().__init__(spec, planar)
    joints = self._mujoco.mjtJoint
    # The pole takes the rest of its settings from the robot's own joints and geoms.
    like = spec.find_default("walker" if planar else "body")
    if planar:
      pole = spec.body("torso").add_body(name="pole", pos=[0, 0, 0.3])
      pole.add_joint(like, name="pole", axis=[0, 1, 0], range=[-180, 180], damping=0.1)
    else:
      pole = spec.body("head").add_body(name="pole", pos=[0, 0, 0.09])
      pole.add_joint(like, name="pole", type=joints.mjJNT_BALL, range=[0, 90], damping=0.1)
    radius = 0.05 if planar else 0.02
    pole.add_geom(like, fromto=[0, 0, 0, 0, 0, self._LENGTH], size=[radius, 0, 0], mass=0.5)

  def reset(self, model: Any, data: Any, random: np.random.Generator) -> None:
    _calm(model, data, random, "pole")

  def advance(self, model: Any, data: Any) -> tuple[float, bool]:
    down = bool(data.body("pole").xmat[8] < self._LEAST_COSINE)
    return float(not down), down

  def observe(self, data: Any) -> Observation:
    return {"task": data.joint("pole").qpos.copy()}


def _calm(model: Any, data: Any, random: np.random.Generator, name: str) -> None:
  """Starts a body's joints with less noise than the robot's."""
  body = model.body(name)
  for index in range(body.jntadr[0], body.jntadr[0] + body.jntnum[0]):
    joint, start = data.joint(index), model.jnt_qposadr[index]
    rest = model.qpos0[start : start + len(joint.qpos)]
    joint.qpos = rest + random.uniform(-_OBJECT_NOISE, _OBJECT_NOISE, len(rest))
    joint.qvel = random.normal(0, _OBJECT_NOISE, len(joint.qvel))
