"""The CreateTrainingJob request. botocore checks no maximum and no pattern, so we do."""

from __future__ import annotations

import math
import posixpath
import re
from dataclasses import replace

from paceline.agent.formats.agent_config import PlatformConfig
from paceline.agent.platforms import sagemaker
from paceline.agent.platforms.sagemaker import BASE, CHANNEL
from paceline.backends import cloud, planning
from paceline.backends.base import Plan, PlanContext, Request
from paceline.backends.known_settings import SETTINGS
from paceline.backends.sagemaker import patch
from paceline.job import values
from paceline.job.errors import UsageError, given_at, quote
from paceline.job.spec import Job

_ID = r"[0-9a-zA-Z-]{1,32}"
_DAY = 86400
_S3 = r"(?=.{1,1000}$)s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.*)?"


def _checked(value: str, pattern: str, remedy: str, where: str) -> str:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise UsageError(f"SageMaker does not take {quote(value)}.", where, remedy=f"{remedy}.")
    return value


def hyperparameters(job: Job, context: PlanContext) -> dict[str, str]:
    found = {key[3:]: value for key, value in job.option.items() if key.startswith("hp.")}
    where = context.origins.get("option", "")
    for name, value in found.items():
        _checked(name, ".{1,256}", "Keep a name to 256 characters", where)
        _checked(
            value,
            ".{0,2500}",
            "Keep it to a line of 2,500 characters, or make it an argument",
            where,
        )
    if len(found) > 100:
        raise UsageError(
            "SageMaker takes 100 hyperparameters at most.",
            where,
            remedy="Pass the rest as arguments of the script.",
        )
    return found


def with_arguments(job: Job, context: PlanContext) -> Job:
    """Hyperparameters reach the script as the training toolkit would pass them."""
    more = sagemaker.arguments(hyperparameters(job, context))
    return replace(job, command=(*job.command, *more))


def channels(job: Job, context: PlanContext) -> dict[str, tuple[str, str]]:
    """Each mount's source and path, under the last part of that path."""
    where = context.origins.get("mount", "")
    found = {posixpath.basename(mount.path): (mount.source, mount.path) for mount in job.mount}
    for name in found:
        _checked(name, rf"(?!{CHANNEL}$)[\w.-]{{1,64}}", "End the path in another name", where)
    if len(found) < len(job.mount) or len(found) > 19:
        raise UsageError("give 19 mounts at most, whose paths end in different names.", where)
    return found


def plan(job: Job, context: PlanContext) -> Plan:
    planning.check_options(job, context, SETTINGS["sagemaker"])
    planning.refuse(
        job,
        context,
        ("gpus", "cpus", "memory"),
        "On SageMaker, -o instance_type decides what each node has.",
    )
    cloud.require(job, {"role": "ARN", "instance_type": "ml.g5.12xlarge"})
    _refuse_the_impossible(job, context)
    job = with_arguments(job, context)
    name, where = planning.object_name(job, context), context.origins["option"]
    role = r"(?=.{20,2048}$)arn:aws[a-z-]*:iam::\d{12}:role/?[\w+=,.@/-]+"
    role = _checked(job.option["role"], role, "Give the role's whole ARN", where)
    region = job.option.get("region", "REGION")
    _checked(region, r"REGION|[a-z]{2,}(-[a-z]+)+-\d+", "Give a region, as in us-east-1", where)
    outputs = (job.output_dir or "").rstrip("/")
    if outputs:
        _checked(outputs, _S3, "Give s3://BUCKET/PREFIX", context.origins["output_dir"])
    account = role.split(":")[4]
    usual = f"sagemaker-{region.lower()}-{account}"
    bucket = job.option.get("bucket") or (outputs.split("/")[2] if outputs else usual)
    home = _checked(f"s3://{bucket}/paceline", _S3, "Give a bucket's plain name", where)
    outputs = outputs or home
    mounts = channels(job, context)
    sources = {CHANNEL: f"{home}/{name}/job/"}
    for channel, (source, _) in mounts.items():
        _checked(source, _S3, "Give s3://BUCKET/PREFIX", context.origins["mount"])
        sources[channel] = _prefix_for(source)
    python = _checked(planning.python_in_image(job), ".{1,256}", "Shorten it", "--python")
    request: Request = {
        "TrainingJobName": name,
        "RoleArn": role,
        "AlgorithmSpecification": {
            "TrainingImage": _checked(job.image or "", ".{1,255}", "Shorten it", "--image"),
            "TrainingInputMode": "File",
            "ContainerEntrypoint": [
                python,
                "-I",
                f"{BASE}/input/data/{CHANNEL}/job.pyz",
                "--apart",
            ],
        },
        "InputDataConfig": [_channel(*pair) for pair in sources.items()],
        "OutputDataConfig": {"S3OutputPath": outputs},
        # A folder that the user named is the same for a later job, which resumes from it.
        "CheckpointConfig": {
            "S3Uri": f"{outputs}{'' if job.output_dir else '/' + name}/checkpoints",
            "LocalPath": f"{BASE}/checkpoints",
        },
        **_machines(job, where),
    }
    # The variables travel with the config, since anyone who may describe the job reads a request.
    if given := hyperparameters(job, context):
        request["HyperParameters"] = given
    warnings: list[str] = []
    if file := job.option.get("patch"):
        request, warnings = patch.applied(request, file)
    platform_config = PlatformConfig(
        "sagemaker",
        "",
        counters=f"{BASE}/checkpoints/.paceline-{context.run_id}.json",
        shares_counters=True,
        copies_files=True,
        backs_up=True,
        verdict_file=f"{BASE}/output/failure",
        links={path: f"{BASE}/input/data/{channel}" for channel, (_, path) in mounts.items()},
    )
    config = cloud.config_for(job, context, platform_config, f"{BASE}/checkpoints")
    facts = {
        "name": name,
        "region": region,
        "bucket": bucket,
        "key": f"paceline/{name}/job/job.pyz",
        "account": account,
        "is_bucket_guessed": not (job.option.get("bucket") or job.output_dir),
        "kms_key": patch.value_at(request, "OutputDataConfig.KmsKeyId"),
        **planning.facts(job),
    }
    payload = cloud.archive(job, context, config)
    return Plan([request], outputs, warnings=warnings, facts=facts, payload=payload)


def _prefix_for(source: str) -> str:
    """SageMaker takes every key that begins so: for `data`, also those in `data-old/`."""
    key = source.removeprefix("s3://").partition("/")[2]
    may_be_a_file = bool(posixpath.splitext(key)[1])
    return source if may_be_a_file or source.endswith("/") else f"{source}/"


def _refuse_the_impossible(job: Job, context: PlanContext) -> None:
    if job.nodes.min < job.nodes.max:
        problem = "SageMaker ends a job that loses an instance."
        raise UsageError(problem, context.origins["nodes"], remedy="Give one number of nodes.")
    if job.grace > 120:
        raise UsageError(
            "SageMaker allows 120s at most.", context.origins["grace"], remedy="Give that or less."
        )
    if job.time and job.time > 28 * _DAY:
        raise UsageError(
            "SageMaker allows 28 days at most.",
            context.origins["time"],
            remedy="Give that or less.",
        )


def _channel(name: str, uri: str) -> Request:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _machines(job: Job, where: str) -> Request:
    option = job.option
    with given_at(where):
        volume = values.count(option.get("volume_size", 50), 1, 16384, " (GB) for volume_size")
        spot = values.switch(option.get("spot", False))
    kind = _checked(option["instance_type"], r"ml\.[\w-]+\.\w+", "Write it as ml.g5.xlarge", where)
    limit = min(math.ceil(job.time + cloud.START_UP), 28 * _DAY) if job.time else 5 * _DAY
    found: Request = {
        "ResourceConfig": {
            "InstanceType": kind,
            "InstanceCount": job.nodes.max,
            "VolumeSizeInGB": volume,
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": limit},
    }
    if spot:
        found["EnableManagedSpotTraining"] = True
        found["StoppingCondition"]["MaxWaitTimeInSeconds"] = min(limit + _DAY, 30 * _DAY)
    if option.keys() & {"subnets", "security_groups"}:
        remedy = "Give both subnets (16 at most) and security_groups (5), with commas"
        lists = {"Subnets": ("subnets", 15), "SecurityGroupIds": ("security_groups", 4)}
        found["VpcConfig"] = {
            key: _checked(option.get(name, ""), rf"{_ID}(,{_ID}){{0,{more}}}", remedy, where).split(
                ","
            )
            for key, (name, more) in lists.items()
        }
    return found
