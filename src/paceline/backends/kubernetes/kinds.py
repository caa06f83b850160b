"""The kinds of main object, and how each is wrapped around a pod."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.agent.formats.agent_config import DISPLACED, FAILED

Manifest = dict[str, Any]

RUN_LABEL = "paceline/run"

_KEPT_FOR = 7 * 86400  # a finished job's pods hold its logs until somebody asks for them
_CANNOT_START = [126, 127, 128]
_REPLICA = "training.kubeflow.org/replica"
_PATCH_MANAGER = "paceline/run"  # Trainer's webhook wants DOMAIN/PATH


class Shape(NamedTuple):
    name: str
    least: int
    most: int
    max_restarts: int
    deadline: int | None
    runtime: str

    @property
    def most_kills(self) -> int:
        """Of pods that are killed outright, as for their memory."""
        return self.max_restarts + 3


def _with_deadline(spec: Manifest, shape: Shape) -> Manifest:
    return {**spec, "activeDeadlineSeconds": shape.deadline} if shape.deadline else spec


def _job(shape: Shape, pod: Manifest) -> Manifest:
    pod["spec"].update(restartPolicy="Never", subdomain=shape.name)
    final = {"operator": "In", "values": [FAILED, *_CANNOT_START]}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [DISPLACED]}},
        {"action": "FailJob", "onExitCodes": final},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": shape.most,
        "parallelism": shape.most,
        "backoffLimit": shape.most_kills,  # the rules deal with every other end
        "podFailurePolicy": {"rules": rules},
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "ttlSecondsAfterFinished": _KEPT_FOR,
        "template": pod,
    }
    return _with_deadline(spec, shape)


def _role(replicas: int, pod: Manifest) -> Manifest:
    return {"replicas": replicas, "restartPolicy": "ExitCode", "template": copy.deepcopy(pod)}


def _run_policy(shape: Shape) -> Manifest:
    policy = {"cleanPodPolicy": "Running", "ttlSecondsAfterFinished": _KEPT_FOR}
    return _with_deadline(policy, shape)


def _pytorchjob(shape: Shape, pod: Manifest) -> Manifest:
    spec: Manifest = {"runPolicy": _run_policy(shape)}
    if shape.least < shape.most:
        bounds = {"minReplicas": shape.least, "maxReplicas": shape.most}
        spec["elasticPolicy"] = {**bounds, "rdzvBackend": "c10d"}
        roles = {"Worker": shape.most}
    else:
        roles = {"Master": 1, "Worker": shape.most - 1}
    spec["pytorchReplicaSpecs"] = {role: _role(n, pod) for role, n in roles.items() if n}
    return spec


def _jaxjob(shape: Shape, pod: Manifest) -> Manifest:
    return {"runPolicy": _run_policy(shape), "jaxReplicaSpecs": {"Worker": _role(shape.most, pod)}}


def _trainjob(shape: Shape, pod: Manifest) -> Manifest:
    """The runtime has the pod. What the trainer's fields cannot say goes in as a patch."""
    container = pod["spec"]["containers"][0]
    names = {"image": "image", "command": "command", "env": "env", "resources": "resourcesPerNode"}
    trainer = {new: container.pop(old) for old, new in names.items() if old in container}
    job = {"name": "node", "template": {"spec": {"template": pod}}}
    runtime = {"template": {"spec": {"replicatedJobs": [job]}}}
    spec = {
        "runtimeRef": {"name": shape.runtime},
        "trainer": {**trainer, "numNodes": shape.most},
        "runtimePatches": [{"manager": _PATCH_MANAGER, "trainingRuntimeSpec": runtime}],
    }
    return _with_deadline(spec, shape)


class JobKind(NamedTuple):
    name: str
    api_version: str
    container: str
    spec: Callable[[Shape, Manifest], Manifest]
    resized: Callable[[int], Manifest] | None
    """The patch for another number of nodes. None: it cannot be elastic."""


KINDS = {
    "job": JobKind(
        "Job", "batch/v1", "paceline", _job, lambda n: {"parallelism": n, "completions": n}
    ),
    "pytorchjob": JobKind(
        "PyTorchJob",
        "kubeflow.org/v1",
        "pytorch",
        _pytorchjob,
        lambda n: {"pytorchReplicaSpecs": {"Worker": {"replicas": n}}},
    ),
    "jaxjob": JobKind("JAXJob", "kubeflow.org/v1", "jax", _jaxjob, None),
    "trainjob": JobKind("TrainJob", "trainer.kubeflow.org/v1alpha1", "node", _trainjob, None),
}


def avoiding(pod: Manifest, machines: list[str]) -> Manifest:
    """The patch that keeps an elastic PyTorchJob's new pods off these machines."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    earlier = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(required, {})
    # The scheduler takes only one name in each of these.
    away = [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in machines]
    terms = []
    for term in earlier.get("nodeSelectorTerms") or [{}]:
        kept = [field for field in term.get("matchFields", []) if field not in away]
        terms.append({**term, "matchFields": [*kept, *away]})
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}
    return {"pytorchReplicaSpecs": {"Worker": {"template": {"spec": {"affinity": affinity}}}}}


def node_index(pod: Manifest, has_master: bool) -> int:
    marks = {**pod["metadata"].get("annotations", {}), **pod["metadata"].get("labels", {})}
    if f"{_REPLICA}-index" in marks:
        after_master = has_master and marks.get(f"{_REPLICA}-type") == "worker"
        return int(marks[f"{_REPLICA}-index"]) + after_master
    return int(marks.get("batch.kubernetes.io/job-completion-index", 0))
