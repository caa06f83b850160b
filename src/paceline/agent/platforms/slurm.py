"""A task of a Slurm step."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping

from . import MisplacedError, NodeLocation

COORDINATOR = "PACELINE_COORDINATOR"
"""Set by our own batch script: `HOST:PORT`, where no host means the step's first."""

_BATCH_AND_INTERACTIVE = 0xFFFFFFF0  # step ids from here up are no srun's


def in_a_step(env: Mapping[str, str]) -> bool:
    step = env.get("SLURM_STEP_ID", "")
    return step.isdigit() and int(step) < _BATCH_AND_INTERACTIVE and "SLURM_STEP_NODELIST" in env


def locate(env: Mapping[str, str]) -> NodeLocation | None:
    if not in_a_step(env):
        return None
    rank, nodes = int(env["SLURM_NODEID"]), env["SLURM_STEP_NUM_NODES"]
    if COORDINATOR in env:
        host, _, port = env[COORDINATOR].rpartition(":")
        life = int(env.get("SLURM_RESTART_COUNT", 0))
        host = host or _first_host(env["SLURM_STEP_NODELIST"])
        return NodeLocation(host, int(port), rank, life=life)
    if env["SLURM_STEP_NUM_TASKS"] != nodes:
        raise MisplacedError(
            "this step has several tasks on a node, and each would start all of its workers. "
            "Use srun --ntasks-per-node=1, with --procs for the workers"
        )
    # All nodes must agree on it with no word between them. It lies below our other ports.
    own = 10_000 + (int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"])) % 10_000
    return NodeLocation(_first_host(env["SLURM_STEP_NODELIST"]), own, rank, nodes)


def _first_host(hosts: str) -> str:
    try:
        done = subprocess.run(["scontrol", "show", "hostnames", hosts], capture_output=True)
        return os.fsdecode(done.stdout.split()[0])
    except (OSError, IndexError):  # a container has no scontrol: rack[2-3]-n[07,09],x is rack2-n07
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
