"""The rule that keeps two groups from training at once. Pure.

Up to seven nodes are *electors*. A coordinator starts an attempt only just after a majority of them
has answered it, and an elector answers one coordinator at a time. Electors that are known to be
dead do not count, and a tie goes to the side with the first of the others. While the list of
electors changes, a majority of both the old and the new one is needed.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable

from ..formats import protocol
from ..formats.electors import Elector, View, Views
from .outbox import Outbox

MOST_ELECTORS = 7
LEASE = 2.0
"""For how long after its question a coordinator may rely on an answer."""


def merged(one: Views, other: Views) -> Views:
    """The result is the same in any order."""
    agreed = max(one.agreed, other.agreed)
    by_key = {_key(view): view for view in (*one.views, *other.views) if view.number >= agreed}
    return Views(agreed, [by_key[key] for key in sorted(by_key)])


def electors(views: Views) -> list[Elector]:
    """Of all views, in the order in which they take over."""
    found: dict[str, Elector] = {}
    for view in views.views:
        for elector in view.electors:
            found.setdefault(elector.id, elector)
    return list(found.values())


def holds(views: Views, dead: Container[str], supporters: Container[str]) -> bool:
    for view in views.views:
        living = [elector.id for elector in view.electors if elector.id not in dead]
        votes = sum(id in supporters for id in living)
        wins_a_tie = 2 * votes == len(living) and (not living or living[0] in supporters)
        if 2 * votes <= len(living) and not wins_a_tie:
            return False
    return True


def _key(view: View) -> tuple[int, tuple[str, ...]]:
    return view.number, tuple(elector.id for elector in view.electors)


class Quorum:
    """A coordinator's side of it. With no views, it is the only one that there can be."""

    def __init__(self, outbox: Outbox) -> None:
        self.views = Views()
        self.dead: set[str] = set()
        self._outbox = outbox
        self._serial = 0
        self._asked_at: float | None = None
        self._accepted: set[str] = set()
        self._confirmed_at = float("-inf")

    @property
    def deadline(self) -> float | None:
        """When an unanswered question is to be asked again."""
        return None if self._asked_at is None else self._asked_at + LEASE

    def holds(self, present: Container[str]) -> bool:
        return holds(self.views, self.dead, present)

    def is_confirmed(self, now: float) -> bool:
        return not self.views.views or now < self._confirmed_at + LEASE

    def learn(self, views: Views, dead: Iterable[str]) -> None:
        views = merged(self.views, views)
        if views != self.views:
            self.views, self._asked_at, self._confirmed_at = views, None, float("-inf")
        known = {elector.id for elector in electors(views)}
        self.dead = known.intersection({*self.dead, *dead})

    def ask(
        self, now: float, wanted: list[Elector], present: Collection[str], to_start: bool
    ) -> None:
        """`wanted`: the electors that there should be. `to_start`: a fresh answer is needed."""
        if self._asked_at is not None and now < self._asked_at + LEASE:
            return
        self._asked_at = None
        highest = max((view.number for view in self.views.views), default=0)
        newest = [view.electors for view in self.views.views if view.number == highest]
        is_settled = newest == [wanted] and highest == self.views.agreed
        if not self.holds(present) or (is_settled and (not to_start or self.is_confirmed(now))):
            return
        if newest != [wanted]:
            self.learn(Views(0, [View(highest + 1, wanted)]), ())
        self._serial += 1
        self._asked_at, self._accepted = now, set()
        for elector in electors(self.views):
            if elector.id in present:
                self._outbox.send(elector.id, protocol.Propose(self._serial, self.views))

    def answered(self, now: float, sender: str, answer: protocol.Accept) -> None:
        self.learn(answer.views, answer.dead)
        if self._asked_at is not None and answer.serial == self._serial:
            self._accepted.add(sender)
        self.count(now)

    def count(self, now: float) -> None:
        if (
            self._asked_at is None
            or now >= self._asked_at + LEASE
            or not self.holds(self._accepted)
        ):
            return
        asked_at, newest = self._asked_at, self.views.views[-1]
        if newest.number != self.views.agreed:
            self.learn(Views(newest.number, [newest]), ())
            self._outbox.send(None, protocol.Agreed(self.views))
        self._confirmed_at, self._asked_at = asked_at, None
