"""The config for each agent of a local run."""

from __future__ import annotations

import hashlib
import os
import re
import socket

from paceline.agent.formats.agent_config import AgentConfig
from paceline.agent.system import devices, network
from paceline.backends import local_checks, planning
from paceline.backends.base import Placement, PlanContext
from paceline.backends.run_folder import RunFolder
from paceline.job import detection
from paceline.job.errors import UsageError
from paceline.job.spec import Job

_MOST_LOCAL_NODES = 64


def plan(job: Job, context: PlanContext, folder: RunFolder) -> list[AgentConfig]:
    origins = context.origins
    planning.check_options(job, context, ())
    remedy = "Choose another back end with --on, or keep such options in a target."
    planning.refuse(job, context, ("image", "gpus", "cpus", "memory", "mount"), remedy)
    python = None if job.no_python else local_checks.choose_python(job, origins.get("python", ""))
    choice = detection.settle(job, {**os.environ, **job.env})
    local_checks.check_command(job, python, origins)
    local_checks.check_framework(job, python, choice, context.placement is not None)
    port = network.free_port() if job.nodes.max > 1 else 0
    place = context.placement or Placement(context.run_id, "127.0.0.1", port, True, 0)
    first = planning.config_for(job, context, choice, python)._replace(
        **place.config_fields(),
        name=socket.gethostname(),
        independent=context.placement is not None,
        output_dir=_output_dir(job, context, folder),
        cache_dir=planning.cache_dir(),
        log=str(folder.node(0)),
        columns=context.columns,
        held=context.held,
        # A Flyte task's outputs must come from its first pod.
        allows_takeover=not (context.placement and context.attachment),
    )
    if first.independent:
        return [first]
    _check_size(job, context)
    if job.nodes.max == 1:
        return [first]
    # Together the nodes are several workers on one machine, each of which would take all cores.
    threads = {} if "OMP_NUM_THREADS" in os.environ else {"OMP_NUM_THREADS": "1"}
    return [
        first._replace(
            name=f"local-{slot}",
            coordinates=slot == 0,
            node_rank=slot,
            env={**threads, **first.env, **share},
            log=str(folder.node(slot)),
        )
        for slot, share in enumerate(_divide_devices(job, origins["nodes"]))
    ]


def _check_size(job: Job, context: PlanContext) -> None:
    if job.nodes.max > _MOST_LOCAL_NODES:
        problem = f"one machine runs {_MOST_LOCAL_NODES} nodes at most."
        raise UsageError(
            problem, context.origins["nodes"], remedy="For more nodes, use more machines."
        )


def _divide_devices(job: Job, where: str) -> list[dict[str, str]]:
    found, nodes = devices.assumed({**os.environ, **job.env}), job.nodes.max
    if not found.ids:
        return [{}] * nodes
    if len(found.ids) < nodes:
        raise UsageError(
            f"{nodes} local nodes cannot divide {len(found.ids)} GPUs ({found.source}).",
            where,
            remedy=f"Use fewer nodes, or the CPU with --env {found.variable}=",
        )
    bounds = [len(found.ids) * slot // nodes for slot in range(nodes + 1)]
    return [{found.variable: ",".join(found.ids[bounds[n] : bounds[n + 1]])} for n in range(nodes)]


def _output_dir(job: Job, context: PlanContext, folder: RunFolder) -> str:
    place, where = context.placement, context.origins.get("output_dir", "")
    if job.output_dir is None and place and job.nodes.max > 1:
        # Each node has a run of its own, but all of them, and a replacement, need one folder.
        line = (place.job, place.port, job.command, os.getcwd())
        digest = hashlib.sha256(ascii(line).encode()).hexdigest()
        name = re.sub(r"[^\w-]", "_", place.job, flags=re.ASCII)[:40]
        return str(folder.shared_outputs / f"{name}-{digest[:8]}")
    if job.output_dir is None:
        return str(folder.outputs)
    return planning.writable_folder(job.output_dir, where)
