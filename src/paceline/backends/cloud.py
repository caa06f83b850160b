"""What the managed platforms share: no way into a node, and logs that lag."""

from __future__ import annotations

import abc
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from paceline.agent.formats.agent_config import AgentConfig, PlatformConfig
from paceline.agent.formats.commands import Command
from paceline.agent.formats.revision import Revision
from paceline.backends import planning, reassembly
from paceline.backends.base import JobLoader, NoExecError, PlanContext
from paceline.backends.remote import Observation, Remote, UnreachableError
from paceline.job.errors import UsageError

if TYPE_CHECKING:
    from paceline.job.spec import Job

START_UP = 1800
"""Seconds that the platform counts against a time limit, and the agents do not."""

_LOG_LAG = 90.0


def require(job: Job, needed: dict[str, str]) -> None:
    """`needed`: each setting with what it looks like."""
    missing = [f"-o {key}={form}" for key, form in needed.items() if not job.option.get(key)]
    if not job.image:
        missing = ["--image IMAGE", *missing]
    if missing:
        raise UsageError(
            f"{job.on} needs more settings.",
            remedy=f"Add {' '.join(missing)}, or keep them in a target.",
        )


def config_for(
    job: Job, context: PlanContext, platform_config: PlatformConfig, output_dir: str
) -> AgentConfig:
    planning.refuse_a_hold(job, context)
    # These platforms send SIGTERM to stop a job, and tell of a preemption themselves.
    platform_config = platform_config._replace(to_stdout=True, numbered=True, retiring=True)
    port = 10_000 + int.from_bytes(context.run_id.encode(), "big") % 9973
    return planning.config_in_image(job, context, platform_config, output_dir)._replace(port=port)


def archive(job: Job, context: PlanContext, config: AgentConfig) -> bytes:
    """With the token and the secrets, so it is never stored here."""
    private = {"private.json": planning.private_file(job, context)}
    return planning.archive(planning.gather(job, context), context, config, private)


def still_going(run_id: str) -> UsageError:
    problem = f"run {run_id} is still going, and this platform has no way into a running node."
    return UsageError(problem, remedy=f"First: paceline stop {run_id}")


class Cloud(Remote):
    @abc.abstractmethod
    def messages(self) -> Iterable[tuple[str, str]]:
        """What the log service has that may be new, each with an id."""

    def settled(self, seen: Observation, finished: float | None) -> Observation:
        """Read the logs. A job that has run is over only once they have caught up.

        `finished`: when it ended, if it ever ran.
        """
        problem = ""
        try:
            reassembly.add(self.folder, self.messages(), final=False)
        except UnreachableError as error:  # it must not stand between the user and the job
            problem = f"the logs cannot be read: {error}"
        if seen.state in ("pending", "running"):
            return seen._replace(detail=problem or seen.detail)
        whole = reassembly.ended_nodes(self.folder) >= self.handle["nodes"][1]
        if finished and not whole and time.time() < finished + _LOG_LAG:
            return Observation(
                "running",
                problem or "the job has ended, and its last lines of output have not arrived yet",
            )
        if problem and not whole:
            text = f"{problem} The next command that looks at this run tries again"
            self.platform_log.warn(text, key="logs")
            return seen._replace(has_all_logs=False)
        reassembly.add(self.folder, (), final=True)
        return seen

    def send_command(self, command: Command) -> None:
        raise NoExecError("this platform has no way into a running node.")

    def ask_for_stacks(self) -> None:
        self.send_command(Command.STACKS)

    def revise(self, revision: Revision, load_job: JobLoader) -> None:
        raise still_going(self.folder.id)

    def resize(self, nodes: int) -> None:
        raise UsageError(
            "this platform cannot resize a running job.", remedy="Stop it, and run it again."
        )
