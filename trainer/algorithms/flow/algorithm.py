"""Behaviour cloning with a generative model of action chunks, on a receding horizon.

It follows Diffusion Policy (Chi et al. 2023), with flow matching in place of diffusion.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from trainer import config
from trainer.algorithm import MAIN, Algorithm, Context, Loss, Metric, Terms
from trainer.algorithms.flow import maths
from trainer.algorithms.flow.actions import ActionVector
from trainer.algorithms.flow.frames import ActionFrame, anchor_path
from trainer.algorithms.flow.network import FlowNetwork
from trainer.data import specs
from trainer.data.batch import Batch, blank, merge_axes, widen
from trainer.data.specs import Tensors
from trainer.graph import variables
from trainer.networks import augment
from trainer.networks.inputs import Inputs

# Greedy acting cycles through this many sets of noise. With one, it could stall at a fixed point.
_NOISE_SETS = 16


@gin.configurable(denylist=["spec"])
@config.fixed_on_resume("relative_to", "keypoints", "action_scale", "crop")
@config.changes_scores("execute", "integration_steps", "candidates")
class FlowImitation(Algorithm):
  """Imitation by flow matching: samples a chunk of actions, takes the first few, and samples again.

  It acts with an exponential moving average (EMA) of its weights. In validation, `action_error` is
  the mean squared error of a sampled chunk, in standard deviations of the action squared.

  Args:
    spec: the data's fields and statistics.
    history: the observation horizon: how many steps of observations the policy sees.
    chunk: the prediction horizon: how many steps of actions the policy predicts at once.
    execute: the action horizon: how many steps of a chunk are taken before the next is sampled.
    integration_steps: the Euler steps from noise to a chunk.
    candidates: greedy acting makes this many chunks from fixed noise, and takes the one where they
      are densest.
    ema_decay: the decay of the averaged weights for each update. It is lower early in a run.
    relative_to: the observation that holds the current value of a position-controlled action, such
      as "state". Chunks are then predicted as offsets from it.
    keypoints: with `relative_to`, the observation that holds points on a rigid object, in the
      action's 2 or 3 coordinates. Chunks are then predicted along that object's axes, and the
      policy sees its present pose in place of the points.
    action_scale: multiplies standardised actions before noise is added. Raise it where they are
      small beside the action's standard deviation, as offsets are.
    noise_draws: the noisy copies of each chunk in an update. They share one pass of the encoders.
    crop: the fraction of an image's height and width that is kept: at a random place in training,
      and at the centre when acting.
    augmentations: image augmentations for training, such as `@color_jitter`.
    text_bytes: the most UTF-8 bytes in an instruction.
  """

  reads = ("observation", "action")
  records_state = False

  def __init__(
    self,
    spec: specs.Spec,
    history: int = 2,
    chunk: int = 16,
    execute: int = 8,
    integration_steps: int = 10,
    candidates: int = 8,
    ema_decay: float = 0.999,
    relative_to: str | None = None,
    keypoints: str | None = None,
    action_scale: float = 1.0,
    noise_draws: int = 1,
    crop: float = 1.0,
    augmentations: Sequence[augment.Augmentation] = (),
    text_bytes: int = 128,
  ):
    self.history, self.chunk, self.execute = history, chunk, execute
    self.integration_steps, self.candidates = integration_steps, candidates
    self.ema_decay, self.action_scale, self.noise_draws = ema_decay, action_scale, noise_draws
    self._spec, self.crop, self._augmentations = spec, crop, augmentations
    self.text_bytes = text_bytes
    check = config.Check(self)
    check.at_least(1, "history", "chunk", "integration_steps", "candidates", "noise_draws")
    check.positive("action_scale", "text_bytes")
    check("execute", 1 <= execute <= chunk, "must be from 1 to FlowImitation.chunk")
    check("ema_decay", 0 <= ema_decay < 1, "must be at least 0 and below 1")
    check("crop", 0 < crop <= 1, "must be above 0 and at most 1")
    spec.require_pictures("FlowImitation.augmentations", augmentations)
    self._seen = {p: f for p, f in spec.observation.items() if not specs.is_under(p, specs.MASK)}
    self.offsets = dict.fromkeys(self._seen, range(1 - history, 1)) | {specs.ACTION: range(chunk)}

    self.inputs, self.actions = Inputs(spec), ActionVector(spec, anchor_path(spec, relative_to))
    self._frame = ActionFrame(spec, self.actions, relative_to, keypoints)
    self._shape = chunk, self.actions.size
    self.network, self.averaged = (FlowNetwork(chunk * self.actions.size) for _ in range(2))
    window = blank(self._seen, 1, history)
    window |= {path: tf.zeros([1, 1, text_bytes], tf.uint8) for path in spec.text}
    for network in self.network, self.averaged:  # Weights are drawn now, in one order.
      network.denoise(self._encode(network, window), tf.zeros([1, *self._shape]), tf.zeros([1]))

  def objectives(self) -> Mapping[str, Any]:
    return {MAIN: self.network}

  def begin_run(self) -> None:
    variables.soft_update(self.averaged, self.network)

  def after_update(self, context: Context) -> None:
    warming_up = 9 / (10 + tf.cast(context.step, tf.float32))
    variables.soft_update(self.averaged, self.network, tf.maximum(1 - self.ema_decay, warming_up))

  def loss(self, batch: Batch, context: Context) -> Terms:
    return self._terms(self.network, batch, context, sample=False)

  def validate(self, batch: Batch, context: Context) -> Terms:
    return self._terms(self.averaged, batch, context, sample=True)

  def _terms(self, network: FlowNetwork, batch: Batch, context: Context, sample: bool) -> Terms:
    seen = augment.augment(batch.observation, self._spec, self._augmentations, context)
    window, draws = specs.flatten(seen, specs.OBSERVATION), self.noise_draws
    condition = self._encode(network, window, context if context.training else None)
    chunk = self._frame.from_world(self.actions.encode(batch.flat), window) * self.action_scale
    error = maths.velocity_error(
      functools.partial(network.denoise, tf.repeat(condition, draws, axis=0)),
      tf.repeat(chunk, draws, axis=0),
      merge_axes(context.normal([draws, *self._shape])),
      merge_axes(context.uniform([draws])),
    )
    error = tf.reduce_mean(
      tf.reshape(error, [batch.weight.shape[0], draws, *self._shape]), axis=[1, 3]
    )
    terms: dict[str, Loss | Metric] = {"velocity_error": Loss(error, batch.valid(specs.ACTION))}
    if sample:
      missed = (self._integrate(condition, context.normal(self._shape)) - chunk) ** 2
      terms["action_error"] = Metric(missed / self.action_scale**2, batch.valid(specs.ACTION))
    return terms

  def initial_state(self) -> Any:
    """The steps taken, the actions still to take, and the observations before this one."""
    earlier = {p: np.zeros([self.history - 1, *f.shape], "float32") for p, f in self._seen.items()}
    queue = np.zeros([self.execute - 1, self.actions.size], np.float32)
    return {"step": np.zeros([], np.float32), "queue": queue, "earlier": earlier}

  def act(self, observation: Any, state: Any, key: Any) -> tuple[Any, Any, Tensors]:  # type: ignore[override]
    now, step = specs.flatten(observation, specs.OBSERVATION), state["step"]
    window = {path: now[path][:, None] for path in self._spec.text}
    for path, earlier in state["earlier"].items():
      window[path] = newest = tf.cast(now[path], tf.float32)[:, None]
      if self.history > 1:  # The first observation stands in for those before it, as in training.
        earlier = tf.where(widen(tf.equal(step, 0), newest.shape.rank), newest, earlier)
        window[path] = tf.concat([earlier, newest], axis=1)
    due, waiting = (
      tf.equal(step % self.execute, 0),
      tf.pad(state["queue"], [[0, 0], [0, 1], [0, 0]]),
    )

    def refilled() -> tf.Tensor:
      return tf.where(due[:, None, None], self._plan(window, step, key), waiting)

    queue = tf.ensure_shape(tf.cond(tf.reduce_any(due), refilled, lambda: waiting), waiting.shape)
    after = {
      "step": step % (self.execute * _NOISE_SETS) + 1,  # It wraps, but never to 0.
      "queue": queue[:, 1:],
      "earlier": {path: window[path][:, 1:] for path in self._seen},
    }
    return specs.part(self.actions.decode(queue[:, 0], now), specs.ACTION), after, {}

  def _plan(self, window: Tensors, step: tf.Tensor, key: Any) -> tf.Tensor:
    """The next [B, execute, A] action vectors."""
    condition, count = self._encode(self.averaged, window), self.candidates
    if key is None:
      # Not zeros: between two equal modes, those would flow to their mean.
      fixed = np.random.RandomState(0).standard_normal([_NOISE_SETS, count, *self._shape])
      noise = tf.gather(np.float32(fixed), tf.cast(step / self.execute, tf.int32) % _NOISE_SETS)
      copies = tf.reshape(tf.tile(condition, [1, count]), [-1, condition.shape[1]])
      chunks = self._integrate(copies, tf.reshape(noise, [-1, *self._shape]))[:, : self.execute]
      chunks = tf.reshape(chunks, [-1, count, self.execute * self.actions.size])
      chunk = tf.reduce_sum(chunks * maths.densest(chunks)[..., None], axis=1)
      chunk = tf.reshape(chunk, [-1, self.execute, self.actions.size])
    else:
      noise = tf.random.stateless_normal([tf.shape(step)[0], *self._shape], key, alg="philox")
      chunk = self._integrate(condition, noise)[:, : self.execute]
    return self._frame.to_world(chunk / self.action_scale, window)

  def _integrate(self, condition: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    denoise = functools.partial(self.averaged.denoise, condition)
    return maths.integrate(denoise, noise, self.integration_steps)

  def _encode(
    self, network: FlowNetwork, window: Tensors, training: Context | None = None
  ) -> tf.Tensor:
    """[B, width], from [B, history, ...] observations and [B, 1, L] texts in the data's units."""
    history = {}
    for path in (path for path in self._seen if path not in self._frame.described):
      value = self.inputs.prepare(path, merge_axes(window[path]))
      if self._seen[path].is_picture:
        images = tf.reshape(value, [-1, self.history, *value.shape[1:]])
        history[path] = augment.crop(images, self.crop, training)
      else:
        history[path] = tf.reshape(value, [-1, self.history * value.shape[1:].num_elements()])
    if self._frame.described:
      history["frame"] = self._frame.describe(window) * self.action_scale
    texts = {path: window[path][:, 0] for path in self._spec.text}
    return network.encode(history, texts, training is not None)
