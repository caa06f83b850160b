"""Finds a training's snapshots, and brings the chosen one to the ranks that lack it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

from ..formats.origin import Origin, Witness
from ..formats.snapshot_header import SnapshotHeader, is_whole
from . import reach
from .interface import Ranks, WorkerHandle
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


def on_disk(worker: WorkerHandle, folders: Sequence[str]) -> list[PartFile]:
    parts = []
    for folder in dict.fromkeys(folders):
        listing = files.listing(folder)
        parts += listing.parts
        _warn_of_damage(worker, listing.unreadable)
    return parts


class Finder:
    """Make and use it on every rank. All come to the same result."""

    def __init__(self, worker: WorkerHandle, ranks: Ranks, parts: Sequence[StoredPart]) -> None:
        """`parts`: those of one training that this rank reaches, with those in memory first."""
        self._worker = worker
        self._ranks = ranks
        self._parts = list(parts)
        self.unusable = ""
        """Why the newest snapshot is out of reach, if the ranks have changed."""

    def reachable(self) -> list[Reachable]:
        by_rank = self._ranks.gather([_brief(part.header) for part in self._parts])
        found = reach.snapshots(by_rank)
        settled = [
            x.step for headers in by_rank for x in headers if x.is_everywhere and not x.shares
        ]
        if settled and not found:
            self.unusable = (
                f"the snapshot of step {max(settled)} is sharded, and the ranks are no longer "
                "those that took it"
            )
        return found

    def fetch(self, chosen: Reachable) -> FoundSnapshot | None:
        """None if a part of it is damaged, which is then no longer reachable."""
        ranks, needed = self._ranks, self._needed(chosen)
        damaged = [x.path for x in needed if isinstance(x, PartFile) and not x.is_intact()]
        if damaged := sorted({path for paths in ranks.gather(damaged) for path in paths}):
            _warn_of_damage(self._worker, damaged)
            self._parts = [x for x in self._parts if getattr(x, "path", "") not in damaged]
            return None
        found = None
        if ranks.rank in chosen.holders:
            first = needed[0]
            file = next((x.path for x in needed if isinstance(x, PartFile)), None)
            source = f"a snapshot in {file.rpartition('/')[0] if file else 'memory'}"
            data = {part.header.share: part.view_data() for part in needed}
            data[OWN] = data[first.header.share]
            own = is_own(first.header, ranks.rank, ranks.size)
            # A kill may have come between two ranks' notes of it, and all must keep one cadence.
            header = first.header._replace(interval=chosen.header.interval)
            found = FoundSnapshot(header, source, own, first.view_index(), data, not file)
        if len(chosen.holders) < ranks.size:
            passed_on = self._pass_on(found, chosen)
            found = found or passed_on
        assert found
        return found

    def _needed(self, chosen: Reachable) -> list[StoredPart]:
        """A part for each share. The first is this rank's own, if it has one."""
        parts = [part for part in self._parts if part.header.id == chosen.header.id]
        own = [x for x in parts if is_own(x.header, self._ranks.rank, self._ranks.size)][:1]
        if not chosen.header.shares:
            return own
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

    def _pass_on(self, found: FoundSnapshot | None, chosen: Reachable) -> FoundSnapshot:
        """From the first rank that holds it. Every rank takes part in a broadcast."""
        sender = chosen.holders[0]
        pieces = [found.pickles, *found.data.values()] if found else []
        description = (list(found.data) if found else [], [len(piece) for piece in pieces])
        shares, sizes = self._ranks.gather(description)[sender]
        if self._ranks.rank != sender:
            pieces = [memoryview(bytearray(size)) for size in sizes]
        for piece in pieces:
            self._ranks.broadcast(piece, sender)
        source = f"a snapshot that rank {sender} sent"
        return FoundSnapshot(chosen.header, source, False, pieces[0], dict(zip(shares, pieces[1:])))


_NOBODY, _SOME_WITNESS = Origin("", 0), Witness()


def _brief(header: SnapshotHeader) -> SnapshotHeader:
    """On a shared disk every rank reaches every part, and tells all the others of each."""
    return header._replace(origin=_NOBODY, witness=header.witness and _SOME_WITNESS)


def _warn_of_damage(worker: WorkerHandle, paths: Sequence[str]) -> None:
    for path in paths:
        worker.warn(f"{path} is damaged, so that snapshot is skipped")
