import json

import pytest

from trainer import errors
from trainer.cluster.layout import from_environment

A, B, C = "a:1", "b:1", "[::1]:2"


def layout_of(cluster, kind, index, actors=0, evaluator=False, **extra):
  text = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}, **extra})
  return from_environment({"TF_CONFIG": text}, actors, evaluator)


@pytest.mark.parametrize(
  ("cluster", "names"),
  [
    ({"worker": [A, B, C]}, ["worker:0", "worker:1", "worker:2"]),
    ({"worker": [B, C], "chief": [A]}, ["chief:0", "worker:0", "worker:1"]),
    ({"master": [A], "worker": [B, C], "ps": []}, ["master:0", "worker:0", "worker:1"]),
    ({"worker": {"2": C, "0": A, "1": B}}, ["worker:0", "worker:1", "worker:2"]),
    ({"worker": [A, B, C], "evaluator": ["e:1"]}, ["worker:0", "worker:1", "worker:2"]),
  ],
)
def test_every_dialect_gives_one_chief_and_the_same_ranks(cluster, names):
  for rank, name in enumerate(names):
    layout = layout_of(cluster, *name.split(":"), environment="cloud")
    assert (layout.role, layout.index, layout.chief) == ("worker", rank, names[0])
    assert list(layout.workers.values()) == [A, B, C]


@pytest.mark.parametrize("listed", [{}, {"evaluator": ["e:1"]}])
def test_actors_and_the_evaluator_are_not_workers(listed):
  cluster = {"worker": [A], "actor": ["x", "y"]} | listed
  layout = layout_of(cluster, "evaluator", 0)
  assert (layout.role, list(layout.workers), layout.actors) == ("evaluator", ["worker:0"], 2)
  assert layout_of(cluster, "actor", 1).index == 1
  assert layout_of(cluster, "worker", 0).has_evaluator == bool(listed)
  assert layout_of(cluster, "worker", 0, evaluator=True).has_evaluator


@pytest.mark.parametrize(
  ("cluster", "kind", "index", "extra", "field"),
  [
    ({"worker": [A], "ps": [B]}, "worker", 0, {}, "cluster.ps"),
    ({"chief": [A], "master": [B]}, "chief", 0, {}, "cluster.chief"),
    ({"worker": [A], "evaluator": [B, C]}, "worker", 0, {}, "cluster.evaluator"),
    ({"worker": {"0": A, "2": B}}, "worker", 0, {}, "cluster.worker"),
    ({"worker": A}, "worker", 0, {}, "cluster.worker"),
    ({"worker": [A, "b"]}, "worker", 0, {}, "cluster.worker"),
    ({"worker": [A, A]}, "worker", 0, {}, "cluster gives"),
    ({}, "worker", 0, {}, "cluster lists no"),
    ([A], "worker", 0, {}, "cluster must"),
    ({"worker": [A]}, "wroker", 0, {}, "task.type"),
    ({"worker": [A]}, "chief", 0, {}, "task.index"),
    ({"worker": [A]}, "worker", 1, {}, "task.index"),
    ({"worker": [A, B]}, "worker", True, {}, "task.index"),
    ({"worker": [A]}, "worker", 0, {"rpc_layer": "verbs"}, "rpc_layer"),
    ({"worker": [A]}, "worker", 0, {"clutser": {}}, "'clutser'"),
    ({"worker": [A]}, "worker", 0, {"actors": 2}, "cluster.actor"),
  ],
)
def test_what_is_not_supported_is_refused_by_name(cluster, kind, index, extra, field):
  with pytest.raises(errors.InputError, match=f"^TF_CONFIG: {field}"):
    layout_of(cluster, kind, index, **extra)


def test_text_that_is_empty_or_not_json():
  for text in ("", " {} ", '\ufeff{"environment": "cloud"}'):
    assert from_environment({"TF_CONFIG": text}, 0, False) is None
  with pytest.raises(errors.InputError, match="is not JSON"):
    from_environment({"TF_CONFIG": "{'cluster': {}}"}, 0, False)


SLURM = {
  "SLURM_JOB_ID": "751",
  "SLURM_STEP_NUM_TASKS": "6",
  "SLURM_STEP_NODELIST": "gpu[09-10],r[1,3]n[7]",
  "SLURM_STEP_TASKS_PER_NODE": "2(x2),1,1",
  "SLURM_PROCID": "3",
  "SLURM_NODEID": "1",
}


def test_slurm_gives_addresses_and_roles():
  layout = from_environment(SLURM, 0, False)
  assert layout.name == "worker:3"
  assert list(layout.workers.values()) == [
    *("gpu09:20016", "gpu09:20017", "gpu10:20016", "gpu10:20017", "r1n7:20016", "r3n7:20016")
  ]
  layout = from_environment(SLURM | {"LOCKSTEP_PORT": "5000"}, 3, True)
  assert (layout.name, list(layout.workers.values())) == ("actor:1", ["gpu09:5000", "gpu09:5001"])
  assert from_environment({"SLURM_JOB_ID": "751", "SLURM_NTASKS": "6"}, 0, False) is None


@pytest.mark.parametrize(
  ("changes", "actors", "words"),
  [
    ({"SLURM_NODEID": "3"}, 0, "distribution=block"),
    ({"SLURM_DISTRIBUTION": "cyclic"}, 0, "distribution=block"),
    ({"SLURM_STEP_NODELIST": "gpu09"}, 0, "srun"),
    ({}, 6, "no worker"),
  ],
)
def test_slurm_steps_that_cannot_work_are_refused(changes, actors, words):
  with pytest.raises(errors.InputError, match=words):
    from_environment(SLURM | changes, actors, False)
