"""Finds a training's snapshots, and brings the chosen one to the ranks that lack it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

from ..formats.origin import Origin, Witness
from ..formats.snapshot_header import SnapshotHeader, SnapshotId, is_whole
from . import passing, reach
from .interface import Loop, Resharded, WorkerHandle
from .passing import Parcel
from .reach import Reachable, is_own
from .store import files
from .store.files import PartFile
from .store.shared_memory import FilledSlot

OWN = -1
"""In place of a share: the rank's own part holds the array."""

StoredPart = Union[FilledSlot, PartFile]


class FoundSnapshot(NamedTuple):
    header: SnapshotHeader
    source: str
    """In words."""
    is_own: bool
    """It has this very rank's part. Otherwise it has another's, with that one's random state."""
    pickles: memoryview
    data: dict[int, memoryview]
    is_in_memory: bool = False
    resharded: Resharded | None = None
    """In place of `pickles` and `data`, if another number of ranks took it."""


def on_disk(worker: WorkerHandle, folders: Sequence[str]) -> list[PartFile]:
    parts = []
    for folder in dict.fromkeys(folders):
        listing = files.listing(folder)
        parts += listing.parts
        _warn_of_damage(worker, listing.unreadable)
    return parts


class Finder:
    """Make and use it on every rank. All come to the same result."""

    def __init__(self, worker: WorkerHandle, loop: Loop, parts: Sequence[StoredPart]) -> None:
        """`parts`: those of one training that this rank reaches, with those in memory first."""
        self._worker = worker
        self._loop, self._ranks = loop, loop.ranks
        self._parts = list(parts)
        self._lost: dict[SnapshotId, tuple[SnapshotHeader, str]] = {}
        """Sharded snapshots that were once whole, with the reason why they are of no use."""

    def reachable(self) -> list[Reachable]:
        by_rank = self._ranks.gather([_brief(part.header) for part in self._parts])
        found = reach.snapshots(by_rank)
        whole = {x.header.id for x in found}
        for header in (x for headers in by_rank for x in headers):
            if header.is_everywhere and not header.shares and header.id not in whole:
                self._lost.setdefault(header.id, (header, "no rank reaches some of its shards"))
        return found

    def loss_beyond(self, step: int, is_a_snapshot: bool = False) -> str:
        """Why training goes on from that step, and not a later one. It can follow "since".

        It is no loss to go back to the last snapshot that was copied to the next node.
        """
        header, reason = self._lost[max(self._lost)] if self._lost else (None, "")
        if header is None or step >= (header.previous_step if is_a_snapshot else header.step):
            return ""
        return f"the snapshot of step {header.step} is sharded, and {reason}"

    def fetch(self, chosen: Reachable) -> FoundSnapshot | None:
        """None if it is of no use after all, and is then no longer reachable."""
        ranks = self._ranks
        needed = self._shares(chosen) if chosen.header.shares else self._shards(chosen)
        damaged = [x.path for x in needed if isinstance(x, PartFile) and not x.is_intact()]
        if damaged := sorted({path for paths in ranks.gather(damaged) for path in paths}):
            _warn_of_damage(self._worker, damaged)
            self._parts = [x for x in self._parts if getattr(x, "path", "") not in damaged]
            return None
        if chosen.header.shares:
            return self._fetch_shares(chosen, needed)
        if chosen.header.world_size != ranks.size:
            return self._reshard(chosen, needed)
        parcels = {part.header.rank: _parcel([part]) for part in needed}
        own, source = parcels.pop(ranks.rank, None), _source(needed)
        if len(chosen.holders) < ranks.size and (sent := passing.to_each_rank(ranks, parcels)):
            own, source = sent, f"a snapshot that rank {chosen.suppliers[ranks.rank]} sent"
        assert own
        return _opened(own, chosen, source, True)

    def _shards(self, chosen: Reachable) -> list[StoredPart]:
        """The parts that this rank is to read."""
        parts = [part for part in self._parts if part.header.id == chosen.header.id]
        parts.sort(key=lambda part: reach.merit(part.header))
        best = {part.header.rank: part for part in parts}
        return [best[old] for old, rank in enumerate(chosen.suppliers) if rank == self._ranks.rank]

    def _reshard(self, chosen: Reachable, parts: Sequence[StoredPart]) -> FoundSnapshot | None:
        ranks, old_size = self._ranks, chosen.header.world_size
        views = {part.header.rank: (part.view_index(), part.view_data()) for part in parts}
        if (resharded := self._loop.arrays.reshard(ranks, views)) is None:
            reason = f"its {old_size} shards cannot be cut anew for another number of ranks"
            self._lost[chosen.header.id] = chosen.header, reason
            self._parts = [x for x in self._parts if x.header.id != chosen.header.id]
            return None
        firsts = ranks.gather((parts[0].header, _source(parts)) if parts else None)
        header, source = next(filter(None, firsts))
        source += f" that {old_size} ranks took" if old_size > 1 else " that one rank took"
        return FoundSnapshot(header, source, False, memoryview(b""), {}, resharded=resharded)

    def _shares(self, chosen: Reachable) -> list[StoredPart]:
        """A part for each share. The first is this rank's own, if it has one."""
        parts = [part for part in self._parts if part.header.id == chosen.header.id]
        own = [x for x in parts if is_own(x.header, self._ranks.rank, self._ranks.size)][:1]
        if self._ranks.rank not in chosen.holders:
            return []
        for first in [*own, *parts]:
            alike = [x for x in [*own, *parts] if x.header.layout == first.header.layout]
            if is_whole(part.header for part in alike):
                break
        by_share: dict[int, StoredPart] = {}
        for part in alike:
            by_share.setdefault(part.header.share, part)
        return list(by_share.values())

    def _fetch_shares(self, chosen: Reachable, parts: Sequence[StoredPart]) -> FoundSnapshot:
        ranks, held = self._ranks, _parcel(parts) if parts else None
        if len(chosen.holders) < ranks.size:
            sent, sender = passing.to_each_node(
                ranks, self._worker.local_rank, chosen.holders, held
            )
            if held is None:
                return _opened(sent, chosen, f"a snapshot that rank {sender} sent", False)
        assert held
        return _opened(held, chosen, _source(parts), is_own(held.header, ranks.rank, ranks.size))


def _parcel(parts: Sequence[StoredPart]) -> Parcel:
    pieces = [parts[0].view_index(), *(part.view_data() for part in parts)]
    is_in_memory = not any(isinstance(part, PartFile) for part in parts)
    return Parcel(parts[0].header, pieces, [part.header.share for part in parts], is_in_memory)


def _opened(parcel: Parcel, chosen: Reachable, source: str, is_own: bool) -> FoundSnapshot:
    index, *pieces = parcel.pieces
    data = {**dict(zip(parcel.shares, pieces)), OWN: pieces[0]}
    # A kill may have come between two ranks' notes of it, and all must keep one cadence.
    header = parcel.header._replace(interval=chosen.header.interval)
    return FoundSnapshot(header, source, is_own, index, data, parcel.is_in_memory)


def _source(parts: Sequence[StoredPart]) -> str:
    file = next((part.path for part in parts if isinstance(part, PartFile)), None)
    return f"a snapshot in {file.rpartition('/')[0] if file else 'memory'}"


_NOBODY, _SOME_WITNESS = Origin("", 0), Witness()


def _brief(header: SnapshotHeader) -> SnapshotHeader:
    """On a shared disk every rank reaches every part, and tells all the others of each."""
    return header._replace(origin=_NOBODY, witness=header.witness and _SOME_WITNESS)


def _warn_of_damage(worker: WorkerHandle, paths: Sequence[str]) -> None:
    for path in paths:
        worker.warn(f"{path} is damaged, so that snapshot is skipped")
