"""Jobs and runs, for programs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline import backends
from paceline.agent.formats import codec
from paceline.agent.formats.events import Failure
from paceline.backends.base import PlanContext
from paceline.job import settings
from paceline.job.errors import UsageError
from paceline.job.load import load
from paceline.runs import narration, store
from paceline.runs import submit as submission
from paceline.runs.selection import Selection
from paceline.runs.views import full_status, lines


class Job:
    """What to run. It is checked at once, and raises `UsageError`.

    Args:
        command: The script and its arguments: a list, or one string split as a shell would.
        file: A job file. The other arguments win over it.
        options: The keys of a job file, such as `nodes="2:4"`, `on="slurm"` or `env={...}`.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        *,
        file: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        given: settings.Settings = {}
        command = [command] if isinstance(command, os.PathLike) else command
        for key, value in {"command": command, **options}.items():
            if value is not None:
                settings.add(given, key, value, "Job")
        self._spec, found = load(given, None if file is None else Path(str(file)), backends.NAMES)
        self._origins = settings.origins(found)

    def __repr__(self) -> str:
        return f"Job({list(self._spec.command)}, on={self._spec.on!r})"


class Run:
    """A run, by its id, a unique start of that, or its name. With none, the latest."""

    def __init__(self, reference: str | None = None) -> None:
        self._run = store.find(None if reference is None else str(reference))

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    @property
    def id(self) -> str:
        return self._run.id

    def status(self) -> dict[str, Any]:
        """As `paceline status --json`."""
        return full_status(self._run, self._run.history())

    def why(self) -> dict[str, Any] | None:
        """The last failure, as `paceline why --json`."""
        failures = self._run.history().failures
        return failures[-1].to_json() if failures else None

    def logs(self, *, follow: bool = False, rank: int | None = None) -> Iterator[dict[str, Any]]:
        """Each line's `rank`, `stream` and `text`."""
        selection = Selection(None if rank is None else [rank])
        return filter(None, lines(self._run.records(follow), selection))

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Return its status once it has ended, however it did. Raises `TimeoutError`."""
        if not self._run.wait(timeout):
            raise TimeoutError(f"run {self.id} is still going")
        return self.status()

    def stop(self, *, now: bool = False) -> None:
        """Return when it has ended. `now`: with no time to save."""
        self._run.backend.stop(at_once=now)
        self._run.wait()

    def scale(self, nodes: int) -> None:
        self._run.scale(nodes)

    def remove(self) -> None:
        """Kill it if it is still going, and delete it with its files, as `rm --force` does."""
        self._run.remove()


class JobFailedError(Exception):
    """A `call` failed or was stopped. `__cause__` is the function's exception, if it raised one."""

    def __init__(self, run_id: str, cause: dict[str, Any] | None, ending: str) -> None:
        super().__init__(run_id, cause, ending)
        self.run_id = run_id
        self.cause = cause
        """As `Run.why`. None if it was stopped."""

    def __str__(self) -> str:
        told = (
            narration.block(
                codec.parser(Failure)({"type": "failure", "quoted": False, **self.cause})
            )
            if self.cause
            else self.args[2]
        )
        return narration.plain(f"run {self.run_id}: {told}")


def submit(job: Job) -> Run:
    """Start it, and return at once. It outlives this process. Raises `UsageError`."""
    if not isinstance(job, Job):
        raise UsageError("submit() takes a Job. Write submit(Job(...)).")
    spec = replace(job._spec, detach=True)
    context = PlanContext(store.new_id(), {}, job._origins)
    return Run(submission.submit(spec, context, lambda text: warnings.warn(text, stacklevel=5)).id)
