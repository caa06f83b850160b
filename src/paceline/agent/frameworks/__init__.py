"""Membership to variables, a file for each framework. `catalogue` lists them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple

from ..context import AgentContext
from ..formats.protocol import Membership, NodeNews


class RankInfo(NamedTuple):
    """All that one worker's variables depend on."""

    membership: Membership
    local_rank: int
    procs: int
    interface: str | None
    """The one that reaches the other nodes."""
    devices: Sequence[str]
    inherited: Mapping[str, str]

    @property
    def rank(self) -> int:
        return self.membership.first_rank + self.local_rank

    @property
    def own_devices(self) -> range:
        """Positions in `devices`: an even share, or one that is shared if there are too few."""
        count = len(self.devices)
        first, end = (count * at // self.procs for at in (self.local_rank, self.local_rank + 1))
        return range(first, min(max(end, first + 1), count))

    def unless_set(self, variables: Mapping[str, str | None]) -> dict[str, str]:
        return {k: value for k, value in variables.items() if value and k not in self.inherited}


class WorkerExtras(NamedTuple):
    """What a service adds to one worker."""

    variables: dict[str, str]
    descriptors: dict[str, int]
    """Open files, each under the variable that must name its number."""


class ServiceCallbacks(NamedTuple):
    """How a service speaks."""

    tell: Callable[[NodeNews], None]
    abort: Callable[[int, int], None]
    """This local rank asks to be ended, with this exit code."""


class Service:
    """What a framework needs on a node for one attempt. Made before the node says it is ready."""

    def __init__(self, context: AgentContext, callbacks: ServiceCallbacks, first: bool) -> None:
        """`first`: this is the first node."""
        self.ports: list[int] = []
        """If it offers any, all nodes learn each other's."""

    def begin(self, rank_info: RankInfo, then: Callable[[list[WorkerExtras]], None]) -> None:
        """Call back when the workers may start. `rank_info` is the node's first worker's."""
        then([])

    def run_shell(self, command: str) -> None:
        """The first node's service asks for it."""

    def finished(self, local_rank: int) -> None:
        """That worker has exited with 0."""

    def halt(self) -> None:
        """The attempt is being ended, so that trouble from now on is no news."""

    def close(self) -> None:
        """No node has workers of its attempt any more."""


class Framework(NamedTuple):
    variables: Callable[[RankInfo], dict[str, str]] = lambda _: {}
    """Those that can differ between workers or attempts. All get torchrun's besides."""
    defaults: Mapping[str, str] = {}
    """Those that hold for the node's life, unless the user has set them."""
    service: type[Service] = Service
