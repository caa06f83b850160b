"""Makes a whole back end of the four methods of a `Scheduler`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from paceline.agent.platforms.shared_disk import RANKS
from paceline.backends import retrying, revising
from paceline.backends.base import Finding, Plan, PlanContext
from paceline.backends.remote import Observation, Remote, UnreachableError
from paceline.backends.run_folder import RunFolder
from paceline.backends.scheduler import faults
from paceline.backends.scheduler.interface import JobState, Scheduler
from paceline.job.errors import UsageError, quote

if TYPE_CHECKING:
    from paceline.job.spec import Job

T = TypeVar("T")

_PAUSES = (0.2, 1.0)
_CONFIRMATIONS = (1.0, 2.0)
_LEAVING = 60.0


class SchedulerBackend(Remote):
    keeps_outputs = True
    shortest_pause, longest_pause = 1.0, 30.0

    def __init__(self, folder: RunFolder, name: str, scheduler: Scheduler) -> None:
        super().__init__(folder)
        self._name = name
        self._scheduler = scheduler

    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends.scheduler.plan import plan

        return plan(self._scheduler, job, context, self.folder)

    def try_out(self, plan: Plan) -> Iterator[Finding]:
        """Only a job shows whether the scheduler takes one."""
        return iter(())

    def create(self, plan: Plan) -> None:
        payload = plan.payload
        revising.copy_to_the_shared_disk(payload.code, self.folder)
        os.makedirs(plan.output_dir, exist_ok=True)
        for path, text in payload.files.items():
            path.touch(0o600)
            path.write_text(text)
        try:
            # Many schedulers store the submitter's environment with the job.
            with _without(payload.secrets):
                job_id = self._scheduler.submit(plan.requests[0])
        except subprocess.TimeoutExpired:
            problem = f"{self._name} did not say in time whether it took the job."
            remedy = "If the job is in its queue, cancel it there, since it cannot run."
            raise UsageError(problem, remedy=remedy) from None
        except faults.OF_A_CALL as error:
            problem = f"{self._name} did not take the job: {faults.describe(error)}."
            remedy = "Check the scheduler, and the request that --dry-run shows."
            raise UsageError(problem, remedy=remedy) from None
        self.update_handle(id=str(job_id))
        self.platform_log.note(f"{self._name} job {job_id}")

    def observe(self) -> Observation:
        if "id" not in self.handle:
            return Observation("failed", "the submission was interrupted")
        seen = self._confirmed_state()
        has_started = (self.folder.path / RANKS).exists()  # a scheduler's answer may be old
        if seen.state == "pending" and not has_started:
            return Observation("pending", seen.detail)
        if seen.state in ("pending", "running"):
            return Observation("running")
        if seen.state != "ended":
            problem = f"the back end {self._name} reported the unknown state {quote(seen.state)}."
            raise UsageError(problem, remedy="It must report pending, running or ended.")
        self.folder.private.unlink(missing_ok=True)
        # An agent that succeeds leaves its verdict on the disk, and that wins over this.
        text = f"{self._name} job {self.handle['id']} ended"
        text += f": {seen.detail}" if seen.detail else ""
        return Observation("failed", text, output=self.last_lines_of(self.folder.scheduler_output))

    def cancel(self) -> None:
        if self._may_be_there():
            self._ask(self._scheduler.cancel)

    def discard(self) -> None:
        self.cancel()
        deadline = time.monotonic() + _LEAVING  # until then, its agents write into the folder
        while self._may_be_there() and time.monotonic() < deadline:
            if self._ask(self._scheduler.state).state == "ended":
                break
            time.sleep(0.5)

    def resize(self, nodes: int) -> None:
        problem = f"the back end {self._name} cannot resize a running job."
        raise UsageError(problem, remedy="Stop the run, and start it with other --nodes.")

    def _confirmed_state(self) -> JobState:
        """A scheduler may lose sight of a job for a moment, and a shared disk may lag."""
        seen = self._ask(self._scheduler.state)
        for pause in _CONFIRMATIONS:
            if seen.state != "ended" or self.platform_log.verdict:
                break
            time.sleep(pause)
            seen = self._ask(self._scheduler.state)
        return seen

    def _may_be_there(self) -> bool:
        """Once the job is over, the scheduler may give its id to another."""
        return "id" in self.handle and not self.folder.over.exists()

    def _ask(self, method: Callable[[str], T]) -> T:
        """A busy scheduler fails now and then. Unlike a submission, these calls can be repeated."""
        try:
            return retrying.call(
                lambda: method(self.handle["id"]),
                _PAUSES,
                lambda x: isinstance(x, faults.OF_A_CALL),
            )
        except faults.OF_A_CALL as error:
            raise UnreachableError(
                f"{self._name} does not answer: {faults.describe(error)}."
            ) from None


@contextlib.contextmanager
def _without(variables: Iterable[str]) -> Iterator[None]:
    removed = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(removed)
