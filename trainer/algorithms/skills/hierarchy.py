"""The high-level agent: it picks a goal space and a goal, which frozen skills then pursue."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from trainer import config, errors
from trainer.algorithm import Algorithm, Context, Loss, Metric, Terms
from trainer.algorithms.sac import SoftActorCriticBase
from trainer.algorithms.skills import curriculum
from trainer.algorithms.skills.learner import Skills
from trainer.data import specs
from trainer.data.batch import Batch
from trainer.data.specs import Tensors
from trainer.envs import base, goal_space, wrappers
from trainer.graph import keys
from trainer.losses import soft
from trainer.networks import actor_critic


@gin.configurable(denylist=["spec"])
@dataclasses.dataclass(eq=False)
class HSD3(SoftActorCriticBase):
  """HSD-3 (Gehring et al. 2021): learns to choose a goal space and a goal for frozen skills.

  Its acting state holds the steps since the last choice, the goal space, the goal, and the goal's
  target.

  Attributes:
    skills: the pre-trained `Skills` run: bind `@Trained`.
    interval: environment steps between high-level actions.
    alpha: initial entropy temperature of the goal policy in each goal space.
    beta: initial entropy temperature of the goal-space policy. Its target is half the maximum
      entropy.
    ctrl_eps: use the skills' tasks whose controllability is at least 1 minus this.
    rank_min: use only tasks that combine at least this many feature groups.
    rank_max: use only tasks that combine at most this many feature groups.
    goal_dims: keys of the tasks to use as goal spaces, in place of `ctrl_eps`, `rank_min` and
      `rank_max`.
  """

  skills: Callable[[], Algorithm] = gin.REQUIRED
  interval: int = 5
  alpha: float = 1.0
  beta: float = 1.0
  ctrl_eps: float = 1.0
  rank_min: int = 1
  rank_max: int = 99
  goal_dims: Sequence[str] | None = None

  records_state = False

  def __post_init__(self) -> None:
    super().__post_init__()
    config.Check(self).positive("interval", "beta")
    self.sequence_length = self.interval
    skills = None if isinstance(self.skills, Algorithm) else self.skills()
    if not isinstance(skills, Skills):
      raise errors.InputError(
        "HSD3.skills must be @Trained, without brackets, and Trained.path a run of @Skills."
      )
    self._adopt(skills)
    indices = self._choose_tasks(skills)
    self._keys = tuple(skills.curriculum.keys[index] for index in indices)
    # Saved with the weights, whose heads stand for these spaces even if the skills' run moves on.
    self.masks = tf.Variable(skills.curriculum.masks[indices], trainable=False)
    count, size = self.masks.shape

    # The raw features hold absolute positions, which would only mislead the upper levels.
    fields = self.spec.observation
    whole = {path: f for path, f in fields.items() if path != goal_space.FEATURES} or fields
    self.inputs = actor_critic.ObservationEncoder(dataclasses.replace(self.spec, fields=whole))
    seen = self.inputs.example()
    self.space_actor = actor_critic.Tower(self.network, seen, [count], scale=1e-4)
    self.goal_actor = actor_critic.GaussianActor(self.network, seen, [count, size])
    first = tf.zeros([1], tf.int32)
    example = self._critic_inputs(seen, first, tf.zeros([1, size]), first)
    self.critics["q"] = actor_critic.Critics(example, network=self.network)
    self.log_alpha = self._log_temperature(self.alpha, (count,))
    self.log_beta = self._log_temperature(self.beta)

  @property
  def state_size(self) -> int:
    return 2 + 2 * self._space.size

  def objectives(self) -> Mapping[str, Any]:
    parts = {"critic": self.critics["q"].online, "actor": [self.space_actor, self.goal_actor]}
    return parts | ({"temperature": [self.log_alpha, self.log_beta]} if self.learn_alpha else {})

  def begin_run(self) -> None:
    super().begin_run()
    if self.spec.environment and (repeat := _repeat(self.spec.environment)) != self._skill_repeat:
      raise errors.InputError(
        f"The skills hold an action for {self._skill_repeat} frame(s), and Run.environment for "
        f"{repeat}. Give it the same @ActionRepeat() as the skills' Goals.robot."
      )

  def act(
    self, observation: Any, state: tf.Tensor, key: tf.Tensor | None, step: Any = None
  ) -> tuple[Any, tf.Tensor, Tensors]:
    body, features = self._space.read(specs.flatten(observation, specs.OBSERVATION), keras.ops)
    space, goal = self._choose(self.inputs(observation), key, step)
    fresh = [tf.cast(space[:, None], tf.float32), goal, self._space.target(goal, features)]
    phase = state[:, :1]
    held = tf.where(tf.equal(phase, 0), tf.concat(fresh, axis=1), state[:, 1:])
    space, (goal, target) = tf.cast(held[:, 0], tf.int32), tf.split(held[:, 1:], 2, axis=1)

    mask = tf.gather(self.masks, space)
    seen = {"body": body, "goal": self._space.goal_input(target, features, mask), "mask": mask}
    mean, _ = self.skill_actor.gaussian(self.skill_inputs(seen))
    state = tf.concat([(phase + 1) % self.interval, held], axis=1)
    extra = {"phase": tf.cast(phase[:, 0], tf.int32), "space": space, "goal": goal}
    return self._box.from_unit(tf.tanh(mean)), state, extra

  def loss(self, batch: Batch, context: Context) -> Terms:
    critics, count = self.critics["q"], len(self._keys)
    phase, space = (tf.cast(batch[f"extra/{name}"][:, 0], tf.int32) for name in ("phase", "space"))
    reward, last, factor = soft.n_step_rewards(
      batch.reward, batch.terminated, batch.truncated, self.discount, phase
    )
    next_inputs = self.inputs(soft.at_step(batch.next_observation, last))
    goal, elapsed = batch["extra/goal"][:, 0], phase + last + 1
    new_goal_value, _, _ = self._value(next_inputs, context, target=True)
    # A time limit, or the end of an actor's rollout, truncates a goal that would still be held.
    held = critics.minimum(self._critic_inputs(next_inputs, space, goal, elapsed), target=True)
    next_value = tf.where(elapsed < self.interval, held, new_goal_value)
    target = tf.stop_gradient(reward + factor * next_value)
    seen = self.inputs(tf.nest.map_structure(lambda x: x[:, 0], batch.observation))
    q = critics(self._critic_inputs(seen, space, goal, phase), context.training)

    value, logits, log_prob = self._value(seen, context, target=False)
    probs, entropy = tf.stop_gradient(tf.nn.softmax(logits)), soft.choice_entropy(logits)
    alpha, beta = tf.exp(self.log_alpha), tf.exp(self.log_beta)
    terms: dict[str, Loss | Metric] = {
      "critic_loss": Loss(tf.reduce_sum(tf.square(q - target), 0), objective="critic"),
      "actor_loss": Loss(-value, objective="actor"),
      "q": Metric(tf.reduce_mean(q, axis=0)),
      "space_entropy": Metric(entropy),
      "goal_entropy": Metric(-tf.reduce_sum(probs * log_prob, axis=1)),
      "alpha": Metric(tf.reduce_sum(probs * alpha, axis=1)),
      "beta": Metric(beta + tf.zeros_like(value)),
      "space_q": Metric(tf.reduce_mean(q, axis=0), by=space, labels=self._keys),
    }
    if self.learn_alpha:
      by_space = soft.temperature_loss(alpha, -log_prob, -self.target_entropy_factor)
      beta_loss = soft.temperature_loss(beta, entropy, math.log(count) / 2)
      terms["alpha_loss"] = Loss(tf.reduce_sum(probs * by_space, 1), objective="temperature")
      terms["beta_loss"] = Loss(beta_loss, objective="temperature")
    return terms

  def _adopt(self, skills: Skills) -> None:
    """Keeps the skills' policy, so that it is saved and exported with the upper levels."""
    self._space, self._box = skills.rules.space, skills.box
    self.skill_inputs, self.skill_actor = skills.inputs, skills.actor
    self._skill_repeat = _repeat(skills.rules.robot)
    self.skill_actor.network.trainable = self.skill_actor.output.trainable = False
    for moments in self.skill_inputs.moments.values():
      moments.trainable = False
    for path, needed in (self._space.fields | skills.spec.action).items():
      if path not in self.spec.fields or self.spec.fields[path].shape != needed.shape:
        raise errors.InputError(
          f"The skills of {skills.rules.robot.name} need {path} of shape {needed.shape}, which "
          "Run.environment lacks. Use a task for the same robot."
        )

  def _choose_tasks(self, skills: Skills) -> list[int]:
    check, state, tasks = config.Check(self), skills.task_state(), skills.curriculum.tasks
    known = {tasks[index]: int(index) for index in np.flatnonzero(state.measured)}
    if self.goal_dims is not None:
      wanted = dict.fromkeys(goal_space.parse(key, "HSD3.goal_dims") for key in self.goal_dims)
      rule = f"must be among the skills' scored tasks: {[goal_space.key_of(t) for t in known]}"
      check("goal_dims", wanted and wanted.keys() <= known.keys(), rule)
      return [known[task] for task in wanted]
    good = curriculum.at_least(state.control, 1 - self.ctrl_eps)
    indices = [p for t, p in known.items() if good[p] and self.rank_min <= len(t) <= self.rank_max]
    rule = f"leaves none of the skills' tasks of rank {self.rank_min} to {self.rank_max}"
    check("ctrl_eps", indices, rule)
    return indices

  def _choose(
    self, seen: Tensors, key: tf.Tensor | None, step: tf.Tensor
  ) -> tuple[tf.Tensor, tf.Tensor]:
    """A [B] space, and a [B, U] goal that is 0 outside it."""
    scores = self.space_actor(seen)
    if key is not None:
      uniform = tf.random.stateless_uniform(tf.shape(scores), keys.fold(key, "space"), 1e-20, 1.0)
      gumbel = -tf.math.log(-tf.math.log(uniform))
      scores = tf.where(step < self.random_updates, 0.0, scores) + gumbel
    space = tf.argmax(scores, axis=1, output_type=tf.int32)
    goals = self._explore(*self.goal_actor.gaussian(seen), key, step) * self.masks
    return space, tf.gather(goals, space, batch_dims=1)

  def _critic_inputs(
    self, seen: Tensors, space: tf.Tensor, goal: tf.Tensor, phase: tf.Tensor
  ) -> Tensors:
    mask = tf.gather(self.masks, space)
    return seen | {"mask": mask, "goal": goal * mask, "phase": tf.one_hot(phase, self.interval)}

  def _value(
    self, seen: Tensors, context: Context, target: bool
  ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The [B] soft value of choosing now, and [B, n] logits and log-densities per feature."""
    count, size = self.masks.shape
    logits = self.space_actor(seen, context.training)
    mean, log_std = self.goal_actor.gaussian(seen, context.training)
    goals, log_prob = soft.squash(mean, log_std, context.normal([count, size]))
    log_prob = tf.reduce_sum(log_prob * self.masks, axis=2) / tf.reduce_sum(self.masks, axis=1)
    spaces = tf.tile(tf.range(count), [logits.shape[0]])
    repeated = {path: tf.repeat(value, count, axis=0) for path, value in seen.items()}
    inputs = self._critic_inputs(repeated, spaces, tf.reshape(goals, [-1, size]), 0 * spaces)
    q = tf.reshape(self.critics["q"].minimum(inputs, target), [-1, count])
    alpha, beta = tf.exp(self.log_alpha), tf.exp(self.log_beta)
    return soft.hierarchical_value(logits, q, log_prob, alpha, beta), logits, log_prob


def _repeat(environment: base.Environment) -> int:
  held = (wrapper for wrapper, _ in environment.interface.held)
  return math.prod(x.times for x in held if isinstance(x, wrappers.ActionRepeat))
