"""What all back ends with a platform share: gentle polling, outages, and who has the last word."""

from __future__ import annotations

import abc
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from paceline.agent.formats import events
from paceline.agent.formats.commands import BY_SIGNAL, PASSED_ON, Command
from paceline.agent.formats.reports import TERMINATED
from paceline.agent.formats.revision import Revision
from paceline.agent.system import results
from paceline.backends import revising
from paceline.backends.base import (
    Backend,
    Finding,
    JobLoader,
    LeftBehindError,
    Logs,
    Plan,
    PlanContext,
    check_the_range,
)
from paceline.backends.local_logs import LocalLogs
from paceline.backends.platform_log import PlatformLog, locked
from paceline.backends.run_folder import RunFolder
from paceline.job.errors import UsageError
from paceline.job.files import read_json, write_json

if TYPE_CHECKING:
    from paceline.job.spec import Job

_FORMAT = 1
_STOP_MARGIN = 15.0


class UnreachableError(UsageError):
    """The platform did not answer, which says nothing about the job."""


class Observation(NamedTuple):
    state: str
    detail: str = ""
    """Why it waits, or how it ended, in the platform's words."""
    kind: str = "platform"
    """Of the failure."""
    output: str = ""
    """What the platform's own tools printed."""
    has_all_logs: bool = True
    """Of a job that has ended. If not, each later command observes it once more."""


class Remote(Backend):
    is_local = keeps_outputs = False
    shortest_pause, longest_pause, longest_back_off = 1.0, 10.0, 60.0

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.platform_log = PlatformLog(folder)
        self.state = "pending"
        self.following = False
        """This process has looked before, so it is likely to look again."""
        self._changed = time.monotonic()
        self._due = 0.0
        self._failures = 0
        self._had_verdict = self._submitted = self._has_seen_the_end = False

    def preflight(self, job: Job, context: PlanContext) -> Iterator[Finding]:
        check = "settings"
        try:
            plan = self.plan(self.resolve_defaults(job, context), context)
            yield Finding("ok", check, f"{job.on} has all the settings that it needs")
            check = "access"
            self.handle.update(plan.facts)
            yield from self.try_out(plan)
        except UsageError as error:
            remedy = "Check the network, your sign-in and the target's settings."
            yield Finding.of(
                "access" if isinstance(error, UnreachableError) else check, error, remedy
            )

    @abc.abstractmethod
    def try_out(self, plan: Plan) -> Iterator[Finding]:
        """Ask the platform as much as it will say without a job."""

    @abc.abstractmethod
    def create(self, plan: Plan) -> None:
        """Call `update_handle` before anything is made, with enough for `discard` to find it."""

    @abc.abstractmethod
    def observe(self) -> Observation:
        """Also bring the logs in the run's folder up to date."""

    def send_command(self, command: Command) -> None:
        """This will do where the nodes read the run's folder."""
        self.folder.append_to_control(command.line)

    @abc.abstractmethod
    def cancel(self) -> None:
        """Have the platform end the job, if it has not ended."""

    @abc.abstractmethod
    def resize(self, nodes: int) -> None:
        """Change the number of nodes within the job's range, or refuse with UsageError."""

    @cached_property
    def handle(self) -> dict[str, Any]:
        handle = read_json(self.folder.handle)
        if handle and handle.get("format") != _FORMAT:
            raise UsageError(f"run {self.folder.id} was made by a later release. Upgrade Paceline.")
        return handle

    def update_handle(self, **facts: Any) -> None:
        """Another process may have stored facts of its own since we read it."""
        path = self.folder.handle
        with locked(self.folder.handle_lock):
            self.handle.update({**read_json(path), **facts, "format": _FORMAT})
            write_json(path, self.handle)

    def find_a_result(self, submitted: Mapping[str, str]) -> str:
        return results.one_of(str(self.folder), submitted)

    def submit(self, plan: Plan, attached: bool) -> None:
        self._submitted = True
        with locked(self.folder.submission_lock):
            self._submit(plan)

    def _submit(self, plan: Plan) -> None:
        self.update_handle(**plan.facts)
        if plan.digests is not None:
            revising.remember(self.folder, plan.digests)
        try:
            with _interruptible():
                self.create(plan)
        except BaseException as error:
            try:
                with _interruptible():
                    self.discard()
            except BaseException as problem:  # a second Ctrl-C too
                first, second = (str(x) or "Interrupted." for x in (error, problem))
                raise LeftBehindError(
                    f"{first} What was made could not be removed: {second} "
                    f"Try later: paceline rm --force {self.folder.id}"
                ) from None
            raise

    def active(self) -> bool:
        if self.folder.over.exists():
            return False
        if self._is_being_submitted():
            return True
        if not self.handle:
            return False
        has_verdict = self.platform_log.verdict is not None
        if has_verdict and not self._had_verdict and not self._failures:
            self._hurry()
        self._had_verdict = has_verdict
        return time.monotonic() < self._due or self._look()

    def logs(self, events_only: bool = False) -> Logs:
        if not self.active():
            self._fetch_missing_logs()
        return LocalLogs(self.folder, ".events" if events_only else ".log", {})

    def stop(self, at_once: bool = False) -> None:
        """The agents stop by themselves if they can, so that the verdict is theirs."""
        with contextlib.suppress(UnreachableError):  # a cancel may get through all the same
            if not self._is_active_now():
                return
        self.update_handle(stopped=True)
        if self.state == "running":
            with contextlib.suppress(UsageError):
                self.send_command(Command.STOP_AT_ONCE if at_once else Command.STOP)
                due = time.monotonic() + (0 if at_once else self.handle["grace"])
                while self.active():
                    due = due if at_once else max(due, self.platform_log.saving_until)
                    if time.monotonic() > due + _STOP_MARGIN:
                        break
                    time.sleep(0.1)
        self.cancel()
        self._hurry()

    def scale(self, nodes: int) -> None:
        least, most = self.handle["nodes"]
        check_the_range(nodes, least, most)
        if least < most:
            self.resize(nodes)

    def revise(self, revision: Revision, load_job: JobLoader) -> None:
        if not self._is_active_now():
            raise UsageError(
                f"run {self.folder.id} has just ended.",
                remedy="Run the command again to continue it as a new run.",
            )
        self.send_revision(revising.with_the_changes(revision, *load_job(), self.folder))

    def send_revision(self, revision: Revision) -> None:
        """This will do where the nodes read the run's folder."""
        revising.keep(revision, self.folder)
        self.send_command(Command.REVISE)

    def ask_for_stacks(self) -> None:
        if self._is_active_now() and self.state == "pending":
            raise UsageError(f"run {self.folder.id} is pending. See: paceline status")
        self.send_command(Command.STACKS)

    def signal(self, number: int) -> None:
        if number in PASSED_ON:
            self.send_command(BY_SIGNAL[number])

    def _fetch_missing_logs(self) -> None:
        """An outage passes, and the platform still has them. Each command tries once."""
        missing = self.folder.logs_missing
        if self._has_seen_the_end or not missing.exists():
            return
        self._has_seen_the_end = True
        with contextlib.suppress(UsageError, OSError):
            seen = self.observe()
            self.platform_log.withdraw_its_ending()
            if seen.has_all_logs and seen.state not in ("pending", "running"):
                missing.unlink()

    def _is_being_submitted(self) -> bool:
        """Until then, the platform would say that there is no such job."""
        if self._submitted:
            return False
        with contextlib.suppress(OSError), locked(self.folder.submission_lock, wait=False) as free:
            if not free:
                return True
        vars(self).pop("handle", None)
        self._submitted = bool(self.handle)
        return False

    def _hurry(self) -> None:
        self._changed = self._due = time.monotonic()

    def _is_active_now(self) -> bool:
        """For a command that must not act on old news."""
        if self._is_being_submitted():
            raise UsageError(
                f"run {self.folder.id} is still being submitted. Wait for the command that "
                "submits it, or interrupt that command."
            )
        if self.handle and not self.folder.over.exists():
            self._hurry()
            self._note(self.observe())
        return self.active()

    def _look(self) -> bool:
        try:
            seen = self.observe()
        except UnreachableError as error:
            self._failures += 1
            pause = min(self.shortest_pause * 2 ** min(self._failures, 30), self.longest_back_off)
            self._due = time.monotonic() + pause
            self.platform_log.add(events.PlatformContact(problem=str(error)))
            return True
        self._failures = 0
        return self._note(seen)

    def _note(self, seen: Observation) -> bool:
        """Return whether the job goes on."""
        now = time.monotonic()
        if seen.state != self.state:
            self.state, self._changed = seen.state, now
        pause = min(self.shortest_pause + (now - self._changed) / 10, self.longest_pause)
        self._due, self.following = now + pause, True
        self.platform_log.add(events.PlatformContact(problem=""))
        if seen.state in ("pending", "running"):
            if not self.platform_log.verdict:
                self.platform_log.add(events.PlatformState(state=seen.state, text=seen.detail))
            return True
        if not self.platform_log.verdict:
            self._decide(seen)
        self._has_seen_the_end = True
        with contextlib.suppress(OSError):
            if not seen.has_all_logs:
                self.folder.logs_missing.touch()
            self.folder.over.touch()
        return False

    def _decide(self, seen: Observation) -> None:
        """No agent's verdict has reached us, so the platform's state stands."""
        del self.handle  # another process may have stopped it
        state, reason = seen.state, seen.detail
        if self.handle.get("stopped") and state != "succeeded":
            state, reason = "stopped", "asked by the user"
        if state == "failed":
            self.report(seen.kind, reason, events.PLATFORMS_ENDING, seen.output)
            reason = ""
        code = {"succeeded": 0, "stopped": TERMINATED}.get(state, 1)
        self.platform_log.add(events.JobEnded(state=state, exit_code=code, reason=reason))

    def last_lines_of(self, path: Path) -> str:
        """Of the file in the run's folder to which a scheduler writes the job's own output."""
        try:
            with path.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 4000, 0))
                return "\n".join(file.read().decode(errors="replace").splitlines()[-15:])
        except OSError:
            return (
                f"The job wrote nothing. Is {self.folder} on a disk that the nodes share? If not, "
                "set PACELINE_HOME to a folder that is."
            )

    def report(self, kind: str, message: str, key: str, output: str = "") -> None:
        """A failure that no agent could tell of."""
        self.platform_log.add(
            events.Failure(
                key=key,
                kind=kind,
                rank=None,
                node=None,
                attempt=self.platform_log.attempt,
                message=message,
                traceback=output,
            )
        )


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Let Ctrl-C and SIGTERM through as an exception, so that a half-made job is taken back."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(number, signal.default_int_handler) for number in numbers]
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
