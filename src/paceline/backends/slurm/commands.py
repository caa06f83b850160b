"""Slurm's command-line clients."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from paceline.backends import retrying
from paceline.backends.remote import UnreachableError
from paceline.job.errors import UsageError

_T = TypeVar("_T")

BRIEF, PATIENT = (0.5, 1.0), (0.5, 1.0, 2.0, 4.0, 8.0)
"""The pauses between tries: of a query, which will be made again, and of a change."""
_LAST_TRY = 90  # seconds after the first, since a client may itself wait for a minute
_TIMEOUT = 150  # while the queue is full, sbatch itself tries again for 120 s
# From Slurm's src/common/slurm_errno.c. After the second kind, the request may have been served.
_TURNED_AWAY = re.compile(
    r"connect failure|in standby mode|Rate limit exceeded|try again later|temporarily unavailable"
)
_UNANSWERED = re.compile(
    r"timed out|Unable to contact|Zero Bytes|Connection reset|Communication \w+ failure"
)
# Inside an allocation these describe that job, and sbatch and srun would take them for wishes.
# The last two would filter our queries.
_INHERITED = ("SLURM_", "SRUN_", "PMI_", "PMIX_", "PACELINE_TOKEN", "SQUEUE_", "SCANCEL_")
_OF_THE_ALLOCATION = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE")


class SlurmRefusedError(UnreachableError):
    """The client ran and failed. Its text is Slurm's own."""


class BusyError(UnreachableError):
    """slurmctld is overloaded or restarting, so another try may work."""

    def __init__(self, problem: str, may_have_arrived: bool) -> None:
        super().__init__(problem)
        self.may_have_arrived = may_have_arrived


def on(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def ours(name: str) -> list[str]:
    """Selects a run's job. Its name is unique, while a job's number can be given out again."""
    return [f"--name={name}", f"--user={os.getuid()}"]


def with_retries(call: Callable[[], _T], pauses: Sequence[float]) -> _T:
    return retrying.call(call, pauses, lambda error: isinstance(error, BusyError), _LAST_TRY)


def run(
    *command: str, input: str = "", without: Collection[str] = (), pauses: Sequence[float] = BRIEF
) -> str:
    """For a command that does no harm if it is carried out twice."""
    return with_retries(lambda: run_once(*command, input=input, without=without), pauses)


def run_once(*command: str, input: str = "", without: Collection[str] = ()) -> str:
    inside = "SLURM_JOB_ID" in os.environ
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in without
        and (name in _KEPT or not name.startswith(_INHERITED))
        and not (inside and _OF_THE_ALLOCATION.fullmatch(name))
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
        raise BusyError(f"{command[0]} gave no answer in {_TIMEOUT}s.", True) from None
    if done.returncode:
        raise _error_of(command[0], done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace")


def _error_of(program: str, status: int, stderr: str) -> UnreachableError:
    # The last lines, since a site's submit filter may print pages of advice before the reason.
    lines = stderr.strip().splitlines()[-4:]
    said = "; ".join(re.sub(r"^\w+: (error: )?", "", line) for line in lines)
    problem = f"{program} said: {said or f'exit {status}'}."
    if lines and _TURNED_AWAY.search(lines[-1]):
        return BusyError(problem, may_have_arrived=False)
    if _UNANSWERED.search(said):
        return BusyError(problem, may_have_arrived=True)
    return SlurmRefusedError(problem)


def container_runtime(where: str) -> str:
    if "--container-image" in run("srun", "--help"):
        return "pyxis"
    if found := next(filter(shutil.which, ("apptainer", "singularity")), None):
        return found
    raise UsageError(
        "this login node has neither Pyxis nor Apptainer.",
        where,
        remedy="Drop it, or if only the compute nodes have one, name it with -o "
        "container=apptainer.",
    )
