"""The frame of reference that a chunk of actions is predicted in."""

import numpy as np
import tensorflow as tf

from trainer import config
from trainer.algorithms.flow.actions import ActionVector
from trainer.data import specs
from trainer.data.specs import Tensors

# A step's motion is small beside the distances in a scene, and would otherwise be learned slowly.
_MOTION_GAIN = 3.0
# The inverse of the distance at which the way to the workspace's centre starts to saturate, in
# standard deviations of the action.
_REACH = 2.0


class ActionFrame:
  """Its origin is the robot's position, if that is named, and its axes those of an object, if any.

  Its methods take a window of [B, history, ...] observations by path, in the data's units.

  Attributes:
    described: the observations that `describe` stands in for; none if there is no object.
  """

  def __init__(
    self, spec: specs.Spec, actions: ActionVector, relative_to: str | None, keypoints: str | None
  ):
    self._spec, self._actions = spec, actions
    self._anchor = anchor_path(spec, relative_to)
    self._keypoints = _keypoints(spec, keypoints, self._anchor)
    self.described = (self._anchor, self._keypoints) if self._keypoints else ()

  def from_world(self, chunk: tf.Tensor, window: Tensors) -> tf.Tensor:
    """[B, K, A] action vectors, in the frame."""
    offsets = chunk - self._origin(window)
    return _project(offsets * self._stretch(), self._axes(window)) if self._keypoints else offsets

  def to_world(self, chunk: tf.Tensor, window: Tensors) -> tf.Tensor:
    if self._keypoints:
      chunk = _project(chunk, tf.transpose(self._axes(window), [0, 2, 1])) / self._stretch()
    return chunk + self._origin(window)

  def describe(self, window: Tensors) -> tf.Tensor:
    """[B, F] the robot, its motion, the workspace and the world's axes, as seen from the object."""
    assert self._anchor
    robot = tf.cast(window[self._anchor], tf.float32)
    centre = tf.reduce_mean(self._points(window), axis=1, keepdims=True)
    workspace, unit, _, _ = tf.unstack(self._actions.statistics)
    motion = _MOTION_GAIN * (robot[:, :-1] - robot[:, -1:])
    axes, unit = self._axes(window), tf.reduce_mean(unit)
    # Far away only the direction counts, so an object in a new corner looks like a known one.
    inwards = _REACH * (workspace - centre) / unit
    inwards *= tf.math.rsqrt(1 + tf.reduce_sum(tf.square(inwards), axis=-1, keepdims=True))
    vectors = tf.concat([(robot - centre) / unit, motion / unit, inwards], axis=1)
    seen = tf.concat([_project(vectors, axes), axes / 2], axis=1)
    return tf.reshape(seen, [-1, seen.shape[1:].num_elements()])

  def _origin(self, window: Tensors) -> tf.Tensor | float:
    if not self._anchor:
      return 0.0
    return self._actions.encode(dict.fromkeys(self._spec.action, window[self._anchor][:, -1:]))

  def _stretch(self) -> tf.Tensor:
    """Gives the elements of an action vector one unit, so that it can be rotated."""
    unit = self._actions.statistics[1]
    return unit / tf.reduce_mean(unit)

  def _points(self, window: Tensors) -> tf.Tensor:
    """[B, N, A] the newest keypoints."""
    assert self._keypoints
    newest, size = tf.cast(window[self._keypoints][:, -1], tf.float32), self._actions.size
    return tf.reshape(newest, [-1, newest.shape[1:].num_elements() // size, size])

  def _axes(self, window: Tensors) -> tf.Tensor:
    """[B, A, A] orthonormal rows, by Gram-Schmidt on the first A keypoints."""
    points = self._points(window)
    x = tf.math.l2_normalize(points[:, 1] - points[:, 0], axis=-1)
    if self._actions.size == 2:
      return tf.stack([x, tf.stack([-x[:, 1], x[:, 0]], axis=-1)], axis=1)
    z = tf.math.l2_normalize(_cross(x, points[:, 2] - points[:, 0]), axis=-1)
    return tf.stack([x, _cross(z, x), z], axis=1)


def _project(vectors: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
  """The [B, N, A] coordinates of [B, N, A] vectors along [B, A, A] rows."""
  return tf.reduce_sum(vectors[:, :, None] * axes[:, None], axis=-1)


def _cross(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
  """Of [B, 3] vectors. LiteRT has no op for it."""
  (a, b, c), (x, y, z) = tf.unstack(first, axis=1), tf.unstack(second, axis=1)
  return tf.stack([b * z - c * y, c * x - a * z, a * y - b * x], axis=1)


def _path(name: str) -> str:
  return name if specs.is_under(name, specs.OBSERVATION) else f"{specs.OBSERVATION}/{name}"


def anchor_path(spec: specs.Spec, name: str | None) -> str | None:
  """The path of the observation that `relative_to` names."""
  if name is None:
    return None
  first, *others = spec.action.values()
  rule = "needs data with one continuous action"
  config.require(not others and not first.classes, "FlowImitation.relative_to", name, rule)
  fitting = [path for path, field in spec.observation.items() if field.shape == first.shape]
  rule = f"must name an observation of the action's shape, {first.shape}: one of {fitting}"
  config.require(_path(name) in fitting, "FlowImitation.relative_to", name, rule)
  return _path(name)


def _keypoints(spec: specs.Spec, name: str | None, anchor: str | None) -> str | None:
  """The path of the observation that `keypoints` names."""
  if name is None:
    return None
  setting, shape = "FlowImitation.keypoints", spec.fields[anchor].shape if anchor else None
  rule = "needs FlowImitation.relative_to, and an action that is a position of 2 or 3 numbers"
  config.require(shape in [(2,), (3,)], setting, name, rule)
  size = int(np.prod(shape or ()))
  fitting = [
    path
    for path, field in spec.observation.items()
    if path in spec.statistics and field.size >= size**2 and field.size % size == 0
    if field.shape[1:] in [(), shape]
  ]
  rule = f"must name an observation of {size} or more points, one after another: one of {fitting}"
  config.require(_path(name) in fitting, setting, name, rule)
  points = np.reshape(spec.statistics[_path(name)].mean, [-1, size])
  rank = np.linalg.matrix_rank(points[1:size] - points[0], tol=1e-6 * np.abs(points).max())
  rule = "must begin with two distinct points, or in space with three that are not on a line"
  config.require(rank == size - 1, setting, name, rule)
  return _path(name)
