"""Fits a value net to the values of searched moves, and a policy to their equilibria."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import gin
import tensorflow as tf
from absl import logging

from trainer import config
from trainer.agent import Agent
from trainer.algorithm import Algorithm, Context, Loss, Metric, Terms
from trainer.algorithms.equilibrium_search import targets
from trainer.algorithms.equilibrium_search.collector import SearchCollector
from trainer.algorithms.equilibrium_search.evaluation import SearchEvaluation
from trainer.algorithms.equilibrium_search.lookahead import Lookahead, Networks
from trainer.algorithms.equilibrium_search.play import SearchPlay
from trainer.arena import match
from trainer.arena.player import GamePlayer
from trainer.arena.referee import Limits
from trainer.arena.search_agent import SearchAgent, export_signatures
from trainer.arena.starts import Starts
from trainer.data import specs
from trainer.data.batch import Batch, merge_axes
from trainer.data.specs import Spec, Tensors
from trainer.games import base
from trainer.graph import variables
from trainer.losses.policy_gradient import sampled_entropy
from trainer.networks.seats import Rows, SeatPolicy
from trainer.networks.seats.joint import JointPolicy
from trainer.search import one_step
from trainer.stage import Collector, Judge, Stage, Trial

_POLICY, _VALUE = "policy", "value"


@gin.configurable(denylist=["spec"])
@config.changes_scores("blueprint_run")
@dataclasses.dataclass(eq=False)
class EquilibriumSearch(GamePlayer, Algorithm):
  """Deep Nash value iteration, as in DORA, Diplodocus and Cicero. Use it with `@OffPolicy`.

  Attributes:
    spec: a game's fields.
    blueprint_run: `@Trained`, to take the blueprint (anchor) policy from another run. By default it
      is a frozen copy of the initial policy, after any warm start.
    value_weight: coefficient of the value loss, the squared error of all players' values; 0 leaves
      the value untrained.
    policy_weight: coefficient of the policy's cross-entropy loss; 0 leaves the policy untrained.
    sampled_entropy_weight: coefficient of an entropy bonus estimated from sampled actions.
    policy_target: `@ActionValueTarget()` to train the policy on action values. With None the target
      is the search's equilibrium policy.
    sample_target: train on one action sampled from the policy target, which avoids decoding every
      candidate.
    max_probability: leave out of the policy loss any action whose probability already exceeds this.
    separate_value: use a separate value network and optimiser, configured in the scope `value/`.
    policy_update_chance: probability that an update includes the policy losses.
    value_update_chance: probability that an update includes the value loss.
    use_trained_policy: in self-play, take candidates from the policy being trained, not from the
      blueprint.
    use_trained_value: in self-play, search with the value network being trained, not with a frozen
      one.
    average_policy: act with a running average of the policy's weights, in which update n has step
      size 2 / (n + 1).
    sequence_length: consecutive steps in each sequence of a batch.
  """

  spec: Spec
  blueprint_run: Callable[[], Algorithm] | None = None
  value_weight: float = 1.0
  policy_weight: float = 0.1
  sampled_entropy_weight: float = 0.0
  policy_target: targets.ActionValueTarget | None = None
  sample_target: bool = False
  max_probability: float = 1.0
  separate_value: bool = False
  policy_update_chance: float = 1.0
  value_update_chance: float = 1.0
  use_trained_policy: bool = True
  use_trained_value: bool = True
  average_policy: bool = False
  sequence_length: int = 1

  def __post_init__(self) -> None:
    game = match.game_of(self.spec.environment)
    self._play, self._limits, self._starts = SearchPlay(), Limits(), Starts()
    self._lookahead, self._evaluation = Lookahead(), SearchEvaluation()
    with gin.config_scope("eval"):
      self._eval_lookahead = Lookahead()
    self._check(game)
    joint = self._lookahead.joint_actions or self._eval_lookahead.joint_actions
    make_policy = JointPolicy if joint else SeatPolicy
    self.policy = make_policy(self.spec)
    self.value = self._make_value()
    self.average = make_policy(self.spec) if self.average_policy else self.policy
    self.blueprint, frozen_value = self._make_frozen(game, make_policy)
    self.frozen_value = self.blueprint if self.use_trained_value else frozen_value
    variables.freeze({"all": [self.blueprint, self.frozen_value]}, ["all"])
    fits = not joint or self.use_trained_policy or isinstance(self.blueprint, JointPolicy)
    config.Check(self)("use_trained_policy", fits, "joint search needs a blueprint that did it too")
    # `Run.init_from` sets this if it brings a value net, which must then not be overwritten.
    unset = tf.zeros([], tf.int64)
    self.value_is_set = tf.Variable(unset, trainable=False) if self.separate_value else None

  def objectives(self) -> Mapping[str, Any]:
    if not self.separate_value:
      return {_POLICY: self.policy}
    parts = {_POLICY: (self.policy, self.policy_weight), _VALUE: (self.value, self.value_weight)}
    return {name: net for name, (net, weight) in parts.items() if weight}

  def begin_run(self) -> None:
    if self.value_is_set is not None and not self.value_is_set.numpy():
      ours, theirs = variables.named(self.value), variables.read(variables.named(self.policy))
      if ours.keys() <= theirs.keys() and not variables.shape_mismatches(ours, theirs):
        variables.soft_update(self.value, self.policy)
      self.value_is_set.assign(1)
    if self.average_policy:
      variables.soft_update(self.average, self.policy)
    if not self.blueprint_run:
      variables.soft_update(self.blueprint, self.policy)
      if self.frozen_value is not self.blueprint:
        variables.soft_update(self.frozen_value, self.value)

  def statistics(self, batch: Batch) -> Mapping[str, Metric]:
    return {"on_policy": Metric(~batch["extra/explored"])} if self._play.explores else {}

  def loss(self, batch: Batch, context: Context) -> Terms:
    # Both choices are made from what all workers share, so that they skip the same losses.
    uniform = tf.random.stateless_uniform([2], context.shared_key(), alg="philox")
    used = context.statistics["on_policy"] > 0 if self._play.explores else tf.constant(True)
    due = tf.cast(
      used & (uniform < [self.policy_update_chance, self.value_update_chance]), "float32"
    )
    observation = tf.nest.map_structure(merge_axes, batch.observation)
    features = self.policy.encode(observation, context.training)
    terms: dict[str, Loss | Metric] = {"skipped": Metric(tf.fill(batch.weight.shape, ~used))}
    if self.policy_weight:
      terms |= self._policy_terms(batch, features, due[0], context)
    if self.value_weight:
      own = self.value.encode(observation, context.training) if self.separate_value else features
      terms |= self._value_terms(batch, _by_step(self.value.values(own), batch), due[1])
    return terms

  def after_update(self, context: Context) -> None:
    if self.average_policy:
      variables.soft_update(self.average, self.policy, 2 / tf.cast(context.step + 2, tf.float32))

  def end_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
    if fraction := metrics.get("train/skipped"):
      logging.warning(
        "%.3g%% of the updates were skipped, as all of their batch was exploration. Lower "
        "SearchPlay.explore_chance, or raise Run.batch_size.",
        100 * fraction,
      )

  @property
  def acting_policy(self) -> SeatPolicy:
    """What stands for this run without its search: the average, if one is kept."""
    return self._trained_networks().policy

  def act(
    self, observation: Any, state: tf.Tensor, key: tf.Tensor | None, step: Any = None
  ) -> tuple[Any, tf.Tensor, Tensors]:
    """By the policy alone: search needs the position, which an observation is not."""
    return self.acting_policy.act(observation, state, key)

  def make_agent(self, game: base.Game) -> match.Agent:
    """The search, as evaluation plays it."""
    return self._eval_lookahead.agent(game, self._trained_networks(), self._evaluation.limits)

  def load_agent(self, stage: Stage, policy: Agent | None) -> Agent:
    assert policy
    return SearchAgent(stage, self.make_agent(stage.environment), policy)

  def export_signatures(self) -> Mapping[str, Any]:
    game = match.game_of(self.spec.environment)
    return export_signatures(game, self.make_agent(game))

  def make_collector(self, stage: Stage, envs: range, unroll: int) -> Collector:
    nets = self._networks(self.use_trained_policy, self.use_trained_value)
    updates = self.step_counter.variable
    return SearchCollector(
      stage, envs, unroll, self._play, self._lookahead, nets, self._limits, self._starts, updates
    )

  def make_judge(self, stage: Stage, trial: Trial) -> Judge:
    match.require_fit(self, stage)
    return self._evaluation.judge(stage, trial, self._eval_lookahead, self._trained_networks())

  def _trained_networks(self) -> Networks:
    return self._networks(bool(self.policy_weight), bool(self.value_weight))

  def _networks(self, trained_policy: bool, trained_value: bool) -> Networks:
    policy = self.average if trained_policy else self.blueprint
    return Networks(policy, self.value if trained_value else self.frozen_value, self.blueprint)

  def _make_value(self) -> SeatPolicy:
    with gin.config_scope(_VALUE):
      return SeatPolicy(self.spec) if self.separate_value else self.policy

  def _make_frozen(
    self, game: base.Game, make_policy: Callable[[Spec], SeatPolicy]
  ) -> tuple[SeatPolicy, SeatPolicy]:
    """The blueprint, and the network whose values go with it."""
    if not self.blueprint_run:
      blueprint = make_policy(self.spec)
      return blueprint, self._make_value() if self.separate_value else blueprint
    other = self.blueprint_run()
    policy = match.policy_of(other, game, "EquilibriumSearch.blueprint_run")
    if isinstance(other, EquilibriumSearch):
      return other._trained_networks()[:2]
    return policy, policy

  def _value_terms(self, batch: Batch, values: tf.Tensor, due: tf.Tensor) -> dict[str, Any]:
    error = tf.reduce_mean(tf.square(values - batch["extra/value_target"]), axis=-1)
    objective = _VALUE if self.separate_value else _POLICY
    return {
      "value_loss": Loss(error, tf.fill(error.shape, due), self.value_weight, objective),
      "value_loss_last": Metric(error, batch.terminated),
      "value_loss_no_explore": Metric(error, ~batch["extra/explored"]),
      "value_of_eliminated": Metric(values, ~batch["extra/alive"]),
    }

  def _policy_terms(
    self, batch: Batch, features: Tensors, due: tf.Tensor, context: Context
  ) -> dict[str, Any]:
    valid, target = tf.cast(batch["extra/valid"], tf.float32), batch["extra/policy"]
    if self.policy_target:
      target = self.policy_target(batch["extra/action_values"], batch["extra/mask"])
    log_prob, probs = self._fit(batch, features, target, context)
    weights = probs * valid[..., None]
    below = tf.exp(tf.minimum(log_prob, 0.0)) <= self.max_probability
    counted, movement = tf.where(below, weights, 0.0), batch["extra/movement"]
    action = merge_axes(batch.action)
    rows = Rows(self.policy.log_probs(features, action), action >= 0)
    terms = {
      "policy_loss": Loss(-log_prob, counted * due, self.policy_weight, _POLICY),
      "policy_loss_movement": Metric(-log_prob, tf.where(movement[..., None], counted, 0.0)),
      "below_max_probability": Metric(below, weights),
      "target_entropy": Metric(targets.entropy(target), valid),
      "entropy": Metric(_by_step(rows.row_entropy(), batch), batch.action >= 0),
      "valid": Metric(valid),
      "policy_samples": Metric(valid, reduce="sum"),
      "policy_samples_movement": Metric(valid, movement, reduce="sum"),
    }
    if weight := self.sampled_entropy_weight:
      fixed = tf.nest.map_structure(tf.stop_gradient, features)
      sampled = self.policy.sample(fixed, context.key())[0][:, 0]
      loss = sampled_entropy(_by_step(self.policy.log_prob(features, sampled), batch))
      terms["sampled_entropy_loss"] = Loss(loss, valid * due, weight, _POLICY)
    return terms

  def _fit(
    self, batch: Batch, features: Tensors, target: tf.Tensor, context: Context
  ) -> tuple[tf.Tensor, tf.Tensor]:
    """[B, T, A] log-probabilities of the actions to be fitted, and their target probabilities."""

    def draw(actions: tf.Tensor, probs: tf.Tensor) -> tf.Tensor:
      noise = -tf.math.log(tf.maximum(context.uniform(probs.shape[1:]), 1e-9))
      return merge_axes(tf.gather(actions, one_step.pick(probs, noise), batch_dims=2))

    candidates = batch["extra/candidates"]
    if "extra/joint" in batch:
      known = self.policy.draw_known(batch[specs.SEAT], context)
      joint = draw(batch["extra/joint"], batch["extra/joint_weights"])
      log_prob = self.policy.log_prob_given(features, joint, merge_axes(known))
    elif self.sample_target:
      log_prob = self.policy.log_prob(features, draw(candidates, target))
    else:
      return _by_step(self.policy.log_prob(features, merge_axes(candidates)), batch), target
    return _by_step(log_prob[:, None], batch), tf.ones_like(target[..., :1])

  def _check(self, game: base.Game) -> None:
    self._play.check(game, self._lookahead)
    self._lookahead.check(game)
    self._eval_lookahead.check(game)
    check = config.Check(self)
    check.not_negative("value_weight", "policy_weight", "sampled_entropy_weight")
    for name in ("max_probability", "policy_update_chance", "value_update_chance"):
      check(name, 0 < getattr(self, name) <= 1, "must be above 0, and at most 1")
    check.positive("sequence_length")
    fits: Any = self.value_weight or self.policy_weight
    check("value_weight", fits, "leaves nothing to train, as policy_weight is 0 too")
    needs = {
      "policy_weight": {
        "use_trained_policy": False,
        "average_policy": False,
        "sampled_entropy_weight": 0,
        "policy_update_chance": 1,
      },
      "value_weight": {"use_trained_value": False, "value_update_chance": 1},
    }
    for weight, settings in needs.items():
      for name, off in settings.items():
        rule = f"must be {off}, as EquilibriumSearch.{weight} is 0"
        check(name, getattr(self, weight) or getattr(self, name) == off, rule)
    fits = self.policy_update_chance == 1 or self.value_update_chance == 1
    check("policy_update_chance", fits, "must be 1, as value_update_chance is not")
    fits = self.policy_update_chance == 1 or self._lookahead.oracle_share == 1
    check("policy_update_chance", fits, "must be 1, as Lookahead.oracle_share is not")
    if target := self.policy_target:
      rule = "must be @ActionValueTarget(), with its brackets, or None"
      check("policy_target", isinstance(target, targets.ActionValueTarget), rule)
      fits = not self._lookahead.joint_actions
      check("policy_target", fits, "must be None: joint search has a target of its own")
      rule = f"needs non-negative payoffs that sum to 1, and those of {game.name} are not"
      config.require(game.shares or target.temperature, "ActionValueTarget.temperature", None, rule)
    fits = self._lookahead.solver or self._play.outcome_target or not self.value_weight
    rule = "gives no values to fit. Set SearchPlay.outcome_target = @OutcomeTarget()"
    config.require(fits, "Lookahead.solver", None, rule)


def _by_step(value: tf.Tensor, batch: Batch) -> tf.Tensor:
  """[B * T, ...] -> [B, T, ...]."""
  return tf.reshape(value, [*batch.weight.shape, *value.shape[1:]])
