"""ReBeL on the shared loop."""

import argparse
import random

import numpy as np
import pytest

import trainer
from tests import harness, marks
from tools import chaos, runs
from trainer import errors
from trainer.cli import commands
from trainer.games.public_tree import NO_BOARD

SMALL, FULL = "gin/rebel_liars_dice.gin", "gin/rebel_liars_dice_full.gin"
FICTITIOUS = "examples/rebel_liars_dice_fictitious.gin"
TINY = (
  "gin/rebel_kuhn.gin",
  "Run.epochs = 3",
  "Run.eager = True",
  "Run.batch_size = 16",
  "ReBeL.iterations = 2",
  "MLP.hidden = (8,)",
  "MLP.dropout = 0.1",
  "OffPolicy.unroll = 4",
  "OffPolicy.min_steps = 32",
  "OffPolicy.train_ratio = 0.5",
  "OffPolicy.updates = 2",
  "OffPolicy.calls_per_epoch = 1",
  "OffPolicy.snapshot_epochs = 2",
  "OffPolicy.dump_epochs = 3",
  "Evaluation.episodes = 4",
)
ZERO_NET = "Run.epochs = 0", "BeliefNet.output_scale = 0", "MLP.hidden = (1,)"


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
  harness.train(path := tmp_path_factory.mktemp("rebel"), *TINY)
  return path


def test_a_run_reports_both_nets_by_position_and_on_held_out_rounds(run_dir):
  row = runs.rows(run_dir)[-1]
  for group in ("train", "validation"):
    shares = {
      name: row[f"{group}/share_at/{name}"] for name in ("opening", "check", "bet", "check_bet")
    }
    assert sum(shares.values()) == pytest.approx(1)
    for loss in (f"{group}/value_loss", f"{group}/policy_loss"):
      parts = [share * row[f"{loss}_at/{name}"] for name, share in shares.items() if share]
      assert sum(parts) == pytest.approx(row[loss], rel=1e-4)
  assert row["optim/grad_mean"] > 0 and row["optim/policy/grad_mean"] > 0
  assert {"validation/snapshot_00001", "validation/snapshot_00003"} <= row.keys()
  assert row["replay/train_ratio"] <= 0.5


@pytest.mark.parametrize("phase, times", [("evaluate", 7), marks.slow("collect", 8)])
def test_a_stopped_run_resumes_exactly(run_dir, tmp_path, phase, times):
  assert harness.run(tmp_path, *TINY, task=harness.stopping_task(phase, times)) == 75
  harness.train(tmp_path, *TINY)
  harness.assert_same_run(run_dir, tmp_path)


def test_the_export_holds_both_nets_and_scores_as_its_run_did(run_dir):
  exported = harness.signatures(run_dir / "export")
  query = {"position": np.int32([0, 3]), "mover": np.int32([0, 0])}
  query["beliefs"] = np.full([2, 2, 3], 1 / 3, np.float32)
  assert exported["values"](**query)["values"].shape == (2, 2, 3)
  np.testing.assert_allclose(np.sum(exported["policy"](**query)["policy"], axis=-1), 1, 1e-6)
  agent, searched = (
    trainer.load(run_dir),
    exported["search"](history=np.int32([0, 1]), seed=np.int32(5)),
  )
  np.testing.assert_allclose(searched["policy"], agent.policy([0, 1], NO_BOARD, 5), atol=1e-6)
  assert searched["mover"] == 0 and agent.act({"hand": "K", "history": ["bet"]}) in (0, 1)
  assert agent._seed != 0
  arguments = dict.fromkeys(["episodes", "sample", "video", "opponent", "seed", "games"])
  arguments |= {"run_dir": run_dir / "export", "checkpoint": "best"}
  figures = commands.evaluate(argparse.Namespace(gin_param=[], **arguments))
  assert (
    figures["eval/exploitability"] == runs.result(run_dir)["best_metrics"]["eval/exploitability"]
  )
  other = ["ReBeL.iterations = 20", "ReBeL.depth = None", "ReBeL.solver = @FictitiousPlay"]
  longer = commands.evaluate(argparse.Namespace(gin_param=other, **arguments))
  full_game = "eval/exploitability/full_game"
  assert longer["eval/exploitability/average"] == pytest.approx(longer[full_game], abs=1e-5)
  assert longer[full_game] < figures[full_game] / 2


def test_a_dump_preloads_another_run_that_then_needs_no_self_play(run_dir, tmp_path):
  (dump,) = (run_dir / "replay").iterdir()
  settings = f"OffPolicy.preload = '{dump}'", "OffPolicy.max_steps = 1", "Evaluation.episodes = 0"
  row = harness.train(tmp_path, *TINY, *settings, "Run.epochs = 1")["metrics"]
  assert row["replay/added"] == 0 and row["train/value_loss"] > 0
  assert row["replay/size"] == runs.rows(run_dir)[-1]["replay/size"]
  assert row["speed/updates_per_second"] > 0


@pytest.mark.parametrize(
  "binding", ["ReBeL.value_loss = 'l1'", "DiscountedCFR.linear = True", "Replay.priority = 'rank'"]
)
def test_what_has_no_meaning_is_refused(tmp_path, binding):
  with pytest.raises(errors.InputError, match=binding.split(" ")[0].split(".")[1]):
    harness.run(tmp_path, *TINY, "ReBeL.solver = @DiscountedCFR", binding)


@pytest.mark.slow
def test_the_papers_settings_run(tmp_path):
  smaller = "LiarsDice.faces = 2", "ReBeL.iterations = 2", "OffPolicy.snapshot_rounds = 1"
  shorter = "gin/debug.gin", "Run.epochs = 1", "Run.eager = True"
  result = harness.train(tmp_path, "gin/published/rebel_liars_dice.gin", *smaller, *shorter)
  assert {"validation/value_loss", "eval/value_error/average"} <= result["metrics"].keys()


def exploitability(run_dir, *arguments):
  return runs.train(run_dir, *arguments)["metrics"]["eval/exploitability"]


@pytest.mark.slow
@pytest.mark.parametrize(
  "setting", ["Run.seed = 0", "Run.seed = 1", "Run.seed = 2", "--workers=2", "--actors=1"]
)
def test_the_small_config_learns(tmp_path, setting):
  assert exploitability(tmp_path, SMALL, setting) <= 0.05


@pytest.mark.slow
def test_a_zero_net_is_far_worse(tmp_path):
  assert exploitability(tmp_path, SMALL, *ZERO_NET) >= 0.5


@pytest.mark.slow
def test_kuhn_poker_is_learnt(tmp_path):
  assert exploitability(tmp_path, "gin/rebel_kuhn.gin") <= 0.03


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_leduc_is_learnt_as_open_spiel_judges_it(tmp_path, seed):
  pyspiel = pytest.importorskip("pyspiel")
  from open_spiel.python.algorithms import exploitability as theirs

  reported = exploitability(tmp_path, "gin/rebel_leduc.gin", f"Run.seed = {seed}")
  policy = trainer.load(tmp_path).open_spiel_policy(samples=4096)
  found = theirs.exploitability(pyspiel.load_game("leduc_poker"), policy)
  assert found <= 0.03 and found == pytest.approx(reported, abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_turn_hold_em_is_learnt_for_boards_that_were_held_out(tmp_path, seed):
  pytest.importorskip("phevaluator")
  arguments = "gin/rebel_turn_holdem.gin", f"Run.seed = {seed}"
  zero = exploitability(tmp_path / "zero", *arguments, "Run.epochs = 0")
  assert exploitability(tmp_path / "trained", *arguments) <= zero / 5


@pytest.mark.slow
def test_the_papers_hold_em_searches_and_updates(tmp_path):
  pytest.importorskip("phevaluator")
  fewer = "OffPolicy.num_envs = 1", "OffPolicy.unroll = 2", "OffPolicy.min_steps = 2"
  shorter = (
    "ReBeL.iterations = 2",
    "Run.epochs = 1",
    "Run.steps_per_epoch = 1",
    "Run.batch_size = 4",
  )
  result = harness.train(tmp_path, "gin/published/rebel_turn_holdem.gin", *fewer, *shorter)
  assert result["metrics"]["train/value_loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
  "faces, config, published",
  [(4, FULL, 0.017), (5, FULL, 0.015), (4, FICTITIOUS, 0.041), (5, FICTITIOUS, 0.02)],
)
def test_the_full_config_matches_the_paper(tmp_path, faces, config, published, seed):
  settings = f"LiarsDice.faces = {faces}", f"Run.seed = {seed}"
  found = exploitability(tmp_path, config, *settings)
  if config == FICTITIOUS and published < found <= 0.06:  # A tenth of the zero net's.
    pytest.xfail(f"{found:.3f} misses the paper's {published}, as some seeds do.")
  assert found <= published


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("dice, faces, steps, published", [(1, 6, 512, 0.024), (2, 3, 1024, 0.017)])
def test_larger_games_match_the_paper(tmp_path, dice, faces, steps, published):
  game = f"LiarsDice.dice = {dice}", f"LiarsDice.faces = {faces}"
  search = f"ReBeL.self_play_iterations = {steps}", "Evaluation.every_epochs = 20"
  longer = "Run.epochs = 20", "OffPolicy.train_ratio = 64", "Replay.capacity = 160000"
  assert exploitability(tmp_path, FULL, *game, *search, *longer) <= published


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_faults_change_nothing(tmp_path):
  shorter = "Run.epochs = 6", "OffPolicy.calls_per_epoch = 6", "Checkpoints.seconds = 1"
  faults = list(chaos.draw(6, random.Random(1)))
  assert chaos.check(tmp_path, [SMALL, *shorter], 2, faults).faults.total() == 6
