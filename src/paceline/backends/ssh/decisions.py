"""Decides which hosts get an agent, and when the job is over. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MOST_QUICK_DEATHS = 5


@dataclass
class HostState:
    node: int
    name: str
    was_used: bool
    is_known: bool = False
    """It has answered, and all its logs are here."""
    problem: str = ""
    """Why it does not answer, or cannot take part."""
    is_alive: bool = False
    """Its agent."""
    has_ended: bool = False
    """Its agent was seen to be gone, and none was started since."""
    is_leaving: bool = False
    is_dropped: bool = False
    gave_up: bool = False
    """Its last agent failed of its own accord, rather than with its machine."""
    idle: float = 0.0
    quick_deaths: int = 0

    @property
    def runs(self) -> bool:
        return self.is_known and self.is_alive

    @property
    def may_run(self) -> bool:
        return self.was_used and not (self.is_known or self.has_ended)


class JobOnHosts(NamedTuple):
    hosts: Sequence[HostState]
    first: int
    least: int
    size: int
    """How many nodes the user wants now."""
    allows_takeover: bool
    join_timeout: float
    is_ending: bool
    """It has its verdict, or the user has stopped it."""

    @property
    def running(self) -> list[HostState]:
        """The first comes first."""
        return sorted((x for x in self.hosts if x.runs), key=lambda x: x.node != self.first)

    @property
    def is_out_of_touch(self) -> bool:
        return not self.running and sum(host.may_run for host in self.hosts) >= self.least

    @property
    def is_hopeless(self) -> bool:
        return sum(x.quick_deaths < MOST_QUICK_DEATHS for x in self.hosts) < self.least

    @property
    def may_begin_again(self) -> bool:
        """With no agent left, as after a power cut. Days later, others may need the machines."""
        known = [host for host in self.hosts if host.is_known and host.was_used]
        if self.is_ending or self.is_hopeless or any(host.gave_up for host in known):
            return False
        first = self.hosts[self.first]
        is_recent = any(host.idle < self.join_timeout for host in known)
        return is_recent and not first.is_dropped and first.quick_deaths < MOST_QUICK_DEATHS

    def whom_to_join(self, host: HostState) -> HostState | None:
        """None if that host is to get no agent now. The first is told to join itself."""
        is_out = host.is_dropped or host.quick_deaths >= MOST_QUICK_DEATHS
        if self.is_ending or is_out or not host.is_known or host.is_alive:
            return None
        running = self.running
        if not running:
            may_begin = self.may_begin_again and not self.is_out_of_touch
            return host if may_begin and host.node == self.first else None
        if len(running) >= self.size:
            return None
        if host.node == self.first:
            return host
        return running[0] if running[0].node == self.first or self.allows_takeover else None

    @property
    def surplus(self) -> list[HostState]:
        return [host for host in self.running if not host.is_leaving][self.size :]
