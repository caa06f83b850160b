"""The orders for each agent of a local run."""

from __future__ import annotations

import hashlib
import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from paceline.agent import devices, network
from paceline.agent.orders import Orders
from paceline.backends import local_checks
from paceline.backends.base import Context, Placement
from paceline.job import detection
from paceline.job.errors import UsageError

if TYPE_CHECKING:
    from paceline.job.spec import Job

_MOST_LOCAL_NODES = 64


def plan(job: Job, context: Context, folder: Path) -> list[Orders]:
    origins = context.origins
    python = None if job.no_python else local_checks.choose_python(job, origins.get("python", ""))
    choice = detection.settle(job, {**os.environ, **job.env})
    local_checks.check_command(job, python, origins)
    local_checks.check_framework(job, python, choice, context.placement is not None)
    for name in job.secret:
        if name not in os.environ:
            problem = f"{name} is not set. Export it in the shell that runs paceline."
            raise UsageError(problem, origins["secret"])
    port = network.free_port() if job.nodes.max > 1 else 0
    place = context.placement or Placement(context.run_id, "127.0.0.1", port, True, 0)
    first = Orders(
        run_id=context.run_id,
        **place._asdict(),
        name=socket.gethostname(),
        min_nodes=job.nodes.min,
        max_nodes=job.nodes.max,
        independent=context.placement is not None,
        command=list(job.command),
        python=python,
        procs=None if job.procs == "auto" else job.procs,
        framework=choice.framework,
        framework_reason=choice.reason,
        env={**choice.variables, **job.env},
        secrets=list(job.secret),
        setup=job.setup,
        cold=job.cold,
        max_restarts=job.max_restarts,
        grace=job.grace,
        time_limit=job.time,
        hang_timeout=job.hang_timeout,
        node_timeout=job.node_timeout,
        join_timeout=job.join_timeout,
        output_dir=_output_dir(job, context, folder),
        cache_dir=str(_cache_dir()),
        log=str(folder / "node-0"),
        columns=context.columns,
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
            log=str(folder / f"node-{slot}"),
        )
        for slot, share in enumerate(_divide_devices(job, origins["nodes"]))
    ]


def _check_size(job: Job, context: Context) -> None:
    if job.nodes.max > _MOST_LOCAL_NODES:
        problem = (
            f"one machine runs {_MOST_LOCAL_NODES} nodes at most. Use `paceline node` on more."
        )
        raise UsageError(problem, context.origins["nodes"])
    if job.procs != "auto" and job.show_ranks and min(job.show_ranks) >= job.procs * job.nodes.max:
        problem = f"the last rank is {job.procs * job.nodes.max - 1}. Name one that exists."
        raise UsageError(problem, context.origins["show_ranks"])


def _divide_devices(job: Job, where: str) -> list[dict[str, str]]:
    found, nodes = devices.visible({**os.environ, **job.env}), job.nodes.max
    if not found.ids:
        return [{}] * nodes
    if len(found.ids) < nodes:
        raise UsageError(
            f"{nodes} local nodes cannot divide {len(found.ids)} GPUs ({found.source}). Use fewer "
            f"nodes, or the CPU with --env {found.variable}=",
            where,
        )
    bounds = [len(found.ids) * slot // nodes for slot in range(nodes + 1)]
    return [{found.variable: ",".join(found.ids[bounds[n] : bounds[n + 1]])} for n in range(nodes)]


def _cache_dir() -> Path:
    home = os.environ.get("PACELINE_HOME")
    cache = Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("paceline")
    return cache.absolute() / "warm"


def _output_dir(job: Job, context: Context, folder: Path) -> str:
    place, where = context.placement, context.origins.get("output_dir", "")
    if job.output_dir is None and place and job.nodes.max > 1:
        # Each node has a run of its own, but all of them, and a replacement, need one folder.
        digest = hashlib.sha256(ascii((place.job, place.port, job.command)).encode()).hexdigest()
        name = re.sub(r"[^\w-]", "_", place.job, flags=re.ASCII)[:40]
        return str(folder.parent.parent / "outputs" / f"{name}-{digest[:8]}")
    if job.output_dir is None:
        return str(folder / "outputs")
    if "://" in job.output_dir:
        raise UsageError("a local run writes to a folder. Give its path.", where)
    path = Path(os.path.abspath(os.path.expanduser(job.output_dir)))
    nearest = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{nearest} is no folder that you can write to. Name another.", where)
    return str(path)
