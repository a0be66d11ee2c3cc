import math

import numpy as np
import pytest
import tensorflow as tf

from tests import soft_parts
from trainer import errors
from trainer.algorithms.skills import HSD3, Skills
from trainer.data import specs
from trainer.envs import goals, gym, wrappers


def make(fields=None, **settings):
  """An agent on skills that know the tasks 0, 1, 2 and 0,1. Feature 0 is a delta."""
  features = [soft_parts.FEATURES[0] | {"delta": True}, *soft_parts.FEATURES[1:]]
  rules = soft_parts.slider_goals("MLP.hidden = (4,)", features=features)
  skills = Skills(specs.Spec(rules.fields, environment=rules))
  skills.tasks["measured"].assign(np.arange(7) < 4)
  skills.tasks["control"].assign([0.9, 0.3, 0.8, 0.85, 1, 1, 1])
  return HSD3(specs.Spec(fields or rules.robot.fields), skills=lambda: skills, **settings)


def test_skills_are_used_at_the_action_repeat_that_they_learned():
  plain = soft_parts.slider_goals("MLP.hidden = (4,)").robot
  slow = gym.Gym(factory=soft_parts.Slider, wrappers=[wrappers.ActionRepeat(2)])
  rules = goals.Goals(slow)
  assert rules.interface.not_held == ["ActionRepeat"]
  skills = Skills(specs.Spec(rules.fields, environment=rules))
  skills.tasks["measured"].assign(np.arange(7) < 1)
  skills.tasks["control"].assign(np.ones(7))
  HSD3(specs.Spec(slow.fields, environment=slow), skills=lambda: skills).begin_run()
  with pytest.raises(errors.InputError, match=r"2 frame\(s\), and Run.environment for 1"):
    HSD3(specs.Spec(plain.fields, environment=plain), skills=lambda: skills).begin_run()


def used(agent):
  steps = {"extra__phase": [[0] * 5], "extra__space": [[0] * 5], "extra__goal": [[[0.0] * 3] * 5]}
  batch = soft_parts.batch(agent.spec, 1, 5, **steps)
  return " ".join(agent.loss(batch, soft_parts.Still(1))["space_q"].labels)


@pytest.mark.parametrize(
  "settings, expected",
  [
    ({}, "0 1 2 0,1"),
    ({"ctrl_eps": 0.2}, "0 2 0,1"),
    ({"rank_min": 2}, "0,1"),
    ({"ctrl_eps": 0.2, "rank_max": 1}, "0 2"),
    ({"goal_dims": ["1,0", "1"]}, "0,1 1"),
  ],
)
def test_which_tasks_it_uses(settings, expected):
  assert used(make(**settings)) == expected


@pytest.mark.parametrize(
  "settings, message",
  [
    ({"ctrl_eps": 0.01}, "HSD3.ctrl_eps"),
    ({"goal_dims": ["0,2"]}, "HSD3.goal_dims"),
    ({"fields": {"observation": specs.Field((4,))}}, "same robot"),
  ],
)
def test_bad_settings_are_named(settings, message):
  with pytest.raises(errors.InputError, match=message):
    make(**settings)


def test_a_choice_is_held_and_its_goal_renewed_at_every_step():
  agent, shown = make(interval=3), []
  inputs = agent.skill_inputs
  agent.skill_inputs = lambda seen: shown.append(seen) or inputs(seen)
  soft_parts.fix([agent.space_actor, agent.goal_actor], [0, 0, 0, 1], math.atanh(0.5))
  state, extras = tf.zeros([1, agent.state_size]), []
  for position in (1.0, 1.25, 1.5, 1.75):
    _, state, extra = agent.act(tf.fill([1, 3], position), state, None)
    extras.append((int(extra["phase"][0]), int(extra["space"][0])))
    soft_parts.fix([agent.space_actor], [1, 0, 0, 0])
  assert extras == [(0, 3), (1, 3), (2, 3), (0, 0)]
  # The goal of 0.5 means 1 further for the delta, and 1 itself for the other.
  expected = [[1, 0, 0], [0.75, -0.25, 0], [0.5, -0.5, 0], [1, 0, 0]]
  np.testing.assert_allclose([seen["goal"][0] for seen in shown], expected, atol=1e-6)
  assert shown[0]["body"].shape == (1, 2) and shown[0]["mask"].numpy().tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("updates, chances", [(0, [0.25] * 4), (1, [0.1, 0.2, 0.3, 0.4])])
def test_spaces_are_drawn_by_their_chances(updates, chances):
  agent = make()
  agent.step_counter.assign(updates)
  soft_parts.fix([agent.space_actor], np.log([0.1, 0.2, 0.3, 0.4]))
  extra = agent.act(tf.zeros([4000, 3]), tf.zeros([4000, 8]), tf.constant([1, 2]))[2]
  np.testing.assert_allclose(np.bincount(extra["space"]) / 4000, chances, atol=0.03)


def test_the_losses_by_hand():
  agent = make(goal_dims=["2", "0,1"], interval=3, discount=0.5, alpha=2.0, beta=3.0)
  soft_parts.fix([agent.space_actor, agent.goal_actor], np.log([0.25, 0.75]), 0)
  soft_parts.fix(agent.critics["q"].online, 1, 2)
  soft_parts.fix(agent.critics["q"].targets, 9, 8)
  steps = {"extra__phase": [[1, 2, 0]], "extra__space": [[1] * 3], "extra__goal": [[[0.0] * 3] * 3]}
  batch = soft_parts.batch(agent.spec, 1, 3, reward=[[1.0, 2.0, 50.0]], **steps)
  terms = agent.loss(batch, soft_parts.Still(1))
  log_prob = -math.log(2 * math.pi) / 2  # For each feature, however many a space has.
  entropy = 0.25 * math.log(4) + 0.75 * math.log(4 / 3)
  bonus = -2 * log_prob + 3 * (entropy - math.log(2))
  target = 1 + 0.5 * 2 + 0.25 * (8 + bonus)
  for name, expected in {
    "critic_loss": (1 - target) ** 2 + (2 - target) ** 2,
    "actor_loss": -(1 + bonus),
    "alpha_loss": -2 * (log_prob - 1),
    "beta_loss": 3 * (entropy - math.log(2) / 2),
  }.items():
    np.testing.assert_allclose(terms[name].values, [expected], rtol=1e-5, err_msg=name)


def test_a_choice_that_is_cut_off_is_valued_as_if_it_were_still_held():
  agent = make(interval=3, discount=0.5)
  soft_parts.fix(agent.critics["q"].online, 0, 0)
  agent.critics["q"].minimum = lambda seen, target: tf.reduce_sum(seen["phase"] * [4.0, 8, 16], 1)
  steps = {"extra__phase": [[0, 1, 2]], "extra__space": [[1] * 3], "extra__goal": [[[0.0] * 3] * 3]}
  steps |= {"reward": [[1.0, 2.0, 50.0]], "truncated": [[False, True, False]]}
  terms = agent.loss(soft_parts.batch(agent.spec, 1, 3, **steps), soft_parts.Still(1))
  np.testing.assert_allclose(terms["critic_loss"].values, [2 * (1 + 0.5 * 2 + 0.25 * 16) ** 2])
