"""What every back end does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from paceline.job.spec import Job

Request = dict[str, Any]


class Placement(NamedTuple):
    """For a launcher that starts one node of a job, not the job. See `agent.orders.Orders`."""

    job: str
    host: str
    port: int
    coordinates: bool | None
    node_rank: int | None
    last_call: float = 1.0
    torchrun: dict[str, Any] | None = None


class Context(NamedTuple):
    """What a plan depends on besides the job."""

    run_id: str
    columns: dict[str, int]
    """The width of each of the launcher's output streams that is a terminal."""
    origins: Mapping[str, str]
    """Where each option was given, for error messages."""
    placement: Placement | None = None


class Chunk(NamedTuple):
    log: str
    """Which agent's log."""
    data: bytes


class Logs(Protocol):
    def read(self) -> list[Chunk]:
        """Some of what has come since the last call; empty if nothing has."""

    def wait(self, seconds: float) -> None:
        """Return early if there may be more."""


class Backend(Protocol):
    """Bound to one run's folder."""

    def plan(self, job: Job, context: Context) -> list[Request]:
        """Refuse with UsageError what cannot be honoured. Creates nothing."""

    def submit(self, requests: list[Request], attached: bool) -> None:
        """`attached`: this process will follow the run."""

    def active(self) -> bool:
        """Whether anything of the run is still queued or running."""

    def logs(self, events_only: bool = False) -> Logs: ...

    def stop(self, at_once: bool = False) -> None: ...

    def scale(self, nodes: int) -> None: ...

    def ask_for_stacks(self) -> None:
        """The answer comes as an event."""

    def signal(self, number: int) -> None:
        """Signal every agent."""
