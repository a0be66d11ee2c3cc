"""Skill pre-training: one policy that moves any of a growing set of features to a goal."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from absl import logging

from trainer import config
from trainer.algorithm import Context, Loss, Metric, Priority
from trainer.algorithms.sac import SAC
from trainer.algorithms.skills import acting, estimates, reports
from trainer.algorithms.skills.curriculum import Curriculum, CurriculumState
from trainer.data import specs
from trainer.data.batch import Batch
from trainer.data.specs import Arrays, Tensors
from trainer.envs import goals
from trainer.graph import keys
from trainer.losses import soft
from trainer.stage import Collector, Judge, Review, Stage, Trial

_HISTORY = 256  # Epochs shown in the controllability heat map.


@gin.configurable(denylist=["spec", "discount"])
@dataclasses.dataclass(eq=False)
class Skills(SAC):
  """Skill pre-training: goal-conditioned SAC with a curriculum. `Goals` sets the discount.

  Attributes:
    per_task_alpha: learn a separate entropy temperature for each task.
    update_reachability: also train a network that predicts the probability of reaching the goal.
    goal_sampling: how training goals are sampled: "uniform", or among candidates, favouring those
      that are "unreachable" or "uncertain" by the reachability network, or low in "q_value".
    task_file: prefix of the name of the JSON task file in the run directory.
    video_copies: number of episodes shown side by side in an evaluation video.
    train_video_epochs: record a video of the exploration policy on training goals every this many
      epochs; None for never.
    train_video_frames: length of each training video, in frames.
  """

  per_task_alpha: bool = True
  update_reachability: bool = True
  goal_sampling: estimates.Sampling = "uniform"
  task_file: str = "skills"
  video_copies: int = 1
  train_video_epochs: int | None = None
  train_video_frames: int = 500

  reads = (*SAC.reads, "extra")

  def __post_init__(self) -> None:
    self.rules: goals.Goals = self.spec.environment
    rule = "must be @Goals() for @Skills, with the robot as Goals.robot"
    name = getattr(self.rules, "name", self.rules)
    config.require(isinstance(self.rules, goals.Goals), "Run.environment", name, rule)
    check = config.Check(self)
    check.positive("video_copies", "train_video_epochs", "train_video_frames")
    check("task_file", self.task_file and "/" not in self.task_file, "must be a plain name")
    self.discount = self.rules.gamma
    super().__post_init__()
    self.curriculum = Curriculum(self.rules.space)
    self._controllability = estimates.Controllability(self.rules)
    if self.update_reachability:
      self.critics["reachability"] = self._make_critics(count=1)
    else:
      needed = self.curriculum.eval_mode == "reachability"
      needed |= self.goal_sampling in ("unreachable", "uncertain")
      rule = "leaves no reachability net for Curriculum.eval_mode or Skills.goal_sampling to use"
      check("update_reachability", not needed, rule)
      logging.warning("There is no reachability net, so the task file will lack its estimates.")
    count = len(self.curriculum.tasks)
    if self.per_task_alpha:
      self.log_alpha = self._log_temperature(self.alpha, (count,))
    start = self.curriculum.start()._asdict()
    self.tasks = {name: tf.Variable(rows, trainable=False) for name, rows in start.items()}
    self.history = tf.Variable(tf.fill([count, _HISTORY], np.nan), trainable=False)
    self._judged = False
    self._stage = Stage(self.rules, compile=lambda fn, jit=True: fn)

  def objectives(self) -> Mapping[str, Any]:
    own = {"reachability": self.critics["reachability"].online} if self.update_reachability else {}
    return {**super().objectives(), **own}

  def begin_run(self) -> None:
    """A warm start brings networks and temperatures, but not the other run's curriculum."""
    super().begin_run()
    self._store(self.curriculum.start())
    self.history.assign(tf.fill(self.history.shape, np.nan))

  def make_collector(self, stage: Stage, envs: range, unroll: int) -> Collector:
    def heartbeat() -> bool:
      stage.progress()
      return False  # A review is never done again, so a request to stop must not cut it short.

    self._stage = dataclasses.replace(self._stage, progress=heartbeat)
    return acting.SkillCollector(self, stage, envs, unroll)

  def make_judge(self, stage: Stage, trial: Trial) -> Judge:
    self._judged = True
    return acting.SkillJudge(self, stage, trial, self.video_copies)

  def task_state(self) -> CurriculumState:
    return CurriculumState(**{name: variable.numpy() for name, variable in self.tasks.items()})

  def task_distribution(self, stage: Stage) -> goals.TaskDistribution:
    """The tasks and goals to train on."""
    tasks = goals.TaskDistribution(self.curriculum.masks, self.task_state().weight)
    if self.goal_sampling != "uniform":
      predict = self.make_predictor(stage)
      tasks.weigh = lambda seen, distance: estimates.goal_weights(
        self.goal_sampling, self.rules, predict(seen), distance
      )
    return tasks

  def make_predictor(self, stage: Stage) -> estimates.Predict:
    """A function that gives the mean action, and each critic's prediction for it."""

    def predict(observation: Any) -> Tensors:
      seen = self.inputs(specs.part(observation, specs.OBSERVATION))
      seen |= {"action": tf.tanh(self.actor.gaussian(seen)[0])}
      values = {name: critics.minimum(seen) for name, critics in self.critics.items()}
      return values | {"action": seen["action"]}

    def on_host(observation: Any) -> Arrays:
      stage.progress()
      return {name: value.numpy() for name, value in compiled(observation).items()}

    compiled = stage.compile(predict)
    return on_host

  def begin_epoch(self, review: Review) -> None:
    self._store(self.curriculum.advance(self.task_state(), _steps(review)))

  def review_epoch(self, review: Review) -> Mapping[str, float]:
    """Estimates each task's controllability, writes the task file, and reports the next tasks."""
    curriculum, state = self.curriculum, self.task_state()
    rule = "leaves nothing for Curriculum.eval_mode = 'rollouts' to use"
    config.require(
      self._judged or curriculum.eval_mode != "rollouts", "Evaluation.episodes", 0, rule
    )
    steps = _steps(review)

    def by_task(tag: str) -> np.ndarray:
      return np.array([review.metrics.get(f"{tag}/{key}", np.nan) for key in curriculum.keys])

    rollouts = by_task("eval/goals_reached")
    trained = map(by_task, ["train/goals_reached", "train/goals", "train/task_td_error"])
    state = curriculum.track(state, rollouts, *trained)
    found = self._estimate_controllability(review, state.active) | {"running_avg": state.running}
    all_estimates = found | {"rollouts": rollouts}
    before = state = curriculum.measure(state, all_estimates, first=not review.epoch)
    content = reports.task_file(curriculum, state, all_estimates)
    review.add_file(f"{self.task_file}_abs.json", content)
    review.add_file(f"tasks/{self.task_file}_{steps:08d}_abs.json", content)
    self._show(review, state, steps)
    self._store(state)
    if not review.last:
      state = curriculum.advance(self.task_state(), steps)  # As `begin_epoch` is about to.
    logging.info("%s", reports.summary(curriculum, before, state))

    metrics = {"train/tasks": float(before.active.sum())}
    columns = {f"estimate_{mode}": values for mode, values in found.items()}
    columns |= {
      "learning_progress": state.progress,
      "task_probability": reports.task_probabilities(state),
    }
    for name, values in columns.items():
      metrics |= specs.flatten(reports.by_key(curriculum, state, values), f"train/{name}")
    return metrics

  def _alpha(self, step: Batch) -> tf.Tensor:
    alpha = super()._alpha(step)
    return tf.gather(alpha, step["extra/task"]) if self.per_task_alpha else alpha

  def _more_terms(
    self, batch: Batch, taken: Tensors, next_inputs: Tensors, td_error: tf.Tensor, context: Context
  ) -> dict[str, Loss | Metric | Priority]:
    task, labels = batch["extra/task"][:, 0], tuple(self.curriculum.keys)
    terms: dict[str, Loss | Metric | Priority] = {
      "task_td_error": Metric(td_error, by=task, labels=labels)
    }
    if self.update_reachability:
      critics = self.critics["reachability"]
      reached, _, factor = soft.n_step_rewards(
        tf.cast(batch["extra/reached"], tf.float32),
        tf.cast(batch["extra/last"], tf.bool),
        batch.terminated | batch.truncated,
        discount=1.0,
      )
      target = tf.stop_gradient(reached + factor * critics.minimum(next_inputs, target=True))
      error = critics(taken, context.training)[0] - target
      terms["reachability_loss"] = Loss(tf.square(error), objective="reachability")
    return terms

  def _store(self, state: CurriculumState) -> None:
    for name, rows in state._asdict().items():
      self.tasks[name].assign(rows)

  def _estimate_controllability(self, review: Review, active: np.ndarray) -> Arrays:
    """[N] estimates by "q_value" and "reachability". They are 0 until there has been training."""
    modes = ["q_value", "reachability"] if self.update_reachability else ["q_value"]
    found = {mode: np.where(active, 0.0, np.nan) for mode in modes}
    sampled = self._controllability.gather(review.sample) if review.epoch else None
    if sampled is None:
      return found
    random = np.random.default_rng(keys.digest("estimates", review.epoch))
    rows = random.permutation(len(sampled["weight"]))  # They come lane by lane.
    steps = {path: value[rows] for path, value in sampled.items()}
    predict, masks = self.make_predictor(self._stage), self.curriculum.masks[active]
    mine = self._controllability.estimate(predict, steps, masks, random)
    for mode, values in review.agree({mode: mine[mode].tolist() for mode in modes}).items():
      found[mode][active] = values
    some = {path: steps[path][: self._controllability.states] for path in self.spec.observation}
    prediction = predict(some)
    review.add_histogram("train/actions", prediction["action"])
    review.add_histogram("train/q_values", prediction["q"])
    return found

  def _show(self, review: Review, state: CurriculumState, steps: int) -> None:
    newest = np.where(state.measured, state.control, np.nan).astype(np.float32)
    self.history.assign(history := np.column_stack([self.history.numpy()[:, 1:], newest]))
    if state.measured.any():
      image = reports.heat_map(self.curriculum, history, review.epoch)
      review.add_picture("train/controllability", image)
    if self.train_video_epochs and review.epoch % self.train_video_epochs == 0:
      stage = dataclasses.replace(self._stage, seed=keys.digest("video", review.epoch))
      act, tasks = acting.compile_policy(self, stage, greedy=False), self.task_distribution(stage)
      frames = acting.record_video(
        self, self.rules, stage, act, tasks, 0, self.train_video_frames, f"{steps} samples"
      )
      review.add_video("train/video", frames)


def _steps(review: Review) -> int:
  return int(review.metrics.get("train/environment_steps", 0))
