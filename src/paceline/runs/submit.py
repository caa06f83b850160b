"""Turns a job into a run."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from paceline import backends
from paceline._version import __version__
from paceline.backends.base import LeftBehindError, Plan, PlanContext
from paceline.backends.run_folder import RunFolder
from paceline.job.errors import UsageError
from paceline.job.files import write_json
from paceline.job.secrets import mask_for, record_of
from paceline.job.spec import Job
from paceline.runs import store, unsent
from paceline.runs.run import FORMAT, Run

_FULL = (errno.ENOSPC, errno.EDQUOT)


def plan(job: Job, context: PlanContext) -> Plan:
    return _plan_in(RunFolder(store.runs_folder() / context.run_id), job, context)


def _plan_in(folder: RunFolder, job: Job, context: PlanContext) -> Plan:
    planned = backends.open_backend(job.on, folder).plan(job, context)
    return planned._replace(warnings=[*planned.warnings, *unsent.warnings(job)])


def submit(job: Job, context: PlanContext, warn: Callable[[str], None]) -> Run:
    home = store.runs_folder()
    backend = backends.open_backend(job.on, RunFolder(home / context.run_id))
    job = backend.resolve_defaults(job, context)
    try:
        return _submit_in(home, job, context, warn)
    except OSError as error:
        problem = f"cannot write to {error.filename or home}: {error.strerror}"
        if job.output_dir and not Path(error.filename or home).is_relative_to(home.parent):
            raise UsageError(f"{problem}. Name another.", context.origins["output_dir"]) from None
        if error.errno not in _FULL or not backend.is_local:
            raise UsageError(f"{problem}. Set PACELINE_HOME to a folder of yours.") from None
    for place in (None, "/dev/shm"):
        try:
            elsewhere = tempfile.mkdtemp(prefix="paceline-", dir=place)
            run = _submit_in(Path(elsewhere, "runs"), job, context, warn)
        except OSError:
            continue
        warn(
            f"{problem}. This run is kept in a temporary folder. To see it, run: "
            f"PACELINE_HOME={elsewhere} paceline status"
        )
        return run
    raise UsageError(f"{problem}. Free some space, or set PACELINE_HOME.")


def _submit_in(home: Path, job: Job, context: PlanContext, warn: Callable[[str], None]) -> Run:
    folder = RunFolder(home / context.run_id)
    planned = _plan_in(folder, job, context)
    if planned.delay:
        warn(planned.delay)
    record = {
        "format": FORMAT,
        "id": context.run_id,
        "name": mask_for(job).text(job.title),
        "created": time.time(),
        "paceline": __version__,
        "backend": job.on,
        "folder": os.getcwd(),
        "output_dir": planned.output_dir,
        "continues": list(context.continues),
        "job": record_of(job),
        "given": sorted(context.origins),
    }
    # Made under another name, so that no reader meets a run with no record.
    unborn = folder.of_run(f".{folder.id}")
    try:
        unborn.path.mkdir(mode=0o700, parents=True)
        unborn.submitting.touch()
        write_json(unborn.record, record)
        unborn.path.rename(folder.path)
        run = Run(folder.path)
        run.backend.submit(planned, attached=not job.detach)
    except LeftBehindError:
        raise
    except BaseException:
        shutil.rmtree(unborn.path, ignore_errors=True)
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    folder.submitting.unlink()
    for warning in planned.warnings:  # only now, so that a refusal stands alone
        warn(warning)
    return run
