"""The objects of one job. The main one comes first."""

from __future__ import annotations

import base64
import io
import json
import math
import posixpath
import re

from ruamel.yaml import YAML

from paceline.agent.formats import revision
from paceline.agent.formats.agent_config import MACHINE_VARIABLE, PlatformConfig
from paceline.backends import planning
from paceline.backends.base import Plan, PlanContext
from paceline.backends.known_settings import SETTINGS
from paceline.backends.kubernetes import gangs, host_network, kueue, patches
from paceline.backends.kubernetes.kinds import KINDS, RUN_LABEL, JobKind, Manifest, Shape
from paceline.job import detection
from paceline.job.bundle import Bundle
from paceline.job.errors import UsageError, quote, suggest
from paceline.job.spec import Job

WORK = "/paceline/work"
CODE_LIMIT = 8 << 20

_UNPACKED_LIMIT = 64 << 20
_CHUNK = 180 << 10  # in base64, it still fits the annotation that a plain `kubectl apply` makes
_OUTPUTS = "/paceline/outputs"
_KUBEFLOW_KINDS = [kind for kind in KINDS if kind != "job"]
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_START = f"""\
import glob, os, sys
with open("{WORK}/job.pyz", "wb") as archive:
    for part in sorted(glob.glob("/paceline/job/part-*")):
        archive.write(open(part, "rb").read())
os.execv(sys.executable, [sys.executable, "-I", archive.name])
"""


def candidates(job: Job, context: PlanContext) -> list[str]:
    """The kinds that could run this job, the best first."""
    if job.on == "kubernetes":
        return ["job"]
    elastic = job.nodes.min < job.nodes.max
    if "kind" not in job.option:
        is_jax = detection.settle(job, job.env).framework == "jax"
        fixed = ["jaxjob", "trainjob", "pytorchjob"] if is_jax else ["pytorchjob", "trainjob"]
        if "gang" in job.option:
            fixed.remove("trainjob")
        return ["pytorchjob"] if elastic else fixed
    name, where = job.option["kind"].lower(), context.origins.get("option", "")
    if name not in _KUBEFLOW_KINDS:
        hint = suggest(name, _KUBEFLOW_KINDS, "kinds")
        raise UsageError(f"{quote(name)} is not a kind of Kubeflow job.", where, remedy=hint)
    if elastic and not KINDS[name].resized:
        problem = f"a {KINDS[name].name} cannot be elastic."
        raise UsageError(
            problem,
            context.origins["nodes"],
            remedy="Give one number of nodes, or -o kind=pytorchjob.",
        )
    if name == "trainjob" and "gang" in job.option:
        remedy = "Choose an -o runtime that has a podGroupPolicy, or use -o kind=pytorchjob."
        raise UsageError("a TrainJob's runtime decides on gang scheduling.", where, remedy=remedy)
    return [name]


def check(job: Job, context: PlanContext) -> None:
    planning.check_options(job, context, SETTINGS[job.on])
    if not job.image:
        raise UsageError(
            f"{job.on} needs an image with Python 3.9 or later.", remedy="Add --image."
        )
    for key in job.option.keys() & {"namespace", "queue", "runtime"}:
        if not _NAME.fullmatch(job.option[key]):
            problem = f"{quote(job.option[key])} is not a valid {key}."
            raise UsageError(problem, context.origins["option"], remedy="Use a-z, 0-9 and '-'.")
    if "gang" in job.option and job.option["gang"] not in gangs.GANGS:
        problem = f"{quote(job.option['gang'])} is not a gang scheduler that Paceline supports."
        hint = suggest(job.option["gang"], gangs.GANGS, "gang schedulers")
        raise UsageError(problem, context.origins["option"], remedy=hint)


def plan(job: Job, context: PlanContext) -> Plan:
    check(job, context)
    kind_name = candidates(job, context)[0]
    kind, name = KINDS[kind_name], planning.object_name(job, context)
    if "runtime" in job.option and kind_name != "trainjob":
        raise UsageError("only a TrainJob has a runtime.", remedy="Add -o kind=trainjob.")
    storage = _Storage(job, context)
    code = planning.gather(job, context, _UNPACKED_LIMIT)
    digests = code.digests()
    archive = _archive(job, context, code, kind_name, storage)
    parts = [archive[at : at + _CHUNK] for at in range(0, len(archive), _CHUNK)]
    labels = {RUN_LABEL: name, "app.kubernetes.io/managed-by": "paceline"}

    def made(kind: str, name: str, **fields: object) -> Manifest:
        metadata: Manifest = {"name": name, "labels": dict(labels)}
        if "namespace" in job.option:
            metadata["namespace"] = job.option["namespace"]
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}

    private = {"private.json": planning.private_file(job, context)}
    owned = [made("Secret", name, immutable=True, stringData=private)]
    # The code and the arguments may hold credentials too, and the role `view` reads ConfigMaps.
    for at, part in enumerate(parts):
        data = {f"part-{at:03}": base64.b64encode(part).decode()}
        owned.append(made("Secret", f"{name}-code-{at}", immutable=True, data=data))
    sources: list[Manifest] = [{"secret": {"name": x["metadata"]["name"]}} for x in owned]
    sources.append({"secret": {"name": f"{name}-revision", "optional": True}})
    storage.add("paceline-job", {"projected": {"sources": sources}}, "/paceline/job")
    if kind_name == "job":
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
        owned.append(made("Service", name, spec={**headless, "selector": {RUN_LABEL: name}}))

    patch = patches.read(job.option.get("patch"), kind)
    pod = patches.merged(_pod(job, kind, storage, labels), patch.pod)
    pod["metadata"]["labels"].update(labels)  # by these we find the pods
    deadline = job.time and math.ceil(job.time + job.grace + job.join_timeout)
    runtime = job.option.get("runtime", "torch-distributed")
    shape = Shape(name, *job.nodes, job.platform_restarts, int(deadline or 0), runtime)
    host_network.adapt(pod, kind, shape)
    if gang := gangs.GANGS.get(job.option.get("gang", "")):
        gangs.join(pod, gang, name)
    main = made(kind.name, name, apiVersion=kind.api_version, spec=kind.spec(shape, pod))
    if gang:  # last, so that no pod is placed before all that it mounts exists
        group = gangs.group_spec(pod, gang, shape)
        owned.append(made("PodGroup", name, apiVersion=gang.api_version, spec=group))
        gangs.tell_the_operator(main, group)
    if "queue" in job.option:
        kueue.enqueue(main, job.option["queue"])
    main = patches.merged(main, patch.rest)
    warnings = storage.warnings + kueue.allow_fewer_nodes(main, shape)
    requests = [main, *owned]
    facts = {
        "name": name,
        "kind": kind_name,
        "python": planning.python_in_image(job),
        **planning.facts(job),
        "most_kills": shape.most_kills,
        **{key: job.option.get(key) for key in ("context", "namespace", "gang")},
    }
    text = _as_yaml(requests) if context.dry else ""
    output_dir = job.output_dir or storage.outputs
    return Plan(requests, output_dir, text, warnings, facts, digests=digests)


def _archive(job: Job, context: PlanContext, code: Bundle, kind: str, storage: _Storage) -> bytes:
    # Where the first pod's end is the job's, the pods that still run are deleted, logs and all.
    first_decides = kind == "job" or (kind == "pytorchjob" and job.nodes.min == job.nodes.max)
    platform_config = PlatformConfig(
        "kubernetes" if kind == "job" else "kubeflow",
        "",
        private="/paceline/job/private.json",
        verdict_file="/dev/termination-log",
        to_stdout=True,
        linger=2.0 * first_decides,
        keeps_dropped_nodes=True,
        copies_files=True,
        shares_outputs=storage.shares_outputs,
        backs_up=bool(job.output_dir),
        stored_revision=f"/paceline/job/{revision.FILE_NAME}",
    )
    if job.output_dir and not context.dry:  # every dry run has the same id
        ours = posixpath.join(storage.outputs, f".paceline-{context.run_id}")
        platform_config = platform_config._replace(
            counters=f"{ours}.json", shares_counters=True, log_copies=f"{ours}-logs"
        )
    config = planning.config_in_image(job, context, platform_config, storage.outputs)
    config = config._replace(allows_takeover=job.nodes.min < job.nodes.max)
    return planning.archive(code, context, config, {}, CODE_LIMIT)


class _Storage:
    def __init__(self, job: Job, context: PlanContext) -> None:
        self.volumes: list[Manifest] = []
        self.mounts: list[Manifest] = []
        self.warnings: list[str] = []
        self.outputs = f"{WORK}/outputs"
        self._claims: dict[str, str] = {}
        self.add("paceline-work", {"emptyDir": {}}, WORK)
        if all(mount.path != "/dev/shm" for mount in job.mount):
            self.add("paceline-shm", {"emptyDir": {"medium": "Memory"}}, "/dev/shm")
        for mount in job.mount:
            if f"{mount.path}/".startswith("/paceline/"):
                raise UsageError(
                    "Paceline uses the path /paceline itself.",
                    context.origins["mount"],
                    remedy="Use another path.",
                )
            self._mount(mount.source, mount.path, "Directory", context.origins["mount"])
        given = job.output_dir
        self.shares_outputs = given is not None
        if given is None:
            self.warnings.append(
                "the outputs are lost when their pod ends. To keep them, add --output-dir "
                "pvc://CLAIM"
            )
        elif any(f"{given}/".startswith(f"{mount.path}/") for mount in job.mount):
            self.outputs = given
        else:
            self.outputs = _OUTPUTS
            self._mount(given, _OUTPUTS, "DirectoryOrCreate", context.origins["output_dir"])
            if "://" not in given:
                self.shares_outputs = False
                self.warnings.append(f"outputs go to {given} on whichever machine a pod runs on")

    def add(self, name: str, volume: Manifest | None, path: str, **more: str) -> None:
        if volume:
            self.volumes.append({"name": name, **volume})
        self.mounts.append({"name": name, "mountPath": path, **more})

    def _mount(self, source: str, path: str, host_type: str, where: str) -> None:
        name = f"paceline-{len(self.mounts)}"
        claim, _, below = source.removeprefix("pvc://").partition("/")
        if source.startswith("/"):
            self.add(name, {"hostPath": {"path": source, "type": host_type}}, path)
        elif source.startswith("pvc://") and _NAME.fullmatch(claim):
            # A pod that lists one claim twice never starts.
            volume = {"persistentVolumeClaim": {"claimName": claim}}
            is_new = self._claims.setdefault(claim, name) == name
            more = {"subPath": below.strip("/")} if below.strip("/") else {}
            self.add(self._claims[claim], volume if is_new else None, path, **more)
        else:
            problem = f"got {quote(source)}."
            raise UsageError(
                problem, where, remedy="Give pvc://CLAIM[/FOLDER], or a node's absolute path."
            )


def _pod(job: Job, kind: JobKind, storage: _Storage, labels: dict[str, str]) -> Manifest:
    python = planning.python_in_image(job).replace("$", "$$")
    container: Manifest = {
        "name": kind.container,
        "image": job.image,
        "command": [python, "-I", "-c", _START],
        "volumeMounts": storage.mounts,
    }
    if job.nodes.min < job.nodes.max:  # so that a node that is dropped can be named
        machine = {"fieldRef": {"fieldPath": "spec.nodeName"}}
        container["env"] = [{"name": MACHINE_VARIABLE, "valueFrom": machine}]
    spec: Manifest = {
        "containers": [container],
        "volumes": storage.volumes,
        "terminationGracePeriodSeconds": math.ceil(job.grace) + 10,
    }
    limits, requests = {}, {}
    if job.gpus:
        is_resource = "/" in job.gpus.type
        limits[job.gpus.type if is_resource else "nvidia.com/gpu"] = str(job.gpus.amount)
        if job.gpus.type and not is_resource:
            spec["nodeSelector"] = {"nvidia.com/gpu.product": job.gpus.type}
    if job.memory:
        limits["memory"] = requests["memory"] = f"{job.memory}Mi"
    if job.cpus:  # a limit would throttle the data loaders
        requests["cpu"] = f"{job.cpus:g}"
    if resources := {k: v for k, v in {"requests": requests, "limits": limits}.items() if v}:
        container["resources"] = resources
    # A sidecar would keep the pod from ending, and stand between the ranks.
    metadata = {"labels": dict(labels), "annotations": {"sidecar.istio.io/inject": "false"}}
    return {"metadata": metadata, "spec": spec}


def _as_yaml(requests: list[Manifest]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version = (1, 1)  # as kubectl reads it, so that "no" is quoted
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump_all(json.loads(json.dumps(requests)), text)  # a copy with no shared parts to alias
    return re.sub(r"(?m)^(%YAML 1\.1|\.\.\.)\n", "", text.getvalue())
