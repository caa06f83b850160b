"""Turns a job into the agents' config and the scheduler's request."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import NamedTuple

from paceline.agent.formats.agent_config import PlatformConfig
from paceline.backends import planning, shared_disk
from paceline.backends.base import Plan, PlanContext
from paceline.backends.run_folder import RunFolder
from paceline.backends.scheduler import faults
from paceline.backends.scheduler.interface import Scheduler, Submission
from paceline.job.bundle import Bundle
from paceline.job.errors import UsageError
from paceline.job.spec import Job

_RESOURCES = ("gpus", "cpus", "memory", "image", "mount")
_GRANTABLE = ("gpus", "cpus", "memory")
_TIME_MARGIN = 120.0  # the agents' clock starts later than the scheduler's


class Payload(NamedTuple):
    code: Bundle
    files: dict[Path, str]
    """The agents' config, their file of commands, and their token and secrets."""
    secrets: tuple[str, ...]


def plan(scheduler: Scheduler, job: Job, context: PlanContext, folder: RunFolder) -> Plan:
    planning.check_options(job, context, scheduler.settings)
    granted = set(scheduler.resources).intersection(_GRANTABLE)
    refused = [name for name in _RESOURCES if name not in granted]
    planning.refuse(job, context, refused, "Leave the option out, or choose another back end.")
    platform = PlatformConfig("shared_disk", "", abandons=True, expects_probes=True)
    shared = shared_disk.plan(job, context, folder, platform, job.nodes.min < job.nodes.max)
    command = [*shared.agent, str(folder.orders)]
    submission = _submission(job, context, command, folder.scheduler_output)
    files = {
        folder.control: "",  # NFS would remember for a while that it was absent
        folder.orders: json.dumps(shared.config.to_json()),
        folder.private: planning.private_file(job, context),
    }
    try:
        request = scheduler.plan(submission)
    except faults.OF_A_CALL as error:
        problem = f"{job.on} could not plan the job: {faults.describe(error)}."
        raise UsageError(problem, remedy="Check the scheduler.") from None
    return Plan(
        requests=[request],
        output_dir=shared.output_dir,
        facts=shared.facts,
        payload=Payload(shared.code, files, job.secret),
        digests=None if context.dry else shared.code.digests(),
    )


def _submission(job: Job, context: PlanContext, command: list[str], log_file: Path) -> Submission:
    return Submission(
        name=planning.object_name(job, context),
        command=command,
        nodes=job.nodes.max,
        log_file=str(log_file),
        settings=dict(job.option),
        min_nodes=job.nodes.min if job.nodes.min < job.nodes.max else None,
        procs=None if job.procs == "auto" else job.procs,
        grace=math.ceil(job.grace),
        gpus=job.gpus.amount if job.gpus else None,
        gpu_type=job.gpus.type if job.gpus and job.gpus.type else None,
        cpus=job.cpus,
        memory_mib=job.memory,
        time_limit=math.ceil(job.time + job.grace + _TIME_MARGIN) if job.time else None,
    )
