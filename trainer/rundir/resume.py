"""What a run starts from: its own checkpoint, checked against this launch, or another run's."""

import contextlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from absl import logging

from trainer import errors
from trainer.config import declarations, registry
from trainer.data.specs import Spec
from trainer.graph import variables
from trainer.rundir import status
from trainer.rundir.checkpoint import Checkpoint
from trainer.system import host

_REFERENCE = re.compile(r"@((?:\w+/)*)([\w.]+)")
_TRAIN_FURTHER = "Run.epochs", "EarlyStopping.patience", "EarlyStopping.monitor"
_LEAVE_NO_TRACE = "Run.timeout_seconds", "Run.stall_seconds", "Run.max_restarts", "Run.trackers"

Bindings = Mapping[str, str]


def versions() -> dict[str, str]:
  names = "tensorflow", "keras", "numpy", "gymnasium"
  return {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in names}


def machine(workers: int, replicas: int) -> dict[str, Any]:
  """All that results depend on, in their last bits, besides the configuration and the data."""
  threads = int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0) or host.cores()
  counts = {"workers": workers, "replicas": replicas, "threads": threads}
  return counts | {"processor": _processor()} | versions()


def _processor() -> str:
  try:
    with open("/proc/cpuinfo", encoding="utf-8") as lines:
      return next(line for line in lines if line.startswith("model name")).split(":")[1].strip()
  except (OSError, StopIteration):
    return platform.processor()


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
  """A line for each name whose value differs."""
  names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
  return {n: f"{n}: {old.get(n, 'unset')} -> {new.get(n, 'unset')}" for n in names}


def _changes(old: Bindings, new: Bindings) -> dict[str, str]:
  """A line for each binding whose value in force differs."""
  lines = {}
  for name in {**old, **new}:
    before, after = (side.get(name, side.get(name.rpartition("/")[2])) for side in (old, new))
    # A plain value on one side alone belongs to a part, or a release, that the other lacks.
    if before != after and ((before and after) or "@" in (before or after or "")):
      lines[name] = f"{name}: {before or 'unset'} -> {after or 'unset'}"
  return lines


def _fixed_changes(saved: Checkpoint, bindings: Bindings) -> list[tuple[str, str]]:
  """A line for each changed binding that its part declares fixed, with the reason."""
  return [
    (line, rule.reason)
    for name, line in _changes(saved.state["launch"]["bindings"], bindings).items()
    if (rule := declarations.resume_rule(name)) and rule.effect == "fixed"
  ]


def refuse_fixed_changes(saved: Checkpoint, bindings: Bindings) -> None:
  """Raises InputError if a binding that a run cannot change has been changed."""
  refused = [f"\n  {line}, but {reason}." for line, reason in _fixed_changes(saved, bindings)]
  if refused:
    raise errors.InputError(
      f"{saved.path.parent.parent} cannot resume with these changes. Undo them, or use a new "
      f"--run_dir:{''.join(refused)}"
    )


def refuse_other_fields(saved: Checkpoint, spec: Spec) -> None:
  """Raises InputError if observations or actions are no longer of the kind that was trained on."""
  old, new = (
    {path: field.as_stored.to_json() for path, field in (s.observation | s.action).items()}
    for s in (saved.spec, spec)
  )
  if lines := differences(old, new).values():
    raise errors.InputError(
      f"{saved.path.parent.parent} cannot resume, as the fields of the data have "
      f"changed ({'; '.join(lines)}). Use the old data, or a new --run_dir."
    )


@contextlib.contextmanager
def naming_changes(saved: Checkpoint, bindings: Bindings) -> Iterator[None]:
  """Adds the settings that have changed to any refusal of the checkpoint."""
  try:
    yield
  except errors.InputError as error:
    lines = _changes(saved.state["launch"]["bindings"], bindings).values()
    heading = " These settings differ from the checkpoint's:" if lines else ""
    raise errors.InputError(f"{error}{heading}{_listed(lines)}") from None


def refuse_without_training(saved: Checkpoint, launch: Mapping[str, Any], done: bool) -> None:
  """Raises InputError if a finished run is given other settings or data, and no more to do.

  Args:
    saved: its last checkpoint.
    launch: this launch's bindings and data.
    done: whether no epoch is left to train under these settings.
  """
  run_dir, old = saved.path.parent.parent, saved.state["launch"]
  changed = _changes(old["bindings"], launch["bindings"]) | differences(old["data"], launch["data"])
  concluded = (run_dir / status.RESULT).exists()
  if not done and (not concluded or changed.keys() & _TRAIN_FURTHER):
    return
  # A run that was interrupted may be told to end where it is.
  allowed = _LEAVE_NO_TRACE if concluded else _LEAVE_NO_TRACE + _TRAIN_FURTHER
  if lines := [line for name, line in changed.items() if name not in allowed]:
    raise errors.InputError(
      f"The run in {run_dir} finished at epoch {saved.state['epoch'] - 1}, so nothing would be "
      f"trained with these changes:{_listed(lines)}\nTo start anew, give another --run_dir. To "
      "train further, raise Run.epochs, and EarlyStopping.patience if it stopped early."
    )


def scores_compare(old: Mapping[str, Any], new: Mapping[str, Any], tags: Iterable[str]) -> bool:
  """Whether these metrics measure the same thing in two launches. If not, it logs why."""
  bindings = new["bindings"]
  changed = _changes(old["bindings"], bindings)
  effects = {n: r.effect for n in {**bindings, **changed} if (r := declarations.resume_rule(n))}
  task: set[str] = set()
  if any(tag.startswith("eval/") for tag in tags):
    task |= {name for name, effect in effects.items() if effect == "changes scores"}
    if bindings.get("Evaluation.environment", "None") == "None":
      task.add("Run.environment")
      if bindings.get("Run.environment") == "None":  # Then it is the one that the data names.
        task |= {name for name in bindings if name.startswith("Gym.")}
  if not all(tag.startswith("eval/") for tag in tags):  # The algorithm defines its losses.
    task |= {"Run.environment", "Run.algorithm"}
  both = {**old["bindings"], **bindings}
  task = _with_referenced(task | _called_by_users_code(both), both)
  lines = [line for n, line in changed.items() if n in task and effects.get(n) != "keeps scores"]
  if lines := lines + list(differences(old["data"], new["data"]).values()):
    logging.info("Scores so far no longer count, and the best is chosen afresh:%s", _listed(lines))
  return not lines


def _called_by_users_code(bindings: Bindings) -> set[str]:
  """The settings of a user's parts that no binding refers to. An environment may call any."""
  referenced = {_short(part) for text in bindings.values() for _, part in _REFERENCE.findall(text)}
  parts = {name: name.rpartition("/")[2].rpartition(".")[0] for name in bindings}
  return {
    name
    for name, part in parts.items()
    if _short(part) not in referenced and any(map(registry.is_users, registry.matching(part)))
  }


def _short(part: str) -> str:
  """A part's name without its module, which references may have where settings do not."""
  return part.rpartition(".")[2]


def _with_referenced(names: set[str], bindings: Bindings) -> set[str]:
  """These settings, and those of every part to which their values lead."""
  references = [found for name in names for found in _REFERENCE.findall(bindings.get(name, ""))]
  scopes = {scope for path, _ in references for scope in path.split("/")}
  parts, more = {_short(part) for _, part in references}, set()
  for name in bindings.keys() - names:
    *within, setting = name.split("/")
    if _short(setting.rpartition(".")[0]) in parts and scopes.issuperset(within):
      more.add(name)
  return _with_referenced(names | more, bindings) if more else names


def _listed(lines: Iterable[str]) -> str:
  return "".join(f"\n  {line}" for line in lines)


def report_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
  """Logs how this launch differs from the one that made the checkpoint."""
  # Another release may have recorded packages that this one does not use.
  old = {**old, "machine": {n: v for n, v in old["machine"].items() if n in new["machine"]}}
  for part, heading in [
    ("bindings", "These bindings have changed, and take effect from here"),
    ("data", "The data has changed. The new data is used, with the old normalisation"),
    ("machine", "The set-up has changed, so results may differ from an unbroken run's by rounding"),
  ]:
    if lines := differences(old[part], new[part]).values():
      logging.warning("%s:%s", heading, _listed(lines))


def warm_start(weights: variables.Variables, path: str, bindings: Bindings) -> None:
  """Copies every weight that has the same path in another run's checkpoint."""
  try:
    source = Checkpoint.find(path)
  except errors.InputError as error:
    raise errors.InputError(f"Run.init_from: {error}") from None
  values = source.variables()
  weights = {name: v for name, v in weights.items() if not variables.is_borrowed(v)}
  shared = {name: variable for name, variable in weights.items() if name in values}
  if (problems := variables.shape_mismatches(shared, values)) or not shared:
    raise errors.InputError(
      f"Run.init_from: the network in {source.path} does not fit this one: "
      f"{'; '.join(problems[:3]) or 'they share no part'}. Use that run's network settings."
    )
  roots = {name.partition("/")[0] for name in shared}
  for name in values.keys() - weights.keys():
    if "inputs/ranges/" in name and name.partition("/")[0] in roots:
      raise errors.InputError(
        f"Run.init_from: {source.path} was trained on {name.partition('/ranges/')[2]} from "
        f"{values[name].min():g} to {values[name].max():g}, but here it runs from 0 to 255. Give "
        "the environment's observation space those bounds."
      )
  shared |= {name: weights[name] for name in variables.defaults(weights)}
  variables.write(shared, values, source.path)
  logging.info("Took %d of %d weights from %s.", len(shared), len(weights), source.path)
  for line, reason in _fixed_changes(source, bindings):
    if reason == declarations.MEANING:
      logging.warning("Run.init_from: %s, so the weights mean something else here.", line)
  optimizers = "optimizer/", "outer_optimizer/"
  left = [name for name in values if name not in weights and not name.startswith(optimizers)]
  for verb, names in [("start afresh", weights.keys() - shared), ("have no place here", left)]:
    if names:
      logging.info(
        "These %s: %s.", verb, ", ".join(sorted({n.rpartition("/")[0] or n for n in names}))
      )
