"""Runs jobs one at a time, for what they measure."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.agent.formats import events
from paceline.agent.formats.commands import Command
from paceline.agent.formats.records import STDERR, Output
from paceline.agent.system import devices
from paceline.backends.base import PlanContext
from paceline.job.errors import UsageError
from paceline.job.secrets import without_notices
from paceline.job.spec import Job
from paceline.runs import narration, store
from paceline.runs.metrics import measure
from paceline.runs.run import Run
from paceline.runs.submit import plan, submit

_MOST_AHEAD = 4


class Subject(NamedTuple):
    job: Job
    origins: Mapping[str, str]
    shortest: float = 0.0
    """Steps that take less than this in all give no rate."""

    def refuse_if_wrong(self) -> None:
        """Before any time is spent on the others."""
        if self.job.detach:
            raise UsageError(
                "a measurement cannot run in the background. Drop this option.",
                self.origins["detach"],
            )
        plan(self.job, PlanContext("RUN_ID", {}, self.origins, dry=True))


class Trial(NamedTuple):
    run: str
    metrics: dict[str, float]
    hardware: str
    failure: str
    """Empty if it succeeded."""


def run_each(subjects: Sequence[Subject], warn: Callable[[str], None]) -> Iterator[Trial]:
    """Local jobs import their libraries side by side, and then train alone."""
    held = all(x.job.on == "local" and not (x.job.time or x.job.setup) for x in subjects)
    size = min(devices.cores(), _MOST_AHEAD) if held else 1
    for start in range(0, len(subjects), size):
        batch = subjects[start : start + size]
        with contextlib.ExitStack() as unfinished:
            runs = []
            for subject in batch:
                runs.append(_start(subject, held, warn))
                unfinished.callback(_end, runs[-1])
            for run, subject in zip(runs, batch, strict=True):
                if held:
                    _await_readiness(run, subject.job.nodes.max)
            for run, subject in zip(runs, batch, strict=True):
                if held:
                    run.backend.signal(Command.RELEASE.signal)
                run.wait()
                yield _outcome(run, subject)


def _start(subject: Subject, held: bool, warn: Callable[[str], None]) -> Run:
    # Nobody is there to mend a measurement that fails.
    job, id = replace(without_notices(subject.job), hold=None), store.new_id()
    if job.output_dir:  # or it would resume from the checkpoint of the one before
        job = replace(job, output_dir=f"{job.output_dir.rstrip('/')}/{id}")
    return submit(job, PlanContext(id, {}, subject.origins, held=held), warn)


def _await_readiness(run: Run, nodes: int) -> None:
    for item in run.records(follow=True, events_only=True):
        if isinstance(item, events.AwaitingRelease):
            nodes -= 1
        if not nodes:
            return


def _end(run: Run) -> None:
    if not run.wait(0):
        run.backend.stop(at_once=True)
        run.wait()


def _last_words(run: Run, rank: int | None) -> str:
    """Such as argparse's complaint."""
    source, last = "setup" if rank is None else str(rank), b""
    for item in run.records():
        if isinstance(item, Output) and item[:2] == (source, STDERR):
            last = (last + item.data)[-1000:]
    return last.decode(errors="replace").strip().rpartition("\n")[2][-200:]


def _outcome(run: Run, subject: Subject) -> Trial:
    history = run.history()
    failure = (
        "" if history.state == "succeeded" else narration.what_went_wrong(history, run.created)
    )
    cause = history.failures[-1] if history.state == "failed" and history.failures else None
    is_a_bare_exit = cause and cause.kind in ("exit", "early-exit") and not cause.quoted
    if cause and is_a_bare_exit and (words := _last_words(run, cause.rank)):
        failure += f": {words}"
    return Trial(run.id, measure(run.events(), subject.shortest), history.hardware, failure)
