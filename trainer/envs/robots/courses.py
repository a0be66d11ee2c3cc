"""The five tasks of the bipedal skills benchmark that pay for getting along a corridor.

Lengths are in metres. The corridor runs along x, and the robot starts at x = 0.
"""

import abc
import bisect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trainer.envs.robots.biped_tasks import TORSO, RewardedTask
from trainer.envs.robots.simulation import Observation

_HALF_WIDTH, _BACK_WALL = 8.0, -4.0
_OBSTACLES = 200
_HURDLE_LENGTH, _BAR_RADIUS = 0.1, 0.1


class PieceKind(NamedTuple):
  """One kind of a course's pieces, which all span the corridor.

  Attributes:
    shape: "BOX", or "CAPSULE" for a bar.
    slots: how many of them, the nearest, are in the simulation at a time.
    length: the most that one measures along x.
    height: the most that one measures along z.
    rgba: their colour.
  """

  shape: str
  slots: int
  length: float
  height: float
  rgba: tuple[float, ...] = (0.8, 0.9, 0.8, 1)


_HURDLE = PieceKind("BOX", 3, _HURDLE_LENGTH, 0.6)
_BAR = PieceKind("CAPSULE", 3, 2 * _BAR_RADIUS, 2 * _BAR_RADIUS)


def _pieces(start: Any, end: Any, bottom: Any, top: Any) -> np.ndarray:
  """[N, 4] each piece's centre in x and z, and its half-sizes in x and z."""
  sums = start + end, bottom + top, end - start, top - bottom
  return np.column_stack(np.broadcast_arrays(*sums)) / 2


class Course(RewardedTask, abc.ABC):
  """Pays 1 on a step that takes the torso past a mark for the first time.

  Hundreds of pieces would slow the simulator down, so a few movable bodies play the nearest ones.
  They are compiled at their largest, which keeps MuJoCo's bounding volumes right as they shrink.

  Attributes:
    pieces: of each kind, in order along x, as from `_pieces`.
    marks: the positions along x that pay.
  """

  kinds: ClassVar[Mapping[str, PieceKind]]
  pieces: dict[str, np.ndarray]
  marks: np.ndarray

  def __init__(self, spec: Any, planar: bool):
    super().__init__(spec, planar)
    self._wall(spec, [_BACK_WALL, 0], [1, 0])
    for side in (-1, 1):
      self._wall(spec, [0, side * _HALF_WIDTH], [0, -side])
    for name, kind in self.kinds.items():
      form: dict[str, Any] = {"size": [kind.length / 2, _HALF_WIDTH, kind.height / 2]}
      form |= {"zaxis": [0, 1, 0]} if kind.shape == "CAPSULE" else {}
      for index in range(kind.slots):
        body = spec.worldbody.add_body(mocap=True)
        self._solid(body, kind.shape, name=f"{name} {index}", rgba=kind.rgba, **form)

  @abc.abstractmethod
  def draw(self, random: np.random.Generator) -> None:
    """Sets `pieces` and `marks`."""

  @abc.abstractmethod
  def sense(self, x: float, ahead: int) -> list[float]:
    """What the torso at `x` observes of the way to the mark with the number `ahead`."""

  def reset(self, model: Any, data: Any, random: np.random.Generator) -> None:
    self.draw(random)
    self._passed = self._ahead = 0
    self._place(model, data, 0.0)

  def advance(self, model: Any, data: Any) -> tuple[float, bool]:
    x = data.xpos[TORSO, 0]
    before, self._ahead = self._ahead, bisect.bisect_left(self.marks, x)
    if self._ahead != before:
      self._place(model, data, x)
    is_new, self._passed = self._ahead > self._passed, max(self._passed, self._ahead)
    return float(is_new), False

  def observe(self, data: Any) -> Observation:
    """Ends with a flag for whether the next mark has yet to pay."""
    sensed = self.sense(data.xpos[TORSO, 0], self._ahead)
    return {"task": np.array([*sensed, self._ahead >= self._passed])}

  def _place(self, model: Any, data: Any, x: float) -> None:
    for name, kind in self.kinds.items():
      pieces, first = self.pieces[name], model.geom(f"{name} 0").id
      start = bisect.bisect_left(pieces[:, 0], x) - kind.slots // 2
      near = pieces[min(max(start, 0), len(pieces) - kind.slots) :][: kind.slots]
      mocap = model.body_mocapid[model.geom_bodyid[first]]
      data.mocap_pos[mocap : mocap + kind.slots, ::2] = near[:, :2]
      if kind.shape == "BOX":
        model.geom_size[first : first + kind.slots, ::2] = near[:, 2:]
    self._mujoco.mj_kinematics(model, data)  # Or a video would show new sizes in old places.


def _spaced(random: np.random.Generator) -> np.ndarray:
  """Where hurdles and bars stand. No robot gets to the last in an episode."""
  return 1 + np.cumsum(random.uniform(3, 6, _OBSTACLES))


def _hurdles(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
  """The benchmark draws a half-size and sinks part of the box, so tops are 0.16 to 0.46 m high."""
  half = random.uniform(0.1, 0.3, len(x))
  centre = half / 2 + 0.01
  return _pieces(x - _HURDLE_LENGTH / 2, x + _HURDLE_LENGTH / 2, centre - half, centre + half)


def _bars(x: np.ndarray, random: np.random.Generator, planar: bool) -> np.ndarray:
  lowest = 1.2 if planar else 1.0
  clearance = random.uniform(lowest, lowest + 0.3, len(x))
  return _pieces(x - _BAR_RADIUS, x + _BAR_RADIUS, clearance, clearance + 2 * _BAR_RADIUS)


class HurdleCourse(Course):
  """Observes the distance to the next hurdle, and the height of its whole box."""

  kinds: ClassVar = {"hurdle": _HURDLE}

  def draw(self, random: np.random.Generator) -> None:
    self.marks = _spaced(random)
    self.pieces = {"hurdle": _hurdles(self.marks, random)}

  def sense(self, x: float, ahead: int) -> list[float]:
    return [self.marks[ahead] - x, 2 * self.pieces["hurdle"][ahead, 3]]


class LimboCourse(Course):
  """Observes the distance to the next bar, and the height of its top. It may touch the bars."""

  kinds: ClassVar = {"bar": _BAR}

  def draw(self, random: np.random.Generator) -> None:
    self.marks = _spaced(random)
    self.pieces = {"bar": _bars(self.marks, random, self.planar)}

  def sense(self, x: float, ahead: int) -> list[float]:
    return [self.marks[ahead] - x, self.pieces["bar"][ahead, 1] + _BAR_RADIUS]


class MixedCourse(Course):
  """Hurdles and bars in turn. Observes whether a bar is next, the distance to it, and its size."""

  kinds: ClassVar = {"hurdle": _HURDLE, "bar": _BAR}

  def draw(self, random: np.random.Generator) -> None:
    self.marks = _spaced(random)
    self.pieces = {"bar": _bars(self.marks[1::2], random, self.planar)}
    self.pieces["hurdle"] = _hurdles(self.marks[::2], random)

  def sense(self, x: float, ahead: int) -> list[float]:
    index, is_bar = divmod(ahead, 2)
    centre = self.pieces["bar" if is_bar else "hurdle"][index, 1]
    return [is_bar, self.marks[ahead] - x, centre + _BAR_RADIUS if is_bar else 2 * centre]


class StairCourse(Course):
  """Ten steps up, a landing, and ten down. Observes the distances to the next two steps' middles.

  The torso's height is measured from the step below it.
  """

  _STEPS, _RISE, _START, _LANDING = 10, 0.2, 3.0, 6.0
  kinds: ClassVar = {"step": PieceKind("BOX", 2 * _STEPS + 1, _LANDING, _STEPS * _RISE)}

  def draw(self, random: np.random.Generator) -> None:
    lengths = np.insert(random.uniform(0.5, 1, 2 * self._STEPS), self._STEPS, self._LANDING)
    self._edges = self._START + np.cumsum([0, *lengths])
    up = self._RISE * np.arange(1, self._STEPS + 1)
    self._levels = np.concatenate([[0], up, up[-1:], up[::-1], [0]])
    self.pieces = {"step": _pieces(self._edges[:-1], self._edges[1:], 0, self._levels[1:-1])}
    self.marks = np.delete(self.pieces["step"][:, 0], self._STEPS)

  def sense(self, x: float, ahead: int) -> list[float]:
    return [*(self.marks[ahead : ahead + 2] - x), 10, 20][:2]

  def ground(self, x: float) -> float:
    return self._levels[bisect.bisect_left(self._edges, x)]


class GapCourse(Course):
  """Platforms with shallow gaps between them. To touch a gap's floor ends the episode, for -1.

  Observes the distances to the start of the next gap and of the next platform.
  """

  _START, _DEPTH, _THICKNESS = 4.0, 0.05, 0.2
  kinds: ClassVar = {
    "platform": PieceKind("BOX", 8, _START + _HALF_WIDTH, _THICKNESS, (0.3, 0.4, 0.5, 1)),
    "gap": PieceKind("BOX", 8, 0.7, _THICKNESS, (0.9, 0.3, 0.1, 1)),
  }

  def __init__(self, spec: Any, planar: bool):
    super().__init__(spec, planar)
    spec.geom("floor").pos[2] = -2 * self._THICKNESS  # Out of reach, below all the pieces.

  def reset(self, model: Any, data: Any, random: np.random.Generator) -> None:
    super().reset(model, data, random)
    self._first_gap, self._touched = model.geom("gap 0").id, False

  def draw(self, random: np.random.Generator) -> None:
    gaps = random.uniform(0.2, 0.7, _OBSTACLES)
    lengths = random.uniform(0.5 if self.planar else 1.0, 2.5, _OBSTACLES)
    ends = self._START + np.cumsum(gaps + lengths)
    self.marks = ends - lengths
    self._gap_starts = self.marks - gaps
    platforms = np.append(-_HALF_WIDTH, self.marks), np.append(self._START, ends)
    self.pieces = {
      "platform": _pieces(*platforms, -self._THICKNESS, 0),
      "gap": _pieces(self._gap_starts, self.marks, -self._DEPTH - self._THICKNESS, -self._DEPTH),
    }

  def watch(self, data: Any) -> None:
    # The gaps are the model's last geoms, and only the robot collides with them.
    self._touched |= bool(data.contact.geom.max(initial=0) >= self._first_gap)

  def advance(self, model: Any, data: Any) -> tuple[float, bool]:
    outcome = super().advance(model, data)
    return (-1.0, True) if self._touched else outcome

  def sense(self, x: float, ahead: int) -> list[float]:
    return [self._gap_starts[bisect.bisect_left(self._gap_starts, x)] - x, self.marks[ahead] - x]
