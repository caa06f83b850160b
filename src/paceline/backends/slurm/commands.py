"""Slurm's command-line clients."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Collection

from paceline.backends.remote import UnreachableError
from paceline.job.errors import UsageError

_TIMEOUT = 120
# Inside an allocation these describe that job, and sbatch and srun would take them for wishes.
# The last two would filter our queries.
_INHERITED = ("SLURM_", "SRUN_", "PMI_", "PMIX_", "PACELINE_TOKEN", "SQUEUE_", "SCANCEL_")
_OF_THE_ALLOCATION = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE")


class RefusedError(UnreachableError):
    """The client ran and failed. Its text is Slurm's own."""


def run(*command: str, input: str = "", without: Collection[str] = ()) -> str:
    inside = "SLURM_JOB_ID" in os.environ
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT
        or not (
            name in without
            or name.startswith(_INHERITED)
            or (inside and _OF_THE_ALLOCATION.fullmatch(name))
        )
    }
    try:
        done = subprocess.run(
            command,
            env=env,
            input=input.encode(errors="surrogateescape"),
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except FileNotFoundError:
        raise UnreachableError(
            f"there is no {command[0]}.", remedy="Run this on a login node."
        ) from None
    except subprocess.TimeoutExpired:
        raise UnreachableError(f"{command[0]} gave no answer in {_TIMEOUT}s.") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        said = "; ".join(re.sub(r"^\w+: (error: )?", "", line) for line in lines[:4])
        raise RefusedError(f"{command[0]} said: {said or f'exit {done.returncode}'}.")
    return done.stdout.decode(errors="replace")


def container_runtime(where: str) -> str:
    if "--container-image" in run("srun", "--help"):
        return "pyxis"
    if found := next(filter(shutil.which, ("apptainer", "singularity")), None):
        return found
    raise UsageError(
        "this cluster shows neither Pyxis nor Apptainer.",
        where,
        remedy="Drop it, or if only the compute nodes have one, name it with -o "
        "container=apptainer.",
    )
