"""Equilibrium search on the loop: scores, resume, other runs, workers and the papers' settings."""

import argparse
import itertools
import math

import numpy as np
import pytest
import tensorflow as tf

from tests import harness
from tools import chaos, runs
from trainer.arena.referee import Limits, make_referee
from trainer.cli import commands
from trainer.games.exact import Exact
from trainer.graph import variables
from trainer.run import assemble

GOOFSPIEL, PURE = "gin/search_goofspiel.gin", "gin/search_pure.gin"
BRIEF = (
  GOOFSPIEL,
  *("Run.epochs = 3", "Run.jit = False", "Run.batch_size = 128", "value/MLP.hidden = (64, 64)"),
  *(
    "Candidates.count = 4",
    "RegretMatching.iterations = 32",
    "eval/RegretMatching.iterations = 32",
  ),
  *("OffPolicy.num_envs = 64", "OffPolicy.unroll = 6", "OffPolicy.train_ratio = 8"),
  *("OffPolicy.updates = 16", "OffPolicy.calls_per_epoch = 8", "Replay.capacity = 5000"),
  *("Evaluation.every_epochs = 1", "SearchEvaluation.at_once = 64"),
)
TINY = (
  "gin/debug.gin",
  "Run.batch_size = 16",
  "OffPolicy.num_envs = 2",
  "OffPolicy.unroll = 2",
  "OffPolicy.updates = 2",
  "OffPolicy.min_steps = 8",
)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
  run_dir = tmp_path_factory.mktemp("brief")
  harness.train(run_dir, *BRIEF, "OffPolicy.dump_epochs = 3", "OffPolicy.record = True")
  return run_dir


def evaluate(run_dir, opponent, episodes):
  given = {"checkpoint": "last", "gin_param": [], "sample": False, "video": None, "games": None}
  return commands.evaluate(
    argparse.Namespace(run_dir=run_dir, opponent=str(opponent), episodes=episodes, **given)
  )


def test_a_brief_run_nears_the_equilibrium(brief):
  first, *_, last = runs.rows(brief)
  assert first["eval/policy_nash_conv"] == pytest.approx(1.5, abs=0.1)
  assert last["eval/nash_conv"] <= 0.1 and last["eval/policy_nash_conv"] < 1
  assert last["eval/score_low"] > 0.3 and last["optim/value/grad_max"] > 0
  assert last["train/explored"] == pytest.approx(0.5, abs=0.05)


def test_another_run_meets_the_search_and_not_the_blueprint(brief):
  found = evaluate(brief, opponent=brief, episodes=64)
  assert found["eval/episodes"] == 64 and abs(found["eval/score"]) < 0.25


@slow
def test_another_run_as_blueprint_rival_and_source_of_replay(brief, tmp_path):
  row = harness.train(
    tmp_path,
    *BRIEF,
    "Run.epochs = 1",
    f"Trained.path = '{brief}'",
    "Trained.checkpoint = 'last'",
    "EquilibriumSearch.blueprint_run = @Trained",
    "EquilibriumSearch.use_trained_value = False",
    "EquilibriumSearch.sequence_length = 2",
    "SearchEvaluation.matches = {'rival': @Matchup()}",
    "Matchup.opponent = @Trained",
    f"OffPolicy.preload = '{brief}/replay/*'",
  )["metrics"]
  ours, theirs = harness.weights(tmp_path), harness.weights(brief)
  for mine, other in [("blueprint", "policy"), ("frozen_value", "value")]:
    assert (ours[f"{mine}/value_head/kernel"] == theirs[f"{other}/value_head/kernel"]).all()
  assert abs(row["eval/rival/score"]) < 0.3 and row["replay/size"] > row["replay/added"]


@slow
def test_starting_from_a_search_keeps_its_value_net_and_makes_its_policy_the_blueprint(
  brief, tmp_path
):
  (start,) = [path for path in (brief / "checkpoints").iterdir() if path.is_dir()][:1]
  held = "Optimizer.learning_rate = 0", f"Run.init_from = '{start}'"
  harness.train(tmp_path, *BRIEF, *TINY, *held, "Evaluation.episodes = 0")
  ours, theirs = assemble.other_run(str(tmp_path), "last"), assemble.other_run(str(start))
  for nets in [(ours.blueprint, theirs.policy), (ours.value, theirs.value)]:
    assert len({variables.sha256(variables.read(variables.named(net))) for net in nets}) == 1


@slow
@pytest.mark.parametrize(
  "binding, still, moving",
  [
    ("value/Optimizer.learning_rate = 0", "value", "policy"),
    ("EquilibriumSearch.value_update_chance = 1e-9", "value", "policy"),
    ("EquilibriumSearch.policy_update_chance = 1e-9", "policy", "value"),
  ],
)
def test_a_net_that_is_not_stepped_does_not_even_decay(tmp_path, binding, still, moving):
  decay = "Optimizer.weight_decay = 0.1", "Evaluation.episodes = 0"
  harness.train(tmp_path, *BRIEF, *TINY, *decay, binding)
  found = harness.weights(tmp_path)
  start = found["blueprint/value_head/kernel"]
  assert (found[f"{still}/value_head/kernel"] == start).all()
  assert (found[f"{moving}/value_head/kernel"] != start).all()


@slow
def test_a_stopped_run_resumes_exactly(tmp_path):
  # With one network, a binding in the value net's scope would be refused.
  lines = [*(runs.ROOT / GOOFSPIEL).read_text().splitlines(), *BRIEF[1:]]
  (config := tmp_path / "one_net.gin").write_text("\n".join(x for x in lines if "value/" not in x))
  arguments = (
    str(config),
    "OffPolicy.unroll = 4",  # Rounds then end in the middle of games.
    "OffPolicy.calls_per_epoch = 3",
    "Lookahead.oracle = @DoubleOracle()",
    "Candidates.count = 2",
    "SearchPlay.outcome_target = @OutcomeTarget()",
    "SearchPlay.relabel = True",
    "EquilibriumSearch.separate_value = False",
    "EquilibriumSearch.average_policy = True",
    "EquilibriumSearch.sampled_entropy_weight = 0.01",
    "EquilibriumSearch.policy_update_chance = 0.5",
    "SearchEvaluation.exact = False",
  )
  harness.train(tmp_path / "whole", *arguments)
  assert harness.run(tmp_path / "cut", *arguments, task=harness.stopping_task("update", 5)) == 75
  harness.train(tmp_path / "cut", *arguments)
  harness.assert_same_run(tmp_path / "whole", tmp_path / "cut")


@slow
def test_generation_can_be_measured_alone(tmp_path):
  only = "OffPolicy.collect_only = True", "Evaluation.episodes = 0"
  row = harness.train(tmp_path, *BRIEF, "gin/debug.gin", *only)["metrics"]
  assert row["train/searches"] == 4 * 64 * 6 and "train/value_loss" not in row


@slow
def test_a_plain_python_game_trains_with_the_default_network(tmp_path, monkeypatch):
  monkeypatch.syspath_prepend(runs.ROOT / "examples")
  harness.train(
    tmp_path,
    *BRIEF,
    "Run.jit = True",
    "import tug_of_war",
    "Run.environment = @TugOfWar()",
    "Candidates.count = 5",
    "OffPolicy.num_envs = 16",
    "OffPolicy.train_ratio = 32",
    "OffPolicy.min_steps = 100",
    "SearchEvaluation.exact = False",
    "SearchEvaluation.matches = {'policy': @Matchup()}",
    "Matchup.agent = 'policy'",
    "Evaluation.episodes = 200",
    "SearchEvaluation.early_share = 0.05",
    "Evaluation.every_epochs = 3",
  )
  last = runs.rows(tmp_path)[-1]
  assert last["eval/score_low"] > 0 and last["eval/policy/score_low"] > 0


@slow
@pytest.mark.parametrize(
  "name",
  ["dora", "dora_seven_stage1", "dora_seven_stage2", "diplodocus_high", "diplodocus_low", "cicero"],
)
def test_the_published_configs_search_and_take_updates(tmp_path, name):
  oracle = "RegretMatching.iterations = 2", "DoubleOracle.rounds = 1", "OraclePool.size = 2"
  oracle += ("eval/RegretMatching.iterations = 2", "eval/Candidates.draws = 4")
  solver = {
    "dora": (*oracle, "EquilibriumSearch.policy_update_chance = 1"),
    "dora_seven_stage1": ("RegretMatching.iterations = 2",),
    "dora_seven_stage2": (*oracle, "eval/Candidates.count = 2"),
    "cicero": ("JointSearch.samples = 1", "JointSearch.draws = 2", "JointSearch.keep = 2"),
  }.get(name, ("PiKL.iterations = 2",))
  small = "DipNet.blocks = 1", "Candidates.draws = 4", "Candidates.count = 2", "Run.jit = False"
  short = "Run.epochs = 1", "Replay.capacity = 1000", "Evaluation.max_steps = 1"
  row = harness.train(tmp_path, f"gin/published/{name}.gin", *TINY, *solver, *small, *short)
  assert row["step"] == 4 and all(map(math.isfinite, row["metrics"].values()))
  assert row["metrics"]["optim/grad_max"] > 0 and row["metrics"]["optim/value/grad_max"] > 0


@slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_goofspiel(tmp_path, seed):
  row = harness.train(tmp_path, GOOFSPIEL, f"Run.seed = {seed}")["metrics"]
  assert row["eval/nash_conv"] <= 0.1 and row["eval/policy_nash_conv"] <= 0.4


def searched_bids(algorithm):
  """The search's [2, cards] policies, by hands, prizes left, lead and prize on offer."""
  game, key = algorithm.spec.environment, tf.constant([0, 0])
  exact, referee, nets = Exact(game), make_referee(game, Limits()), algorithm._trained_networks()

  @tf.function(jit_compile=True, autograph=False)
  def search(state):
    play = referee.begin_at(state, key, tf.zeros([256], tf.int32))
    step, solution, *_ = algorithm._eval_lookahead(referee, nets, play, key)
    return step.actions, solution.play

  count, state = len(exact.legal), exact.state
  batches = (np.arange(start, start + 256) % count for start in range(0, count, 256))
  found = [search({name: value[rows] for name, value in state.items()}) for rows in batches]
  table = exact.table(*(np.concatenate(part)[:count] for part in zip(*found, strict=True)))
  cards = [*state["hands"].swapaxes(0, 1), state["prizes"]]
  held = [[frozenset(np.flatnonzero(row).tolist()) for row in part] for part in cards]
  positions = zip(*held, (state["points"] @ [1, -1]).tolist(), state["prize"].tolist(), strict=True)
  return dict(zip(positions, (table / table.sum(-1, keepdims=True)).tolist(), strict=True))


def openspiel_nash_conv(bids, cards):
  pyspiel = pytest.importorskip("pyspiel")
  game = pyspiel.load_game_as_turn_based(f"goofspiel(num_cards={cards},points_order=random)")
  policy = {}

  def visit(state, left, right, prizes, lead):
    for prize in prizes:
      first, probs = state.child(prize), bids[left, right, prizes, lead, prize]
      for seat, (node, hand) in enumerate([(first, left), (first.child(min(left)), right)]):
        policy[node.information_state_string(seat)] = [(bid, probs[seat][bid]) for bid in hand]
      for one, other in itertools.product(left, right) if len(prizes) > 2 else ():
        won = ((one > other) - (one < other)) * (prize + 1)
        after = first.child(one).child(other)
        visit(after, left - {one}, right - {other}, prizes - {prize}, lead + won)

  visit(game.new_initial_state(), *[frozenset(range(cards))] * 3, 0)
  return pyspiel.nash_conv(game, policy)


@slow
@pytest.mark.timeout(3600)
def test_goofspiel_with_five_prizes_in_random_order(tmp_path):
  """OpenSpiel holds the whole game tree, for which it needs 9 GB."""
  pytest.importorskip("pyspiel")
  game = "Goofspiel.cards = 5", "Goofspiel.prize_order = 'random'"
  row = harness.train(tmp_path, GOOFSPIEL, *game)["metrics"]
  judged = openspiel_nash_conv(searched_bids(assemble.other_run(str(tmp_path), "last")), 5)
  assert judged <= 0.03 and row["eval/nash_conv"] == pytest.approx(judged, abs=0.005)


@slow
@pytest.mark.timeout(3600)
def test_search_beats_six_copies_of_its_blueprint(tmp_path):
  harness.train(tmp_path / "ppo", "gin/pure_ppo.gin")
  row = harness.train(tmp_path / "search", PURE, f"Run.init_from = '{tmp_path / 'ppo'}'")["metrics"]
  assert row["eval/episodes"] == 500 and row["eval/score_low"] > 1 / 7


@slow
def test_the_pure_config_runs_on_two_workers(tmp_path):
  row = runs.train(tmp_path, PURE, "gin/debug.gin", "--workers=2")["metrics"]
  assert row["eval/episodes"] == 2 and row["train/value_loss"] > 0


@slow
def test_an_actor_can_do_the_searching(tmp_path):
  assert runs.train(tmp_path, *BRIEF, "--actors=1")["metrics"]["eval/nash_conv"] < 0.5


@slow
def test_an_evaluator_plays_the_tagged_matches(tmp_path):
  matches = "SearchEvaluation.matches = {'policy': @Matchup()}", "Matchup.agent = 'policy'"
  row = runs.train(tmp_path, *BRIEF, *matches, "--evaluator")["metrics"]
  assert row["eval/step"] == row["step"] and row["eval/nash_conv"] <= 0.1
  assert row["eval/policy/score_low"] > 0


@slow
@pytest.mark.timeout(3600)
def test_faults_on_two_workers_change_nothing(tmp_path):
  faults = [("kill worker", "update"), ("kill chief", "save")]
  arguments = [*BRIEF, "Run.epochs = 20", "Checkpoints.seconds = 0.2"]
  assert chaos.check(tmp_path, arguments, 2, faults).faults.total() == 2
  assert runs.result(tmp_path / "calm")["metrics"]["eval/nash_conv"] <= 0.1
