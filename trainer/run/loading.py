"""`trainer.load`: from a run or an export to an agent."""

import json
import os
import pathlib
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from trainer import config, errors
from trainer.acting.policy_agent import PolicyAgent
from trainer.agent import Agent
from trainer.cluster.mirror import urls
from trainer.data.specs import Spec, Tensors
from trainer.learner.settings import Run
from trainer.run import assemble, deployment
from trainer.run.isolation import isolated
from trainer.rundir import export, portable
from trainer.rundir.served_policy import ServedPolicy
from trainer.stage import Stage

# Wrappers that let an agent take a game's own formats, imported on first use, by the keys of the
# metadata that mark that game.
_NOTATIONS = {"trainer.diplomacy.agent:OrdersAgent": {"map", "draw_vote"}}


def load(path: str | os.PathLike[str], checkpoint: str = "best", seed: int | None = None) -> Agent:
  """Returns an agent that plays as a trained policy did in its evaluation.

  Where there is an export of the chosen weights, the agent runs that, and needs none of the run's
  own classes. Otherwise the algorithm is built again from the run's configuration.

  Args:
    path: a run directory, one of its checkpoints, or an export. It may be a URL.
    checkpoint: in a run directory: "best", "last" or a checkpoint's name.
    seed: decides the agent's random draws. By default it is 0, but new and secret for ReBeL's.
  """
  errors.require(isinstance(path, str | os.PathLike), "path", path, "must be a run or its path")
  rule = "must be 'best', 'last' or the name of a folder in the run's checkpoints/"
  errors.require(isinstance(checkpoint, str), "checkpoint", checkpoint, rule)
  with isolated():
    if not (agent := _from_portable(folder := urls.local(path))):
      saved = assemble.find(folder, checkpoint)
      agent = _from_export(saved) or _from_configuration(saved)
  agent.reset(seed)
  return agent


def _from_portable(folder: pathlib.Path) -> Agent | None:
  """None unless this is a LiteRT or ONNX export that can play as the method does."""
  if not export.is_export(folder):
    return None
  found = json.loads((folder / export.DESCRIPTION).read_bytes())
  kind = found.get("kind")
  if kind not in portable.FILES or found["version"] > export.VERSION or found["own_agent"]:
    return None
  try:
    greedy = portable.runner(kind, (folder / portable.FILES[kind]).read_bytes())
  except errors.InputError:
    raise
  except Exception as error:  # Each runtime has its own kinds.
    raise errors.InputError(f"{folder} is damaged ({error}). Export it again.") from None

  def sample(**_: Any) -> Tensors:
    raise errors.InputError(f"agent.act: {folder} holds only the greedy policy. Load its run.")

  return _exported_agent(greedy, sample, found)


def _from_export(saved: assemble.Stored) -> Agent | None:
  """None if no export has these weights, or if one cannot play as the method does."""
  folder = saved.path if isinstance(saved, export.Export) else saved.config.parent / "export"
  if not export.is_export(folder):
    return None
  found = json.loads((folder / export.DESCRIPTION).read_bytes())
  if found.get("checkpoint") != saved.name or found.get("kind") != "saved_model":
    return None
  if "interface" not in found or found["own_agent"] or not _has_weights_of(folder, saved):
    return None
  try:
    model = tf.saved_model.load(str(folder))
  except Exception as error:  # TensorFlow and protobuf raise many kinds for a damaged file.
    raise errors.InputError(f"{folder} is damaged ({error}). Export it again.") from None
  settings = config.Config((str(folder / export.CONFIG),))
  jit = _wants_xla(settings.peek("Run.jit"), settings.peek("Run.eager"))
  jit &= not _takes_strings(found["interface"])

  def compiled(name: str) -> Callable[..., Tensors]:
    # The closure keeps the model, and so its variables, alive.
    return _compile(lambda **inputs: model.signatures[name](**inputs), jit)

  return _exported_agent(compiled("serving_default"), compiled("sample"), found)


def _exported_agent(
  greedy: Callable[..., Tensors], sample: Callable[..., Tensors], description: dict[str, Any]
) -> Agent:
  spec = Spec.from_json(description)
  agent = PolicyAgent(greedy, sample, description["names"], description["interface"], spec)
  return _with_notation(agent, spec)


def _with_notation(agent: Agent, spec: Spec) -> Agent:
  for name, marks in _NOTATIONS.items():
    if marks <= spec.metadata.keys():
      return pkgutil.resolve_name(name)(agent, spec.metadata)
  return agent


def _has_weights_of(folder: pathlib.Path, saved: assemble.Stored) -> bool:
  """An export may be of another run's checkpoint of the same name, as in a copied run."""
  wanted, exported = saved.variables(), export.Export(folder).variables()
  return all(np.array_equal(value, wanted.get(name, ())) for name, value in exported.items())


def _from_configuration(saved: assemble.Stored) -> Agent:
  config.Config((str(saved.config),)).load()
  with config.building():
    run = Run()
    algorithm, spec, jit = assemble.trained(run, saved), saved.spec, _wants_xla(run.jit, run.eager)
    environment = deployment.environment(run, spec)
    policy = None
    if algorithm.can_act:
      served = ServedPolicy(algorithm, spec, environment.interface if environment else None)
      compiles = jit and not _takes_strings(served.describe())
      # Traced now, while the run's Gin bindings are in force.
      greedy, sample = (
        _compile(served.serve, compiles).get_concrete_function(**served.signature(samples, batch=1))
        for samples in (False, True)
      )
      policy = PolicyAgent(greedy, sample, served.names, served.describe(), spec)
    allowed = jit
    stage = Stage(environment, run.seed, lambda fn, jit=True: _compile(fn, jit and allowed))
    if agent := algorithm.load_agent(stage, policy):
      agent._algorithm = algorithm  # type: ignore[attr-defined]  # A graph keeps no variable alive.
      return _with_notation(agent, spec)
  raise errors.InputError(
    f"{saved.path} is from {type(algorithm).__name__}, which cannot act: it has no `policy`, `act` "
    "or `load_agent`. `lockstep evaluate` scores it, and its export has its networks."
  )


def _wants_xla(jit: bool | None, eager: bool | None) -> bool:
  return jit is not False and not eager


def _takes_strings(interface: dict[str, Any]) -> bool:
  """XLA has none."""
  return any(field["encoding"] == "text" for field in interface["observation"].values())


def _compile(fn: Callable[..., Any], jit: bool) -> Any:
  return tf.function(fn, autograph=False, jit_compile=jit)
