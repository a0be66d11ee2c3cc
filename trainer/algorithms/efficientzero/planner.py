"""The tree search, with a world model as its simulator."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.algorithms.efficientzero.actions import Actions, PolicyTarget, SampledActions
from trainer.losses.supports import Support
from trainer.networks.world_models import WorldModel
from trainer.search import tree
from trainer.search.tree.rules import Uniform


class SearchResult(NamedTuple):
  """What N searches found.

  Attributes:
    action: [N, ...] the one to take, as the search has it.
    target: for the policy.
    value: [N] the model's own value of the root.
    search_value: [N] the search's.
  """

  action: tf.Tensor
  target: PolicyTarget
  value: tf.Tensor
  search_value: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Planner:
  """Searches in whichever model it is given, always in inference mode.

  The attributes are those of `EfficientZero`.
  """

  rule: tree.Rule
  actions: Actions
  values: Support
  rewards: Support
  discount: float
  value_bounds: tuple[float, float] | None
  prefix_steps: int
  edge_steps: int
  search_value: Literal["mean", "policy"]

  def heads(self, model: WorldModel, uniform: Uniform) -> tf.Tensor | None:
    """[N, E] flags for two random value heads, if there are more than two."""
    if model.value_heads <= 2:
      return None
    draws = uniform([model.value_heads])
    return draws >= tf.math.top_k(draws, 2).values[:, 1:]

  def value(self, outputs: tf.Tensor, heads: tf.Tensor | None = None) -> tf.Tensor:
    """[..., E, size] outputs -> [...] the least value among the flagged heads."""
    values = self.values.decode(outputs)
    least = tf.reduce_min(values if heads is None else tf.where(heads, values, np.inf), axis=-1)
    return tf.clip_by_value(least, *self.value_bounds) if self.value_bounds else least

  def __call__(
    self,
    model: WorldModel,
    latent: tf.Tensor,
    legal: tf.Tensor | None,
    uniform: Uniform | None,
    temperature: Any = 1.0,
  ) -> SearchResult:
    """Searches from [N, ...] latents. Without `uniform` draws, it does not explore."""
    count, actions, explore = tf.shape(latent)[0], self.actions, uniform is not None
    draw = uniform or _fixed(count)
    heads, first, later = self.heads(model, draw), None, None
    if isinstance(actions, SampledActions):
      width, size = actions.root_samples + actions.wide_samples, actions.encoded_size
      first = draw([width, size])
      # One large draw costs far less than a small one in every simulation.
      later = draw([self.rule.budget(width, True), actions.inner_samples, size])

    def node(latent: tf.Tensor, lstm_state: Any, draws: Any, widen: bool = False) -> tree.Node:
      values, policy = model.predict(latent, noisy=explore)
      found = tree.Node((latent, lstm_state), self.value(values, heads), policy)
      if not isinstance(actions, SampledActions):
        return found
      samples = actions.sample(policy, draws, widen)
      return found._replace(logits=tf.zeros_like(samples[..., 0]), actions=samples)

    def simulate(state: Any, action: tf.Tensor, simulation: tf.Tensor) -> tree.Transition:
      latent = model.advance(state[0], actions.encode(action))
      reward, lstm_state = model.predict_reward([latent], state[1])
      draws = None if later is None else tf.gather(later, simulation, axis=1)
      return tree.Transition(
        node(latent, lstm_state, draws), self.rewards.decode(reward), self.discount
      )

    root = node(latent, model.initial_lstm_state(count), first, explore)._replace(legal=legal)
    step: tree.Model = simulate
    if model.prefix_memory:
      root, step = tree.with_value_prefix(root, step, self.prefix_steps)
    found = tree.search(root, tree.repeated(step, self.edge_steps), self.rule, uniform, temperature)
    candidates = found.policy[..., None][..., :0] if root.actions is None else root.actions
    target = PolicyTarget(found.policy, found.choice, candidates)
    value = found.value
    if self.search_value == "policy":
      # The floor keeps the mean defined if the policy puts all its weight on untried actions.
      weights = tf.where(found.visits > 0, tf.maximum(found.policy, 1e-20), 0.0)
      value = tf.reduce_sum(weights * found.q, axis=1) / tf.reduce_sum(weights, axis=1)
    return SearchResult(found.action, target, root.value, value)


def _fixed(count: tf.Tensor) -> Uniform:
  """The same draws for every row and call, so that a greedy action depends on its state alone.

  Along the last axis but one they are spread evenly over [0, 1), and so cover the policy well.
  """
  random = np.random.default_rng(0)

  def uniform(shape: Sequence[int]) -> tf.Tensor:
    axis = max(0, len(shape) - 2)
    ranks = random.random(shape).argsort(axis)
    return tf.broadcast_to(np.float32((ranks + 0.5) / shape[axis]), [count, *shape])

  return uniform
