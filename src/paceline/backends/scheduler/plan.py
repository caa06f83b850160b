"""Turns a job into the agents' config and the scheduler's request."""

from __future__ import annotations

import json
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paceline.agent.formats.agent_config import PlatformConfig
from paceline.backends import local_checks, planning, revising
from paceline.backends.base import Context, Plan
from paceline.backends.scheduler import faults
from paceline.backends.scheduler.interface import Scheduler, Submission
from paceline.job import detection
from paceline.job.errors import UsageError

if TYPE_CHECKING:
    from paceline.job.spec import Job

_CONFIG = "orders.json"
_RESOURCES = ("gpus", "cpus", "memory", "image", "mount")
_GRANTABLE = ("gpus", "cpus", "memory")
_TIME_MARGIN = 120.0  # the agents' clock starts later than the scheduler's


class Payload(NamedTuple):
    code: revising.ForSharedDisk
    files: dict[str, str]
    """The agents' config, their file of commands, and their token and secrets."""
    secrets: tuple[str, ...]


def plan(scheduler: Scheduler, job: Job, context: Context, folder: Path, log_file: Path) -> Plan:
    planning.check_options(job, context, scheduler.settings)
    granted = set(scheduler.resources).intersection(_GRANTABLE)
    refused = [name for name in _RESOURCES if name not in granted]
    planning.refuse(job, context, refused, "Leave the option out, or choose another back end.")
    code = planning.gather(job, context)
    python = local_checks.choose_python(job, context.origins.get("python", ""))
    workers_python = None if job.no_python else python
    if job.code is None:
        local_checks.check_command(job, workers_python, context.origins)
    choice = detection.settle(job, {**os.environ, **job.env})
    platform_config = PlatformConfig(
        "shared_disk",
        code.workdir or os.getcwd(),
        shares_counters=True,
        abandons=True,
    )
    config = planning.config_for(job, context, choice, workers_python)._replace(
        platform_config=platform_config,
        allows_takeover=job.nodes.min < job.nodes.max,
        command=code.command,
        cache_dir=planning.cache_dir(),
    )
    if job.output_dir:
        output_dir = planning.writable_folder(job.output_dir, context.origins["output_dir"])
        config = config._replace(output_dir=output_dir)
    if not os.path.exists(python):
        python = sys.executable  # --setup will make the workers' own
    agent = [python, "-I", "-S", "-X", "utf8", str(folder / "paceline/agent/boot.py"), "agent"]
    submission = _submission(job, context, [*agent, str(folder / _CONFIG)], log_file)
    files = {
        platform_config.control: "",  # NFS would remember for a while that it was absent
        _CONFIG: json.dumps(config.to_json()),
        platform_config.private: planning.private_file(job, context),
    }
    try:
        request = scheduler.plan(submission)
    except faults.OF_A_CALL as error:
        problem = f"{job.on} could not plan the job: {faults.describe(error)}."
        raise UsageError(problem, remedy="Check the scheduler.") from None
    return Plan(
        requests=[request],
        output_dir=str(folder / config.output_dir),
        facts=planning.facts(job) | revising.inherited(code, context, folder),
        payload=Payload(revising.ForSharedDisk(code), files, job.secret),
        digests=None if context.dry else code.digests(),
    )


def _submission(job: Job, context: Context, command: list[str], log_file: Path) -> Submission:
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
