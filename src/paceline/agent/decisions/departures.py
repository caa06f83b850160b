"""How nodes leave a job that goes on, the coordinator's own included."""

from __future__ import annotations

from typing import Callable

from ..formats import events, protocol
from .outbox import Outbox
from .quorum import Quorum, electors
from .roster import Member, Roster
from .rules import Rules


class Departures:
    def __init__(
        self,
        rules: Rules,
        roster: Roster,
        quorum: Quorum,
        outbox: Outbox,
        before_resigning: Callable[[], None],
    ) -> None:
        self.has_resigned = False
        self.pending: list[Member] = []
        """Those that go once the attempt has ended."""
        self._rules = rules
        self._roster = roster
        self._quorum = quorum
        self._outbox = outbox
        self._before_resigning = before_resigning

    def dismiss_the_pending(self) -> None:
        while self.pending:
            self.dismiss(self.pending.pop())

    def dismiss(self, member: Member) -> None:
        if member.first:
            self._resign()
        self.take_its_vote(member)
        self._outbox.send(member.id, protocol.Dismissed())

    def drop(self, member: Member, reason: str) -> None:
        is_short = self._roster.present - 1 < self._rules.min_nodes
        event = events.NodeDropped(name=member.name, machine=member.machine, reason=reason)
        self._outbox.announce(event)
        self._roster.mark_out(member, protocol.Dropped(reason))
        if is_short and self._rules.is_requeued:
            self._resign()
            self._outbox.send(member.id, protocol.Dropped(reason))
            self._outbox.send(None, protocol.Requeue())
        elif not member.first:
            self.take_its_vote(member)
            self._outbox.send(member.id, protocol.Dropped(reason))

    def take_its_vote(self, member: Member) -> None:
        """It has been told to go, and will support no other coordinator."""
        self._roster.voters.discard(member.id)
        self._quorum.dead.add(member.id)

    def hands_over(self, own: Member | None) -> bool:
        """A coordinator whose `own` node is out stays until another can take its place."""
        roster, views = self._roster, self._quorum.views
        has_an_heir = views.agreed and any(x.id in roster.ready for x in electors(views))
        if own and own.out and has_an_heir and roster.fit >= self._rules.min_nodes:
            self._resign()
            self._outbox.send(own.id, own.out)
        return self.has_resigned

    def give_up(self, reason: str) -> None:
        """With no verdict, since the job may be going on elsewhere."""
        self._outbox.send(None, protocol.Dropped(reason, is_the_nodes_fault=False))
        self.has_resigned = True

    def _resign(self) -> None:
        self.has_resigned = True
        self._before_resigning()
        self._outbox.send(None, protocol.Resigned())
