"""What every back end does."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from paceline.agent.formats.agent_config import AgentConfig, LauncherBehaviour, TorchrunOptions
from paceline.agent.formats.divergence import Course
from paceline.agent.formats.revision import Revision
from paceline.job.errors import UsageError
from paceline.job.hosts import Host

if TYPE_CHECKING:
    from paceline.job.spec import Job

Request = dict[str, Any]


class Placement(NamedTuple):
    """For a launcher that starts one node of a job, not the job. See `AgentConfig`.

    Over SSH a front end starts all nodes, and only the last three fields count.
    """

    job: str
    host: str
    port: int
    coordinates: bool | None
    node_rank: int | None
    last_call: float = 1.0
    torchrun: TorchrunOptions | None = None
    dialect: LauncherBehaviour = LauncherBehaviour()
    hosts: Sequence[Host] = ()
    """Those of DeepSpeed's hostfile."""

    @classmethod
    def of(cls, config: AgentConfig, hosts: Sequence[Host] = ()) -> Placement:
        return cls(**{x: getattr(config, x) for x in cls._fields if x != "hosts"}, hosts=hosts)

    def config_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "hosts"}


class PlanContext(NamedTuple):
    """What a plan depends on besides the job."""

    run_id: str
    columns: dict[str, int]
    """The width of each of the launcher's output streams that is a terminal."""
    origins: Mapping[str, str]
    """Where each option was given, for error messages."""
    placement: Placement | None = None
    attachment: Path | None = None
    """A folder of ours that holds the script, and travels beside the user's code."""
    dry: bool = False
    """The plan is only shown, so it holds placeholders for secrets."""
    held: bool = False
    """See `agent.formats.agent_config.AgentConfig`. Only for a local run."""
    continues: Sequence[str] = ()
    """The runs that `paceline restart` continues with this one."""
    course: Course = Course()


JobLoader = Callable[[], tuple["Job", PlanContext]]
"""Gives a run's job again. That takes a tenth of a second, which a local restart must not."""


class Plan(NamedTuple):
    requests: list[Request]
    """Spelled as on the wire."""
    output_dir: str
    text: str = ""
    """The requests as the platform's own tools take them, if that is not JSON."""
    warnings: Sequence[str] = ()
    facts: Mapping[str, Any] = {}
    """What it takes to find and manage the job later."""
    payload: Any = None
    """What else the back end's `submit` needs, such as the code."""
    delay: str = ""
    """Why the submission itself will take minutes."""
    digests: Mapping[str, str] | None = None
    """Of the code's files, from just before they are sent, if `revise` can send changes."""
    secrets: Mapping[str, str] = {}
    """For the environment of agents that this process starts itself."""


class Finding(NamedTuple):
    """Of `paceline doctor`."""

    state: str
    """`ok`, `note`, `warning` or `problem`."""
    check: str
    detail: str
    remedy: str = ""

    @classmethod
    def of(cls, check: str, error: UsageError, remedy: str = "") -> Finding:
        """`remedy` is for an error that has none of its own."""
        remedy = error.remedy or remedy or "Check the target's settings."
        return cls("problem", check, error.problem.rstrip("."), remedy)


class NoExecError(UsageError):
    """The platform has no way into a running node."""


class LeftBehindError(UsageError):
    """A submission failed, and could not be taken back. The run is kept, for `rm`."""


def check_the_range(nodes: int, least: int, most: int) -> None:
    if not least <= nodes <= most:
        problem = f"{nodes} is outside the run's --nodes {least}:{most}."
        raise UsageError(f"{problem} Give a number in that range.")


class Chunk(NamedTuple):
    log: str
    """Which agent's log."""
    data: bytes
    dropped: int = 0
    """About how many bytes before it were dropped, to keep the log within its size."""
    has_more: bool = False


class Logs(Protocol):
    def read(self) -> list[Chunk]:
        """Some of what has come since the last call; empty if nothing has."""

    def read_on(self, log: str) -> Chunk:
        """The same, of one log."""

    def skip_to_the_last(self, size: int) -> float | None:
        """Before any read: pass over all but about so many bytes of each log.

        Return the time after which nothing is passed over, or None if nothing is at all.
        """

    def wait(self, seconds: float) -> None:
        """Return early if there may be more."""


class Backend(Protocol):
    """Bound to one run's folder."""

    is_local: bool
    keeps_outputs: bool
    """The default output folder lies inside the run, and outlives the job."""

    def resolve_defaults(self, job: Job, context: PlanContext) -> Job:
        """Fill in the settings that only the platform can tell. A dry run does without."""
        return job

    @abc.abstractmethod
    def plan(self, job: Job, context: PlanContext) -> Plan:
        """Refuse with UsageError what cannot be honoured. Creates nothing."""

    def preflight(self, job: Job, context: PlanContext) -> Iterator[Finding]:
        """Whether the job would be taken. Leaves nothing behind."""

    def submit(self, plan: Plan, attached: bool) -> None:
        """`attached`: this process will follow the run."""

    def active(self) -> bool:
        """Whether anything of the run is still queued or running."""

    def logs(self, events_only: bool = False) -> Logs: ...

    def stop(self, at_once: bool = False) -> None: ...

    @abc.abstractmethod
    def discard(self) -> None:
        """Remove what the platform keeps of a run that has ended, or was only begun."""

    def placement(self, job: Mapping[str, Any]) -> Placement | None:
        """Of a run of `paceline node` or of a front end, whose stored `job` does not say it all."""
        return None

    def find_a_result(self, submitted: Mapping[str, str]) -> str:
        """A file that the job has saved, and that would go with the run. Empty if there is none.

        `submitted`: the digests of the files that were sent.
        """

    def scale(self, nodes: int) -> None: ...

    def revise(self, revision: Revision, load_job: JobLoader) -> None:
        """Have a live job restart. Add the changed files, and keep it in the run's folder."""

    def ask_for_stacks(self) -> None:
        """The answer comes as an event."""

    def signal(self, number: int) -> None:
        """Signal every agent."""
