"""What a node does when it has lost the coordinator, or coordinates too few. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Union

from ..formats.electors import Address, Role, Standing, Views
from . import quorum

MARGIN = 3.0
"""Past --node-timeout: for a coordinator that is cut off to notice, and to end its workers."""


class Join(NamedTuple):
    address: Address


class Lead(NamedTuple):
    """This node is to coordinate."""


Move = Union[Join, Lead, None]


class Succession:
    def __init__(self, own_id: str, node_timeout: float) -> None:
        self.views = Views()
        self.dead: set[str] = set()
        self.coordinator = ""
        """The last one's id."""
        self._own_id = own_id
        self._patience = node_timeout + MARGIN
        self._bound_until = float("-inf")

    def learn(self, views: Views) -> None:
        self.views = quorum.merged(self.views, views)
        self.dead &= {elector.id for elector in quorum.electors(self.views)}

    def heard(self, now: float, coordinator: str) -> None:
        """It may still count on this node, so no other may for a while."""
        self.coordinator, self._bound_until = coordinator, now + self._patience

    def release(self, is_dead: bool) -> None:
        """The coordinator has stepped down, is frozen, or is gone."""
        self._bound_until = float("-inf")
        if is_dead:
            self.dead.add(self.coordinator)

    def is_bound(self, now: float) -> bool:
        return now < self._bound_until

    def of_a_seeker(self, now: float, answers: Mapping[Address, Standing | None]) -> Move:
        """`answers`: from those that have been asked; None where there was none."""
        if self.is_bound(now):
            return None
        heard = {x.id: (address, x) for address, x in answers.items() if x and x.id != self._own_id}
        if leaders := [pair for pair in heard.values() if pair[1].role is Role.LEADS]:
            return Join(max(leaders, key=lambda pair: _strength(pair[1]))[0])
        living = [x for x in quorum.electors(self.views) if x.id not in self.dead]
        for elector in living:
            if elector.id == self._own_id:
                seekers = {id for id, (_, x) in heard.items() if x.role is Role.SEEKS}
                return (
                    Lead() if quorum.holds(self.views, self.dead, {*seekers, elector.id}) else None
                )
            # That one comes first, unless it knows of electors that have no place for it.
            is_outdated = elector.id in heard and heard[elector.id][1].agreed > self.views.agreed
            if elector.address not in answers or (elector.id in heard and not is_outdated):
                return None
        return None

    def of_a_coordinator(self, own: Standing, answers: Mapping[Address, Standing | None]) -> Move:
        """One that lacks a quorum, or has no electors yet, gives way to a stronger one."""
        if own.has_quorum and own.agreed:
            return None
        for address, other in answers.items():
            if other and other.role is Role.LEADS and _strength(other) > _strength(own):
                return Join(address)
        return None


def _strength(leader: Standing) -> tuple[bool, int, str]:
    """A coordinator that has only just started knows of no electors, and is the weakest."""
    return (
        leader.has_quorum and leader.agreed > 0,
        leader.agreed,
        leader.id if leader.agreed else "",
    )
