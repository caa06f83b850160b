"""The bodies of CreateJob and of each CreateJobRun."""

from __future__ import annotations

import io
import math
import posixpath
import re
import zipfile

from paceline.agent.formats.agent_config import PlatformConfig
from paceline.agent.platforms.oci import FIRST_NODE
from paceline.backends import cloud, planning
from paceline.backends.base import Plan, PlanContext, Request
from paceline.backends.known_settings import SETTINGS
from paceline.backends.oci import patches
from paceline.backends.oci.client import SIGN_IN, supports_multi_node
from paceline.job import values
from paceline.job.errors import UsageError, given_at, quote, suggest
from paceline.job.spec import Job

ARTIFACT = "paceline.zip"

_REQUIRED = {"project": "OCID", "compartment": "OCID", "log_group": "OCID", "shape": "VM.GPU.A10.2"}
_MODES = ("auto", "multi-node", "classic")
_OUTPUTS = "/mnt/paceline-outputs"
# Where a container finds its artifact, and whether unpacked, is not documented.
_START = f"""\
import os, sys, tempfile, zipfile
work = tempfile.mkdtemp(prefix="paceline-")
for home in (".", os.path.expanduser("~"), "/home/datascience"):
    if os.path.exists(home + "/{ARTIFACT}"):
        zipfile.ZipFile(home + "/{ARTIFACT}").extractall(work)
    for root in (work, home + "/decompressed_artifact", home):
        if os.path.exists(root + "/paceline/job.pyz"):
            os.execv(sys.executable, [sys.executable, "-I", root + "/paceline/job.pyz", "--apart"])
sys.exit("paceline: the job's artifact is not in /home/datascience")
"""


def plan(job: Job, context: PlanContext) -> Plan:
    planning.check_options(job, context, SETTINGS["oci"])
    planning.refuse(job, context, ["gpus"], "On OCI, -o shape decides what each node has.")
    cloud.require(job, _REQUIRED)
    option, where = job.option, context.origins["option"]
    for key in option.keys() & {"project", "compartment", "log_group", "log", "subnet"}:
        if not re.fullmatch(r"ocid1\.[\w.-]{1,249}", option[key], re.ASCII):
            raise UsageError(
                f"{key} is {quote(option[key])}.", where, remedy="Give its OCID: ocid1...."
            )
    name, (least, most) = planning.object_name(job, context), job.nodes
    multi_node = _is_multi_node(job, where)
    place = {"projectId": option["project"], "compartmentId": option["compartment"]}
    logs = {"enableLogging": True, "enableAutoLogCreation": "log" not in option}
    logs_in = {"logGroupId": option["log_group"]} | (
        {"logId": option["log"]} if "log" in option else {}
    )
    body: Request = {**place, "displayName": name, "jobLogConfigurationDetails": logs | logs_in}
    mounts, outputs = _mounts(job, context)
    if mounts:
        body["jobStorageMountConfigurationDetailsList"] = mounts
    blocks = _blocks(job, context, multi_node)
    if multi_node:
        network = {"jobNetworkType": "DEFAULT_NETWORK"}
        if "subnet" in option:
            network = {"jobNetworkType": "CUSTOM_NETWORK", "subnetId": option["subnet"]}
        group = {"name": "node-group", "replicas": most, "minimumSuccessReplicas": least}
        body["jobNodeConfigurationDetails"] = {
            "jobNodeType": "MULTI_NODE",
            "startupOrder": "IN_PARALLEL",
            "jobNetworkConfiguration": network,
            "jobNodeGroupConfigurationDetailsList": [group | blocks],
        }
    else:
        body |= blocks
    if "patch" in option:
        body = patches.applied(body, option["patch"], context.dry)
    # A policy that demands tags holds for a run too.
    tags: Request = {key: body[key] for key in ("freeformTags", "definedTags") if key in body}
    runs: list[Request] = [{**place, **tags, "displayName": name, "jobId": "<JOB_ID>"}]
    if most > 1 and not multi_node:
        runs = [_classic_run(runs[0], body, rank) for rank in range(most)]
    platform_config = PlatformConfig("oci", "", announces=len(runs) > 1, copies_files=True)
    if job.output_dir:
        platform_config = platform_config._replace(shares_outputs=True, backs_up=True)
    config = cloud.config_for(job, context, platform_config, outputs)
    archive, artifact = cloud.archive(job, context, config), io.BytesIO()
    with zipfile.ZipFile(artifact, "w") as file:  # Oracle asks for one root folder
        file.writestr("paceline/job.pyz", archive)
    facts = {"name": name, "compartment": option["compartment"], **planning.facts(job)}
    facts |= {"sign_in": {key: option[key] for key in SIGN_IN if key in option}}
    facts |= {"multi_node": multi_node, "join_timeout": job.join_timeout}
    facts["has_secrets"] = bool(job.secret) or _has_a_dotenv(archive)
    warnings = [
        "the outputs are lost when their node ends. To keep them, add --output-dir "
        "oci://BUCKET@NAMESPACE/PREFIX"
    ]
    warnings *= job.output_dir is None
    delay = ""
    if len(runs) > 1:
        delay = "in classic mode, this command waits for the first node, and then starts the others"
    outputs, payload = job.output_dir or outputs, artifact.getvalue()
    return Plan(
        [body, *runs], outputs, warnings=warnings, facts=facts, payload=payload, delay=delay
    )


def _has_a_dotenv(archive: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        return any(name.endswith((".env", ".env.local")) for name in file.namelist())


def _is_multi_node(job: Job, where: str) -> bool:
    mode = job.option.get("mode", "auto")
    if mode not in _MODES:
        raise UsageError(
            f"{quote(mode)} is not one of OCI's modes.",
            where,
            remedy=suggest(mode, _MODES, "modes"),
        )
    several = job.nodes.max > 1
    multi_node = mode == "multi-node" or (mode == "auto" and several and supports_multi_node())
    if several and not multi_node and "subnet" not in job.option:
        problem = "in classic mode, several nodes need a subnet in which to reach each other."
        raise UsageError(problem, where, remedy="Add -o subnet=OCID.")
    return multi_node


def _classic_run(run: Request, job: Request, rank: int) -> Request:
    """It repeats the job's variables, in case that an override replaces them."""
    own = {"NODE_RANK": str(rank)} | ({FIRST_NODE: "<FIRST_NODE_ADDRESS>"} if rank else {})
    configuration = job["jobConfigurationDetails"]
    override = configuration | {"environmentVariables": configuration["environmentVariables"] | own}
    name = f"{run['displayName']}-{rank}"
    return run | {"displayName": name, "jobConfigurationOverrideDetails": override}


def _blocks(job: Job, context: PlanContext, multi_node: bool) -> Request:
    option, python = job.option, planning.python_in_image(job)
    # The user's own travel with the config, since anyone who may describe the job reads these.
    variables = {"NODE_COUNT": str(job.nodes.max), "JOB_RUN_ENTRYPOINT": "paceline/job.pyz"}
    configuration: Request = {"jobType": "DEFAULT", "environmentVariables": variables}
    if job.time:
        minutes = math.ceil((job.time + cloud.START_UP) / 60)
        configuration["maximumRuntimeInMinutes"] = minutes
    with given_at(context.origins["option"]):
        volume = values.count(option.get("volume_size", 50), 50, 10240, " (GB) for volume_size")
    kind = "MULTI_NODE" if multi_node else "STANDALONE" if "subnet" in option else "ME_STANDALONE"
    machine: Request = {"jobInfrastructureType": kind, "shapeName": option["shape"]}
    machine["blockStorageSizeInGBs"] = volume
    if kind == "STANDALONE":
        machine["subnetId"] = option["subnet"]
    if not option["shape"].endswith("Flex"):
        planning.refuse(job, context, ("cpus", "memory"), "Only a Flex shape takes it.")
    elif job.cpus and job.memory:
        machine["jobShapeConfigDetails"] = {"ocpus": job.cpus, "memoryInGBs": job.memory / 1024}
    else:
        raise UsageError("a Flex shape has no size of its own.", remedy="Add --cpus and --memory.")
    if len(python.encode()) + len(_START) > 2000:
        raise UsageError(
            "the path is too long for OCI.", context.origins["python"], remedy="Shorten it."
        )
    container = {"jobEnvironmentType": "OCIR_CONTAINER", "image": job.image}
    start = {"entrypoint": [python], "cmd": ["-I", "-c", _START]}
    return {
        "jobConfigurationDetails": configuration,
        "jobInfrastructureConfigurationDetails": machine,
        "jobEnvironmentConfigurationDetails": container | start,
    }


def _mounts(job: Job, context: PlanContext) -> tuple[list[Request], str]:
    """Also the workers' output folder."""
    mounts = [_mount(*mount, context.origins["mount"]) for mount in job.mount]
    outputs = job.output_dir or "outputs"
    if job.output_dir and not any(f"{outputs}/".startswith(f"{m.path}/") for m in job.mount):
        mounts.append(_mount(outputs, _OUTPUTS, context.origins["output_dir"]))
        outputs = _OUTPUTS
    if len(mounts) > 5:
        raise UsageError(
            "OCI takes 5 mounts, --output-dir included.", "--mount", remedy="Use fewer mounts."
        )
    return mounts, outputs


def _mount(source: str, path: str, where: str) -> Request:
    folder, name = posixpath.split(path)
    place = {"destinationPath": folder, "destinationDirectoryName": name}
    if found := re.fullmatch(r"oci://([\w.-]+)@([\w.-]+)(?:/(.*))?", source):
        bucket = {"storageType": "OBJECT_STORAGE", "bucket": found[1], "namespace": found[2]}
        prefix = (found[3] or "").strip("/")
        return bucket | place | ({"prefix": f"{prefix}/"} if prefix else {})
    if found := re.fullmatch(r"fss://(ocid1\.[\w.-]+)/(ocid1\.[\w.-]+)", source):
        return {
            "storageType": "FILE_STORAGE",
            "mountTargetId": found[1],
            "exportId": found[2],
        } | place
    forms = "oci://BUCKET@NAMESPACE/PREFIX, or fss://MOUNT_TARGET_OCID/EXPORT_OCID"
    raise UsageError(f"got {quote(source)}.", where, remedy=f"Give {forms}.")
