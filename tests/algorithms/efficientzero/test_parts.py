"""EfficientZero's windows, targets and losses, eagerly and by hand."""

import math
from unittest import mock

import gin
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from trainer import errors
from trainer.algorithm import Context
from trainer.algorithms.efficientzero import EfficientZero, actions, target_metrics
from trainer.algorithms.efficientzero.frames import Frames
from trainer.algorithms.efficientzero.reanalysis import Reanalysis
from trainer.data.batch import Batch
from trainer.data.specs import Field, Spec, Statistics
from trainer.graph import variables
from trainer.losses.supports import Symlog, TwoHot
from trainer.networks.world_models import ImageModel, VectorModel
from trainer.search import tree

CHOICES = Spec({"observation": Field((1,)), "action": Field((), "int32", classes=(2,))})
TORQUES = Spec({"observation": Field((1,)), "action": Field((1,), low=(0.0,), high=(4.0,))})
KEY = tf.constant([1, 2])


def agent(spec=CHOICES, model=(), **options):
  sizes = {"latent": 4, "hidden": 4, "encoder_blocks": 0, "dynamics_blocks": 0, "head_block": 0}
  sizes |= {"head_hidden": (), "projector": (4,), "predictor": 4, "action_embedding": 0}
  options = {"search": lambda: tree.GumbelSearch(2), "unroll_steps": 2, "discount": 0.5} | options
  made = EfficientZero(spec, lambda given: VectorModel(given, **sizes | dict(model)), **options)
  made.begin_run()
  return made


def batch(*rows, **others):
  """A row has a letter a step: "." goes on, "x" terminates, "c" is cut short, "_" is padding.

  Step t observes t and earns t + 1. An episode's final observation is 100 more than the next.
  """
  letters = np.array([list(row) for row in rows])
  time = np.broadcast_to(np.arange(letters.shape[1], dtype=np.float32), letters.shape)
  ends = np.isin(letters, ["x", "c"])
  flat = {
    "observation": time[..., None],
    "next_observation": np.float32(time + 1 + 100 * ends)[..., None],
    "action": np.int32(time % 2),
    "reward": time + 1,
    "terminated": letters == "x",
    "truncated": letters == "c",
    "first": np.pad(ends[:, :-1], [(0, 0), (1, 0)]),
    "weight": np.float32(letters != "_"),
  }
  return Batch({path: tf.constant(value) for path, value in (flat | others).items()})


def context(rows=1, step=0):
  return Context(True, tf.constant([7, step]), tf.range(rows), rows, {})


def terms_of(made, data):
  given = context(len(data.weight))
  return made.loss(made.add_targets(data, given), given)


def test_stacks_are_rebuilt_as_acting_saw_them_and_never_cross_episodes():
  frames = Frames(CHOICES, 3, None)
  window = frames.window(batch("....", "x...", ".x..", "..c."))
  stacks = frames.stacks(window.frames).numpy().reshape(4, 3, 3).tolist()
  assert stacks[0] == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
  assert stacks[1][0] == [1, 1, 2]
  assert stacks[2] == [[2, 2, 2], [2, 2, 3], [2, 3, 4]]
  assert stacks[3][1] == [1, 2, 103] and window.live[3].numpy().tolist() == [True, False]
  memory = tf.zeros([1, frames.state_size])
  for time, expected in enumerate(stacks[2], start=2):
    seen, memory = frames.push({"observation": tf.constant([[float(time)]])}, memory)
    assert frames.stacks(seen).numpy().tolist() == [expected]


def test_the_root_and_its_future_are_augmented_by_different_draws():
  draws = []

  def noted(pictures, given):
    draws.append((pictures.shape[1], given.uniform([]).numpy().item()))
    return pictures

  spec = Spec({"observation": Field((4, 4, 1), "uint8"), "action": CHOICES.fields["action"]})
  small = {"channels": 2, "blocks": 0, "halvings": 0, "projector": (4,), "predictor": 4}
  settings = {"frames": 2, "unroll_steps": 3, "augmentations": [noted]}
  made = EfficientZero(
    spec, lambda sizes: ImageModel(sizes, **small), lambda: tree.GumbelSearch(2), **settings
  )
  pictures = np.zeros([1, made.sequence_length, 4, 4, 1], np.uint8)
  terms_of(made, batch("." * pictures.shape[1], observation=pictures, next_observation=pictures))
  (root_frames, root), (future_frames, future) = draws
  assert (root_frames, future_frames) == (2, 4) and root != future


def test_vectors_become_planes_beside_pictures_and_a_terminal_flag_is_no_input():
  fields = {"pixels": Field((6, 5, 3), "uint8"), "speed": Field((2,)), "lost": Field((), "bool")}
  spec = Spec({f"observation/{name}": field for name, field in fields.items()})
  frames = Frames(spec, 2, "lost")
  assert frames.shape == (6, 5, 2 * (3 + 2))
  data = batch("..x", **{"next_observation/lost": [[True, False, False]]})
  assert frames.terminated(data).numpy().tolist() == [[True, False, True]]


def td(reanalysis, *rows, age=None):
  """Targets at a discount of 1/2, where the value of state j is 16 j."""
  window = Frames(CHOICES, 1, None).window(batch(*rows))
  values = tf.tile(16 * tf.range(len(rows[0]) + 1.0)[None], [len(rows), 1])
  found = reanalysis.bootstrap(window, values, 0.5, age and tf.constant(age))
  return {name: value.numpy() for name, value in found.items()}


def test_td_bootstraps_at_a_time_limit_and_at_padding_but_not_at_a_termination():
  found = td(Reanalysis(td_steps=3), "....", ".x..", ".c..", "..__")["value"]
  assert found[0, :2].tolist() == [1 + 2 / 2 + 3 / 4 + 48 / 8, 2 + 3 / 2 + 4 / 4 + 64 / 8]
  assert found[1, :2].tolist() == [1 + 2 / 2, 2]
  assert found[2, :2].tolist() == found[3, :2].tolist() == [1 + 2 / 2 + 32 / 4, 2 + 32 / 2]


def test_only_plain_td_trusts_stale_steps_less():
  ages, rows = [9.0, 10.0, 999.0], ["..."] * 3
  found = td(Reanalysis(value_target="td", td_steps=3, stale_steps=10), *rows, age=ages)
  assert found["horizon"].tolist() == [3, 2, 1]
  assert found["value"][:, 0].tolist() == [2.75 + 48 / 8, 2 + 32 / 4, 1 + 16 / 2]
  assert td(Reanalysis(td_steps=3, stale_steps=10), *rows, age=ages)["horizon"].tolist() == [3] * 3
  found = td(Reanalysis(value_target="td", lambda_=0.95, stale_steps=10), *rows, age=ages)
  np.testing.assert_allclose(found["lambda"], [0.86, 0.85, 0.65], rtol=1e-6)


def test_lambda_returns_are_the_value_plus_discounted_errors_over_a_bounded_window():
  errors_ = [1 + 16 / 2 - 0, 2 + 32 / 2 - 16, 3 + 48 / 2 - 32]
  expected = sum(0.4**j * error for j, error in enumerate(errors_))
  assert td(Reanalysis(lambda_=0.8), "...")["value"][0, 0] == pytest.approx(expected)
  assert [Reanalysis(lambda_=x).steps(5) for x in (0.5, 0.9, 0.95, 1.0)] == [6, 10, 15, 15]


@pytest.mark.parametrize(
  "kind, step, age, expected",
  [
    ("td", 99, [4, 5], [1, 3]),
    ("search", 0, [4, 5], [2, 2]),
    ("max", 0, [4, 5], [2, 3]),
    ("mixed", 9, [4, 5], [1, 3]),
    ("mixed", 10, [4, 5], [1, 2]),
    ("mixed", 10, None, [2, 2]),
  ],
)
def test_the_choice_of_value_target(kind, step, age, expected):
  reanalysis = Reanalysis(value_target=kind, search_after=10, fresh_steps=5)
  kinds = tf.constant([[1.0], [3.0]]), tf.constant([[2.0], [2.0]])
  chosen = reanalysis.choose(*kinds, tf.constant(step), age and tf.constant(age, tf.float32))
  assert chosen[:, 0].numpy().tolist() == expected


def test_steps_after_a_termination_are_absorbing_and_those_after_a_cut_are_left_out():
  made = agent(unroll_steps=3)
  data = batch("........", "x.......", "c.......", "..______", "________")
  assert not made.add_targets(data, context(5))["extra/target/value"][1, 1:].numpy().any()
  terms = terms_of(made, data)
  # Untrained heads are uniform, so each position that counts adds the same to its loss.
  units = {"reward_loss": math.log(51), "value_loss": math.log(51) / 2, "policy_loss": math.log(2)}
  counts = {name: np.round(terms[name].values / unit, 3).tolist() for name, unit in units.items()}
  assert counts["reward_loss"] == [3, 3, 1, 2, 0]
  assert counts["value_loss"] == [4, 4, 1, 2, 0]
  assert counts["policy_loss"] == [4, 1, 1, 2, 0]
  assert (terms["consistency_loss"].values.numpy() != 0).tolist() == [1, 0, 1, 1, 0]
  assert terms["reward_target_min"].values[:4].numpy().tolist() == [1, 0, 1, 1]
  assert terms["reward_target_max"].values[:4].numpy().tolist() == [3, 1, 1, 2]
  assert terms["choice_differs"].weights.numpy().tolist() == [4, 1, 1, 2, 0]
  priorities = terms["priority"].values.numpy()
  assert priorities[[1, 4]] == pytest.approx([1, priorities[:4].mean()], abs=1e-4)
  names = "reward_loss", "value_loss", "policy_loss", "consistency_loss", "entropy"
  assert [3 * terms[name].scale for name in names] == pytest.approx([1, 0.5, 1, 2, 0])
  total = sum(3 * terms[name].scale * terms[name].values for name in names)
  np.testing.assert_allclose(terms["total_loss"].values, total, rtol=1e-5)


def test_the_gradient_is_halved_at_each_imagined_step_and_none_reaches_the_goal():
  made = agent(reward_weight=0.0)
  *_, last = (v for v in made.online.dynamics.weights if v.name == "bias")
  for weight in made.online.dynamics.weights:
    weight.assign(tf.zeros(weight.shape))  # Now a step only adds `last`.
  data = batch(".......")
  with tf.GradientTape(persistent=True) as tape:
    tape.watch(data.next_observation)
    total = tf.reduce_sum(made._unroll(made.stacker.window(data), context())[2])
    consistency = terms_of(made, data)["consistency_loss"].values
  assert tape.gradient(total, last.value).numpy().tolist() == [1 / 2 + 1 / 4] * 4
  assert not np.any(tape.gradient(consistency, data.next_observation, unconnected_gradients="zero"))


def test_a_value_prefix_is_trained_on_sums_that_start_again():
  made = agent(model={"prefix_memory": 2}, unroll_steps=3, prefix_steps=2)
  terms = terms_of(made, batch("........"))
  assert float(terms["reward_target_mean"].values[0]) == pytest.approx((1 + (1 + 2) + 3) / 3)
  assert agent(model={"prefix_memory": 2}, prefix_steps=5).planner.prefix_steps == 2  # As trained.


def test_a_warm_start_reaches_the_targets():
  made = agent()
  made.online.reward.dense[0].bias.assign([1.0] * 51)
  made.begin_run()
  assert all(net.reward.dense[0].bias[0] == 1 for net in (made.target, made.next_target))


def test_how_often_the_choice_is_not_the_likeliest():
  target = {"policy": [[[0.9, 0.1]] * 3], "choice": [[0, 1, 1]], "horizon": [1.0], "lambda": [0.5]}
  found = target_metrics.of_search(target, tf.constant([[True, True, False]]))
  assert found["choice_differs"].values.numpy().tolist() == [0.5]


def test_the_expectile_weighs_each_head_by_its_side_of_the_target():
  loss = agent(values=Symlog, expectile=0.7)._value_loss(
    tf.constant([[[[1.0], [-2]]]]), tf.zeros([1, 1])
  )
  assert float(loss[0, 0]) == pytest.approx((0.3 * 1 / 2 + 0.7 * 4 / 2) / 2)


def test_a_value_is_the_least_of_two_random_heads_and_is_clipped_only_on_request():
  made = agent(model={"value_heads": 3}, values=Symlog)
  outputs = -tf.math.log1p(tf.tile([[[1.0], [2], [3]]], [600, 1, 1]))
  found = made.planner.value(outputs, made.planner.heads(made.online, tree.draws(KEY, 600)))
  assert set(np.round(found)) == {-2, -3} and np.mean(found) == pytest.approx(-8 / 3, abs=0.06)
  assert not np.any(agent(values=Symlog, value_bounds=(0, 9)).planner.value(outputs))


@pytest.mark.parametrize("share, kept", [(0.5, [[1, 3], [0, 2]]), (0.0, [[0, 1, 2, 3]] * 2)])
def test_rows_that_are_not_reanalysed_keep_what_acting_found_and_take_turns(share, kept):
  gin.parse_config([f"Reanalysis.share = {share}", "Reanalysis.value_target = 'search'"])
  made, rows = agent(), ["..."] * 4
  stored = {"extra/policy": np.float32([[[1, 0]] * 3] * 4), "extra/search_value": [[7.0] * 3] * 4}
  for step, expected in enumerate(kept):
    target = made.add_targets(batch(*rows, **stored), context(4, step))["extra/target"]
    assert np.flatnonzero(target["policy"][:, 0, 0] == 1).tolist() == expected
    assert np.flatnonzero(target["value"][:, 0] == 7).tolist() == expected
  with pytest.raises(errors.InputError, match="extra/policy"):
    made.add_targets(batch(*rows), context(4))


def test_reanalysis_can_search_less_than_acting_does():
  gin.parse_config(
    ["SampledActions.wide_samples = 5", "reanalysis/SampledActions.wide_samples = 1"]
  )
  made = agent(TORQUES)
  data = batch("...", action=np.ones([1, 3, 1], np.float32))
  assert made.add_targets(data, context())["extra/target/candidates"].shape == (1, 3, 4 + 1, 1)
  plan = made.planner(made.online, made.online.encode(tf.zeros([1, 1])), None, None)
  assert plan.target.candidates.shape == (1, 4 + 5, 1)
  gin.parse_config("reanalysis/SampledActions.family = 'truncated'")
  with pytest.raises(errors.InputError, match=r"reanalysis/SampledActions\.family"):
    agent(TORQUES)


def test_reanalysis_has_its_own_number_of_simulations():
  gin.parse_config(["GumbelSearch.simulations = 5", "reanalysis/GumbelSearch.simulations = 1"])
  gin.parse_config("Reanalysis.value_target = 'search'")
  made = agent(search=tree.GumbelSearch)
  made.target.reward.dense[-1].bias.assign(TwoHot().encode(tf.constant(299.0)) * 50)
  found = made.add_targets(batch("..."), context())["extra/target/value"]
  # Values start at 0. The root's is the mean of its own and of one simulation's, which earns 299.
  np.testing.assert_allclose(found, 299 / 2, rtol=1e-3)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
  "kind, simulations, legal, value",
  [
    ("mean", 2, [True, True], (0 + 1 + 3) / 3),
    ("policy", 2, [True, True], (1 + 3 * 4) / 5),
    ("policy", 1, [True, True], 1),  # Only the first action is tried.
    ("policy", 1, [False, True], 3),
  ],
)
def test_a_searchs_value_by_hand(kind, simulations, legal, value, jit):
  # Values are 0, and the actions pay 1 and 3. The improved policy is then (1/5, 4/5).
  rule = tree.GumbelSearch(simulations, visit_offset=0, value_scale=math.log(2), normalize=None)
  made = agent(search=lambda: rule, search_value=kind, rewards=Symlog)
  made.online.advance = lambda _, action: tf.tile(action, [1, 2])
  made.online.predict_reward = lambda x, state: (x[0][:, :2] @ np.log([[2], [4]], dtype="f"), state)
  plan = tf.function(lambda x: made.planner(made.online, x, [legal], None), jit_compile=jit)
  np.testing.assert_allclose(plan(tf.zeros([1, 4])).search_value, [value], atol=1e-3)


def test_targets_lag_by_one_to_two_periods_and_noise_is_redrawn_at_every_update():
  made, lags, noises = agent(model={"noisy_policy": True}, target_steps=3), [], set()
  for step in range(9):
    made.online.reward.dense[0].bias.assign([step + 1.0] * 51)
    made.after_update(context(step=step))
    lags.append(step + 1 - float(made.target.reward.dense[0].bias[0]))
    noises |= {float(model.policy.dense[0].noise[0]) for model in (made.online, made.target)}
  assert lags == [1, 2, 3, 4, 5, 3, 4, 5, 3] and len(noises) == 18
  assert not any("target" in path for path in variables.named(made.objectives()))


def test_the_temperature_falls_at_a_half_and_at_three_quarters():
  made, found = agent(search=tree.PUCTSearch, cooling_steps=100), []
  for updates in (49, 50, 74, 75):
    found.append(float(made.temperature(updates)))
  assert found == [1, 0.5, 0.5, 0.25]


def test_new_steps_start_at_their_rows_largest_error():
  found = agent().initial_priorities(batch(".x", "x.", **{"extra/value": [[9.0, 2], [1, 2]]}))
  assert found.numpy().tolist() == [[9 - (1 + 2 / 2)] * 2, [(2 + 2 / 2) - 2] * 2]


def test_heads_and_their_moments_are_reset_only_when_due():
  made, resets = agent(reset_epochs=2), []
  for epoch in range(1, 6):
    made.online.policy.dense[0].bias.assign([1, 1])
    made.begin_epoch(review := mock.Mock(epoch=epoch))
    resets.append((review.forget.called, not made.online.policy.dense[0].bias.numpy().any()))
  assert resets == [(due, due) for due in (False, False, True, False, True)]


def test_a_review_warns_of_targets_out_of_range_and_shows_a_continuous_policy(caplog):
  made, review = agent(TORQUES, histogram_epochs=1), mock.Mock(epoch=1)
  review.metrics = {"train/value_target_outside": 0.2}
  review.sample.return_value = batch(*["......."] * 64).flat
  made.review_epoch(review)
  assert "20% of the value targets are out of range" in caplog.text
  shown = dict(call.args for call in review.add_histogram.call_args_list)
  assert shown["replay/sample_mask"].shape == (64, 3)
  np.testing.assert_allclose(shown["replay/sample_policy_std"], math.log1p(math.e) + 0.1, rtol=1e-6)


@pytest.mark.parametrize(
  "tag, target, setting",
  [
    ("value_target_max", 310, "value/TwoHot.high"),
    ("reward_target_min", -1e3, "reward/TwoHot.low"),
  ],
)
def test_one_target_beyond_a_default_range_stops_the_run(tag, target, setting):
  review = mock.Mock(epoch=1, metrics={f"train/{tag}": target})
  with pytest.raises(errors.InputError, match=setting):
    agent().review_epoch(review)
  assert agent().review_epoch(mock.Mock(epoch=1, metrics={f"train/{tag}": target / 4})) == {}
  for chosen in (Symlog, lambda: TwoHot(clip=True), lambda: TwoHot(-5, 5)):
    assert agent(values=chosen, rewards=chosen).review_epoch(review) == {}


def test_acting_traces_for_a_batch_of_unknown_size_as_the_export_needs():
  made = agent(TORQUES, {"prefix_memory": 2}, frames=2)
  signature = tf.TensorSpec([None, 1]), tf.TensorSpec([None, made.state_size])
  act = tf.function(lambda *inputs: made.act(*inputs, KEY), signature, autograph=False)
  inputs = tf.constant([[1.0], [2], [3]]), tf.zeros([3, 2])
  np.testing.assert_allclose(act(*inputs)[0], made.act(*inputs, KEY)[0], atol=1e-5)


def test_acting_heeds_the_mask():
  fields = {"observation/x": Field((1,)), "observation/action_mask": Field((3,), "bool")}
  made = agent(Spec(fields | {"action": Field((), "int32", classes=(3,))}))
  seen = {"x": tf.zeros([30, 1]), "action_mask": tf.tile([[False, True, True]], [30, 1])}
  action, _, extra = made.act(seen, tf.zeros([30, 0]), KEY)
  assert set(action.numpy()) == {1, 2} and not np.any(extra["policy"][:, 0])


def test_a_greedy_continuous_action_is_in_bounds_and_depends_on_the_observation_alone():
  made, blank = agent(TORQUES), tf.zeros([3, 0])
  greedy, sampled = (made.act(tf.ones([3, 1]), blank, key)[0].numpy() for key in (None, KEY))
  assert np.ptp(greedy) < 1e-6 < np.ptp(sampled) and (abs(sampled - 2) < 2).all()


def sampled_actions(size=1, **options):
  return actions.SampledActions(np.float32([0] * size), np.float32([4] * size), **options)


def test_the_squashed_policy_and_its_wide_samples():
  kind, outputs = sampled_actions(root_samples=1, wide_samples=1), tf.constant([[0.2, -3.0]])
  mean, std = 5 * math.tanh(0.2 / 5), math.log1p(math.exp(-2)) + 0.1
  samples = kind.sample(
    outputs, tf.fill([1, 2, 1], scipy.stats.norm.cdf(1).astype("f")), widen=True
  )
  u = np.array([mean + std, mean + 3 * std])
  np.testing.assert_allclose(samples[0, :, 0], np.tanh(u), rtol=1e-5)
  log_prob = scipy.stats.norm(mean, std).logpdf(u) - np.log(1 - np.tanh(u) ** 2)
  target = actions.PolicyTarget(tf.constant([[0.25, 0.75]]), tf.constant([0]), samples)
  assert float(kind.loss(outputs, target)[0]) == pytest.approx(-log_prob @ [0.25, 0.75], rel=1e-4)
  twice = target._replace(candidates=tf.tile(samples, [1, 1, 2]))
  best = sampled_actions(2).loss(tf.repeat(outputs, 2, axis=1), twice)
  assert float(best[0]) == pytest.approx(-2 * log_prob[0], rel=1e-3)


def test_a_wide_policy_that_imitates_clipped_actions_narrows():
  kind, outputs = sampled_actions(), tf.Variable([[0.0, 5.0]])  # Its standard deviation is 6.1.
  edges = tf.constant([[[-0.999], [0.999]]])
  with tf.GradientTape() as tape:
    loss = kind.loss(outputs, actions.PolicyTarget(tf.constant([[0.5, 0.5]]), None, edges))
  std, u = math.log1p(math.exp(6)) + 0.1, math.atanh(0.999)
  expected = (1 / std - u**2 / std**3) / (1 + math.exp(-6))
  assert float(tape.gradient(loss, outputs)[0, 1]) == pytest.approx(expected, rel=1e-3)


def test_the_truncated_policy_is_both_sampled_and_trained():
  kind, outputs = (
    sampled_actions(family="truncated", best_action_loss=True),
    tf.constant([[0.5, 0]]),
  )
  mean, std = math.tanh(0.5), math.log1p(math.e) + 0.1
  truth = scipy.stats.truncnorm((-1 - mean) / std, (1 - mean) / std, mean, std)
  samples = kind.sample(outputs, tf.constant([[[0.1], [0.9]]]))
  np.testing.assert_allclose(samples[0, :, 0], truth.ppf([0.1, 0.9]), rtol=1e-4)
  loss = kind.loss(outputs, actions.PolicyTarget(None, tf.constant([1]), samples))
  assert float(loss[0]) == pytest.approx(-truth.logpdf(truth.ppf(0.9)), rel=1e-4)
  assert float(kind.entropy(outputs)[0]) == pytest.approx(truth.entropy(), rel=1e-4)


def test_the_truncated_policy_is_fitted_to_every_candidate_in_two_dimensions():
  kind = sampled_actions(2, family="truncated", best_action_loss=False)
  outputs = tf.constant([[0.5, -2, 0, -3]])
  mean, std = np.tanh([0.5, -2]), np.log1p(np.exp([1, -2])) + 0.1
  truth = scipy.stats.truncnorm((-1 - mean) / std, (1 - mean) / std, mean, std)
  candidates, shares = np.float32([[0.9, -0.9], [-0.3, 0.1]]), np.float32([0.25, 0.75])
  loss = kind.loss(outputs, actions.PolicyTarget(shares[None], None, candidates[None]))
  assert float(loss[0]) == pytest.approx(-shares @ truth.logpdf(candidates).sum(1), rel=1e-4)
  assert float(kind.entropy(outputs)[0]) == pytest.approx(truth.entropy().sum(), rel=1e-3)


def test_how_actions_reach_the_model():
  assert actions.DiscreteActions(4).encode(tf.constant(1)).numpy().tolist() == [0, 1, 0, 0]
  assert actions.DiscreteActions(4, one_hot=False).encode(tf.constant(1)).numpy() == [0.25]
  seen = Statistics(9, *np.array([[1.0], [1], [-1], [3]]))
  kind = actions.of(Spec({"action": Field((1,))}, {"action": seen}))
  assert kind.from_data(tf.constant([[[2.0]]])) == 0.5 and kind.to_data(tf.constant([0.5])) == 2


@pytest.mark.parametrize(
  "spec, binding",
  [
    (CHOICES, "EfficientZero.cooling_steps = 10"),
    (CHOICES, "EfficientZero.augmentations = [@random_shift]"),
    (CHOICES, "EfficientZero.terminal_flag = 'lost'"),
    (CHOICES, "EfficientZero.frames = 0"),
    (CHOICES, "Reanalysis.td_steps = 0"),
    (TORQUES, "Reanalysis.share = 0.5"),
    (TORQUES, "SampledActions.inner_samples = 0"),
  ],
)
def test_bad_settings_are_named(spec, binding):
  gin.parse_config(binding)
  with pytest.raises(errors.InputError, match=binding.split()[0]):
    EfficientZero(spec)


def test_actions_without_bounds_are_refused():
  with pytest.raises(errors.InputError, match=r"Run\.algorithm"):
    EfficientZero(Spec({"observation": Field((1,)), "action": Field((1,))}))
