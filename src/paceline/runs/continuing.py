"""The job of an ended run, for a new run that continues it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from paceline.agent.formats.agent_config import NOTIFY_VARIABLE, with_arguments
from paceline.agent.formats.reports import LAUNCHER_KILLED
from paceline.agent.logs.masking import MASK
from paceline.backends import revising
from paceline.backends.base import Placement
from paceline.job import values
from paceline.job.errors import UsageError
from paceline.job.secrets import record_of
from paceline.job.settings import Setting, Settings, field_of
from paceline.job.spec import Job
from paceline.runs import store
from paceline.runs.history import History
from paceline.runs.run import Run

_WHAT_IS_TRAINED = ("name", "command", "env", "option", "resume", "resume_from")
_FROM_OUTSIDE = ("node-lost", "preempted", "signal", "out-of-memory")


def check(run: Run) -> None:
    _check_the_record(run)
    if not run.backend.keeps_outputs and "output_dir" not in run.job:
        problem = f"run {run.id} had no --output-dir, so a new run could not reach what it saved."
        raise UsageError(problem, remedy="Use paceline run, with --output-dir.")
    is_one_of_many = placement_of(run) is not None and run.job.get("nodes") != "1"
    is_one_of_many &= run.backend.is_local
    for other in () if is_one_of_many else store.all_runs():
        shares_it = (other.backend_name, other.output_dir) == (run.backend_name, run.output_dir)
        if shares_it and other.created > run.created and not other.wait(0):
            problem = f"run {other.id} is already training into {run.output_dir}."
            raise UsageError(problem, remedy=f"First: paceline stop {other.id}")


def warnings_for(run: Run, job: Job) -> Iterator[str]:
    if NOTIFY_VARIABLE in run.job.get("secret", ()) and NOTIFY_VARIABLE not in job.secret:
        yield (
            f"the address of --notify is never stored, so the new run sends no messages. To have "
            f"them, set {NOTIFY_VARIABLE}"
        )
    has_sent_code = not run.backend.is_local and run.job.get("code") != "none"
    if has_sent_code and run.backend.keeps_outputs and not revising.home_of(run.folder):
        yield (
            f"the list of the files that were sent to run {run.id} is gone, so the new run finds "
            f"only what was saved in {run.output_dir}"
        )


def _check_the_record(run: Run) -> None:
    if not (run.workdir and isinstance(run.job.get("command"), list)):
        raise UsageError(f"the record of run {run.id} is damaged.", remedy="Use paceline run.")


def unfinished_twin(job: Job) -> tuple[Run, bool] | None:
    """The last run of the same line that has a default output folder, and whether it was killed."""
    runs, now = store.all_runs(), record_of(job)
    for run in runs:
        is_the_line = all(run.job.get(key) == now.get(key) for key in _WHAT_IS_TRAINED)
        is_here = (run.workdir, run.backend_name) == (os.getcwd(), job.on)
        if not (is_the_line and is_here and any(x.holds(run.output_dir) for x in runs)):
            continue
        if not (run.backend.keeps_outputs and run.wait(0)):
            return None
        if any(run.id in x.continues for x in runs):
            return None
        history = run.history()
        if history.start:  # otherwise it has not touched the state of the one before it
            return None if history.state == "succeeded" else (run, _was_killed(history))
    return None


def _was_killed(history: History) -> bool:
    if history.state == "stopped":
        return history.reason == LAUNCHER_KILLED
    return any(x.kind in _FROM_OUTSIDE for x in history.failures[-1:])


def enter_its_folder(run: Run) -> None:
    assert run.workdir
    try:
        os.chdir(run.workdir)
    except OSError as error:
        problem = f"run {run.id} was started in {run.workdir}: {error.strerror}."
        raise UsageError(problem, remedy="Use paceline run, with its --output-dir.") from None
    os.environ["PWD"] = run.workdir


def settings_of(run: Run, arguments: Sequence[str] | None) -> Settings:
    """`arguments` stand in for the script's own, if they are given."""
    job = _job_of(run)
    job.pop("fresh", None)
    if "secret" in job:
        job["secret"] = [name for name in job["secret"] if name != NOTIFY_VARIABLE]
    job["command"] = run.command()
    if arguments is not None:
        job["command"] = with_arguments(values.words(job["command"]), arguments)
    if run.backend.keeps_outputs:
        job["output_dir"] = run.output_dir
    if job.get("secret") and MASK in json.dumps(job):
        problem = f"run {run.id} was given a secret's value in its job, which is never stored."
        remedy = f"Use paceline run, with --output-dir {job['output_dir']}"
        raise UsageError(problem, remedy=remedy)
    return _as_settings(run, job)


def code_settings_of(run: Run) -> Settings:
    """Enough to gather the code of a live run again."""
    _check_the_record(run)
    wanted = ("command", "no_python", "code", "image")
    return _as_settings(run, {key: x for key, x in _job_of(run).items() if key in wanted})


def _job_of(run: Run) -> dict[str, Any]:
    """Without the defaults, since an option can mean more once it is given."""
    defaults = Job(command=()).to_json()
    return {
        key: value
        for key, value in run.job.items()
        if field_of(key) and value not in ([], {})
        if key in run.given or value != defaults.get(key)
    }


def _as_settings(run: Run, job: dict[str, Any]) -> Settings:
    return {key: Setting(value, f"run {run.id}: {key}") for key, value in job.items()}


def placement_of(run: Run) -> Placement | None:
    try:
        return run.backend.placement(run.job)
    except (OSError, ValueError, TypeError, KeyError):
        problem = f"the config of run {run.id} is damaged."
        raise UsageError(problem, remedy="Use paceline run.") from None
