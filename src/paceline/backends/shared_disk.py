"""The plan for nodes that read the agent and the code from the run's folder."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from paceline.agent.formats.agent_config import BOOT, AgentConfig, PlatformConfig
from paceline.backends import local_checks, planning, revising
from paceline.backends.base import PlanContext
from paceline.backends.run_folder import RunFolder
from paceline.job import detection
from paceline.job.bundle import Bundle
from paceline.job.spec import Job


class SharedDiskPlan(NamedTuple):
    config: AgentConfig
    agent: list[str]
    """The command that starts it, less the path of the config."""
    code: Bundle
    output_dir: str
    facts: dict[str, Any]


def plan(
    job: Job,
    context: PlanContext,
    folder: RunFolder,
    platform: PlatformConfig,
    allows_takeover: bool,
    runs_in_place: bool = False,
) -> SharedDiskPlan:
    """`runs_in_place`: from the user's own files, and not from their copies."""
    code, python = planning.gather(job, context), planning.python_in_image(job)
    if not job.image:
        python = local_checks.choose_python(job, context.origins.get("python", ""))
    workers_python = None if job.no_python else python
    if not job.image and job.code is None:
        local_checks.check_command(job, workers_python, context.origins)
    choice = detection.settle(job, {**os.environ, **job.env})
    workdir = None if runs_in_place else code.workdir
    config = planning.config_for(job, context, choice, workers_python)._replace(
        platform_config=platform._replace(workdir=workdir or os.getcwd(), shares_counters=True),
        allows_takeover=allows_takeover,
        command=list(job.command) if runs_in_place else code.command,
        cache_dir=planning.cache_dir(),
    )
    if job.output_dir:
        output_dir = planning.writable_folder(job.output_dir, context.origins["output_dir"])
        config = config._replace(output_dir=output_dir)
    if not (job.image or os.path.exists(python)):
        python = sys.executable  # --setup will make the workers' own
    boot = BOOT if runs_in_place else str(folder.boot)
    return SharedDiskPlan(
        config,
        [python, "-I", "-S", "-X", "utf8", boot, "agent"],
        code,
        str(folder.path / config.output_dir),
        planning.facts(job) | revising.inherited(code, context, folder),
    )
