"""Starts a new attempt of a live or held run, with the code as it is now."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from paceline.agent.formats import events
from paceline.agent.formats.agent_config import without_secrets
from paceline.agent.formats.divergence import Course
from paceline.agent.formats.events import Failure
from paceline.agent.formats.revision import Revision
from paceline.agent.system import revisions
from paceline.backends.base import JobLoader
from paceline.backends.platform_log import locked
from paceline.job.errors import UsageError
from paceline.runs.history import History
from paceline.runs.narration import Narrator, Remark
from paceline.runs.run import Run

_PATIENCE = 60.0
"""For the new attempt, besides --grace."""
_TIME_TO_FAIL = 10.0
_SYNTAX_ERRORS = ("SyntaxError", "IndentationError", "TabError")


def ask(run: Run, arguments: Sequence[str] | None, course: Course, load_job: JobLoader) -> int:
    """Return the number of the revision. `arguments` stay as they were if they are None."""
    history = run.history()
    with locked(run.folder.revision_lock):
        last = revisions.read(str(run.folder.revision))
        new = Revision(max(last.number, history.revision) + 1, last.arguments, **course._asdict())
        if arguments is not None:
            secrets = run.job.get("secret", [])
            new = new._replace(arguments=[without_secrets(word, secrets) for word in arguments])
        run.backend.revise(new, load_job)
    return new.number


def await_the_attempt(
    run: Run, number: int, is_doubtful: bool, course: Course, tell: Callable[[Remark], None]
) -> History:
    """Return once it has begun, or has failed to, or will evidently take long.

    `is_doubtful`: the code may not compile, so it gets a while to fail or to make a step. With a
    `course`, it has begun once it has taken that.
    """
    narrator, is_heard = Narrator(), False
    history = narrator.history
    deadline = time.monotonic() + _PATIENCE + run.job.get("grace", 0)
    for item in run.records(follow=True, events_only=True):
        if item is None:
            has_shown_it = not is_doubtful or history.steps or _of_the_new_code(history)
            if any(course):
                has_shown_it = bool(course_taken(history) or _of_the_new_code(history))
            has_begun = history.running_revision >= number and has_shown_it
            has_an_outcome = is_heard and (has_begun or history.hold)
            if has_an_outcome or history.state == "pending" or time.monotonic() > deadline:
                break
        elif isinstance(item, events.Event):
            remark = narrator.tell(item)
            is_its_note = isinstance(item, events.Note) and item.revision == number
            is_news = remark and is_heard and (remark.is_a_wait or remark.level == "error")
            if remark and (is_news or is_its_note):
                tell(remark)
            is_heard = history.revision >= number
            has_workers = isinstance(item, events.WorkersStarted)
            if has_workers and history.running_revision >= number and not any(course):
                deadline = min(deadline, time.monotonic() + _TIME_TO_FAIL)
    return history


def check(run: Run, course: Course) -> None:
    """A script whose state nobody keeps would only start over."""
    if any(course) and not (run.job.get("resume") or run.history().keeps_state):
        problem = f"run {run.id} keeps no state: that needs --resume, or paceline.train.Checkpoint."
        flag = "--step" if course.back_to else "--skip"
        raise UsageError(problem, flag, remedy="Name a checkpoint in the script's own arguments.")


def course_taken(history: History) -> events.WentBack | None:
    event = history.went_back
    return event if event and event.attempt >= history.revised_from else None


def has_a_syntax_error(history: History) -> bool:
    failure = _of_the_new_code(history)
    return failure is not None and failure.message.startswith(_SYNTAX_ERRORS)


def _of_the_new_code(history: History) -> Failure | None:
    return next((x for x in history.failures if x.attempt >= history.revised_from), None)


def syntax_error_here(run: Run) -> str:
    """The workers' Python may be a newer one, which takes it."""
    from paceline.job import detection
    from paceline.runs import continuing

    command = run.job.get("command")
    if run.job.get("no_python") or not (run.workdir and command and isinstance(command, list)):
        return ""
    with contextlib.suppress(UsageError):
        continuing.enter_its_folder(run)
    return detection.syntax_error(command, {**os.environ, **run.job.get("env", {})})
