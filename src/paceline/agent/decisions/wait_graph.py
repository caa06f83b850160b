"""Who waits for whom. Pure.

A rank waits in a call, and the call waits for each of its members that has neither finished it nor
arrived at it. Calls are nodes of the graph, so that it stays linear in the number of ranks.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from ..formats.reports import RankSnapshot
from ..formats.traffic import SEND, Call, members_of

_LONGEST_CYCLE_TESTED = 32
# Some members of these finish before the others have arrived.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Wait(NamedTuple):
    """One call, as the whole job sees it."""

    arrived: dict[int, Call]
    absent: list[int]
    members: list[int]

    @property
    def call(self) -> Call:
        return next(iter(self.arrived.values()))


class WaitGraph:
    def __init__(
        self, snapshots: Mapping[int, RankSnapshot], done: Container[int], world_size: int
    ) -> None:
        """`done`: the ranks whose scripts have ended well."""
        self._snapshots = snapshots
        self._done = done
        by_key: dict[tuple[object, ...], Wait] = {}
        for rank, snapshot in snapshots.items():
            for call in snapshot.traffic.waits:
                key = _key(rank, call)
                if key not in by_key:
                    by_key[key] = Wait({}, [], members_of(call, rank, world_size))
                by_key[key].arrived[rank] = call
        self.waits: list[Wait] = []
        self.waits_of: dict[int, list[int]] = {}
        """For each rank that waits, its places in `waits`."""
        for wait in by_key.values():
            wait.absent.extend(self._absent_from(wait))
            for rank in wait.arrived:
                if wait.absent or not snapshots[rank].traffic.waits_are_guessed:
                    self.waits_of.setdefault(rank, []).append(len(self.waits))
            self.waits.append(wait)
        self._needed_by: dict[int, list[int]] = {}
        for at, wait in enumerate(self.waits):
            for rank in wait.absent:
                self._needed_by.setdefault(rank, []).append(at)

    def busy_ranks(self) -> list[int]:
        """Those that others wait for, and that wait for nobody."""
        return sorted(rank for rank in self._needed_by if rank not in self.waits_of)

    def waits_for(self, ranks: list[int]) -> list[Wait]:
        """The calls that these ranks hold up: first directly, then through other ranks."""
        found: dict[int, Wait] = {}
        queue, seen = list(ranks), set(ranks)
        for rank in queue:
            for at in self._needed_by.get(rank, ()):
                if at not in found:
                    found[at] = self.waits[at]
                    new = [other for other in found[at].arrived if other not in seen]
                    seen.update(new)
                    queue += new
        return list(found.values())

    def stuck_calls(self) -> list[Wait]:
        """Those that nobody is missing from, and whose ranks need nothing else."""

        def needs_nobody(rank: int) -> bool:
            own = self.waits_of.get(rank)
            return own is not None and not any(self.waits[at].absent for at in own)

        return [x for x in self.waits if not x.absent and all(map(needs_nobody, x.arrived))]

    def cycle(self) -> list[tuple[int, Wait]]:
        """One of them: each rank with the call in which it waits for the next. Empty if none."""
        held = self._held_by_a_cycle(without=None)
        path: dict[int, Wait] = {}
        rank = min(held, default=None)
        while rank is not None and rank not in path:
            own = (self.waits[at] for at in self.waits_of[rank])
            steps = [(wait, other) for wait in own for other in wait.absent if other in held]
            # Turning back as soon as we can keeps the cycle short.
            path[rank], rank = next((x for x in steps if x[1] in path), steps[0])
        return list(path.items())[list(path).index(rank) :] if rank is not None else []

    def in_every_cycle(self, ranks: list[int]) -> list[int]:
        """Ranks that keep to one order cannot deadlock, so one that strays is in every cycle."""
        if len(ranks) > _LONGEST_CYCLE_TESTED:
            return ranks
        return [rank for rank in ranks if not self._held_by_a_cycle(without=rank)]

    def _held_by_a_cycle(self, without: int | None) -> set[int]:
        """The ranks that would still wait if all that can go on did so."""
        missing = [len(wait.absent) for wait in self.waits]
        open_waits = {
            rank: sum(bool(missing[at]) for at in own)
            for rank, own in self.waits_of.items()
            if rank != without
        }
        free = [rank for rank in self._needed_by if not open_waits.get(rank)]
        for rank in free:
            for at in self._needed_by.get(rank, ()):
                missing[at] -= 1
                if missing[at]:
                    continue
                for waiter in self.waits[at].arrived.keys() & open_waits.keys():
                    open_waits[waiter] -= 1
                    if not open_waits[waiter]:
                        free.append(waiter)
        return {rank for rank, count in open_waits.items() if count}

    def _absent_from(self, wait: Wait) -> list[int]:
        first, call = next(iter(wait.arrived.items()))
        series = call.counterpart(first).series
        absent = []
        for rank in wait.members:
            seen = self._snapshots.get(rank)
            has_finished = seen and 0 < call.number <= seen.traffic.finished.get(series, 0)
            if rank not in wait.arrived and not has_finished:
                absent.append(rank)
        # A rank that has ended tells nothing of its collectives, so it may have done its part.
        if call.name in _ROOTED or not call.group:
            return [rank for rank in absent if rank not in self._done] or absent
        return absent


def _key(rank: int, call: Call) -> tuple[object, ...]:
    if call.is_a_transfer and call.peer is not None:
        ends = (rank, call.peer) if call.name == SEND else (call.peer, rank)
        return (call.group, ends, call.number)
    # With its members, since a script that makes its groups unevenly gives two of them one name.
    return (call.series, tuple(call.members), call.number)
