"""The nodes that have called in, and which of them the next attempt takes. Pure."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Sequence

from ..formats.electors import Address, Elector
from ..formats.protocol import Dropped, Ready
from .blame import name_ranks
from .quorum import MOST_ELECTORS


class Member:
    def __init__(
        self, id: str, name: str, procs: int, node_rank: int | None, via: str, first: bool
    ) -> None:
        self.id = id
        self.name = name
        self.procs = procs
        self.node_rank = node_rank
        """The place that it asked for, if any."""
        self.via = via
        """The coordinator's address, as this node reached it."""
        self.first = first
        """It runs the coordinator, and is in every attempt."""
        self.remote = not ipaddress.ip_address(via).is_loopback
        self.address = via
        """Its own, as the coordinator sees it."""
        self.offer = Ready(0, [])
        self.own_port = 0
        """Where it would coordinate."""
        self.machine = name
        self.leaving = False
        self.out: Dropped | None = None


class Roster:
    def __init__(self, least: int, most: int) -> None:
        self.least, self.most = least, most
        self.members: dict[str, Member] = {}
        self.ready: set[str] = set()
        """Those that are warm and have no workers."""
        self.voters: set[str] = set()
        """Those that have told us what they know of the electors."""
        self.present = 0
        self.out = 0
        """How many have been dropped."""
        self._fit: dict[str, Member] = {}
        """Those that have been ready at least once, and stay."""
        self._newcomers: list[Member] = []
        self._public = ""
        """Our own address, as other machines reach it."""
        self._first: Member | None = None
        self._by_rank: dict[int, Member] = {}
        self._gone: list[str] = []

    def holder(self, node_rank: int | None) -> Member | None:
        return None if node_rank is None else self._by_rank.get(node_rank)

    def add(self, member: Member) -> None:
        self.members[member.id] = member
        self.present += 1
        self._newcomers.append(member)
        if member.remote:
            self._public = self._public or member.via
        if member.first:
            self._first = member
        if member.node_rank is not None:
            self._by_rank[member.node_rank] = member
        if member.name in self._gone:
            self._gone.remove(member.name)

    def offer(self, member: Member, ready: Ready) -> None:
        member.offer = ready
        if not member.leaving:
            self.ready.add(member.id)
            self._fit[member.id] = member

    def mark_leaving(self, member: Member) -> None:
        """It takes part in no further attempt."""
        if not member.leaving:
            member.leaving = True
            self.present -= 1
            self.ready.discard(member.id)
            self._fit.pop(member.id, None)
            self._gone = [*self._gone[-4:], member.name]

    def mark_out(self, member: Member, why: Dropped) -> None:
        self.mark_leaving(member)
        member.out = why
        self.out += 1

    def remove(self, member: Member) -> None:
        self.voters.discard(member.id)
        self.mark_leaving(member)
        del self.members[member.id]
        if member.node_rank is not None:
            del self._by_rank[member.node_rank]

    @property
    def fit(self) -> int:
        return len(self._fit)

    @property
    def first_is_out(self) -> bool:
        return bool(self._first and self._first.leaving)

    def choose_electors(self, present: Sequence[Elector]) -> list[Elector]:
        """The coordinator, those that already are, and then those that came first."""
        assert self._first
        chosen = {self._first.id: self._first}
        known = (self.members[x.id] for x in present if x.id in self.members)
        chosen.update({member.id: member for member in known if not member.leaving})
        for member in self._fit.values():
            if len(chosen) >= MOST_ELECTORS:
                break
            chosen[member.id] = member
        members = sorted(list(chosen.values())[:MOST_ELECTORS], key=_order)
        return [Elector(x.id, x.name, x.node_rank, self._address_of(x)) for x in members]

    def replaced(self, electors: Sequence[Elector]) -> Iterator[str]:
        """The absent electors in whose place, or on whose machine, a new agent has been started."""
        known = {elector.id for elector in electors}
        absent = [elector for elector in electors if elector.id not in self.members]
        # They are kept until there are electors to compare them with.
        while electors and self._newcomers:
            new = self._newcomers.pop()
            for old in absent if new.id not in known else ():
                if old.node_rank is not None or new.node_rank is not None:
                    is_replaced = old.node_rank == new.node_rank
                else:
                    is_replaced = old.address.host == self._address_of(new).host
                if is_replaced:
                    absent.remove(old)
                    yield old.id
                    break

    def _address_of(self, member: Member) -> Address:
        host = member.address if member.remote else self._public or member.via
        return Address(host, member.own_port)

    @property
    def can_start(self) -> bool:
        return len(self.ready) >= self.least and bool(self._first and self._first.id in self.ready)

    def take(self) -> list[Member]:
        """The next attempt's nodes, in rank order. Those that came first are preferred."""
        ready = [member for member in self.members.values() if member.id in self.ready]
        chosen = sorted(ready, key=lambda member: not member.first)[: self.most]
        chosen.sort(key=_order)
        self.ready.difference_update(member.id for member in chosen)
        return chosen

    def shortfall(self, is_revised: bool) -> str:
        """Who is here, and who is missing."""
        here = [member for member in self.members.values() if not member.leaving]
        if len(here) >= self.least:
            late = [member.name for member in here if member.id not in self.ready]
            return f"{_some(late)} still setting up" + (", or without the new code" * is_revised)
        text = f"{len(here)} of {self.least} nodes here ({_some([m.name for m in here])})"
        if all(member.node_rank is not None for member in here) and self.least == self.most:
            absent = sorted(set(range(self.most)) - {member.node_rank for member in here})
            return f"{text}; missing: {name_ranks(absent, 'node rank')}"
        return f"{text}; gone: {_some(self._gone)}" if self._gone else text


def _order(member: Member) -> tuple[bool, bool, int]:
    return not member.first, member.node_rank is None, member.node_rank or 0


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
