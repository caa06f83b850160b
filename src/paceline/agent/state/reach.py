"""Which snapshots the ranks can put together from the parts that each of them reaches. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..formats.snapshot_header import SnapshotHeader, SnapshotId, is_whole
from .resume import Candidate


class Reachable(NamedTuple):
    header: SnapshotHeader
    """Of any of its parts."""
    is_exact: bool
    """Every rank has its own part, with its random state and buffers."""
    is_witnessed: bool
    holders: list[int]
    """The ranks that can load it without help."""
    suppliers: Sequence[int] = ()
    """Of sharded state: for each of its parts, the rank that is to read it."""

    def as_a_candidate(self, path: str = "") -> Candidate:
        header = self.header
        return Candidate(
            header.step,
            path,
            self.is_exact,
            self.is_witnessed,
            previous_step=header.previous_step,
            slack=header.interval,
        )


def snapshots(by_rank: Sequence[Sequence[SnapshotHeader]]) -> list[Reachable]:
    """The oldest first. `by_rank` holds the parts in each rank's node's memory and on its disk."""
    ids = sorted({header.id for headers in by_rank for header in headers})
    return list(filter(None, (_judge(snapshot, by_rank) for snapshot in ids)))


def is_own(header: SnapshotHeader, rank: int, world_size: int) -> bool:
    return (header.rank, header.world_size) == (rank, world_size)


def _judge(snapshot: SnapshotId, reachable: Sequence[Sequence[SnapshotHeader]]) -> Reachable | None:
    by_rank = [[x for x in headers if x.id == snapshot] for headers in reachable]
    parts = [header for headers in by_rank for header in headers]
    if not parts[0].shares:
        return _judge_shards(parts[0], by_rank)
    ranks = range(len(reachable))
    own = [[x for x in by_rank[rank] if is_own(x, rank, len(ranks))] for rank in ranks]
    is_exact = all(own)
    is_witnessed = all(any(x.witness is not None for x in headers) for headers in own)
    if parts[0].is_rescued:  # the dead have seen nothing
        is_witnessed = any(x.witness is not None for x in parts)
        if len({x.layout for x in parts}) > 1:
            return None
    holders = [rank for rank in ranks if is_whole(by_rank[rank])]
    if len({header.layout for header in parts}) > 1 and not (is_exact and holders == list(ranks)):
        return None  # the ranks' weights differ, so none can stand in for another
    if holders and (is_exact or any(header.is_trusted for header in parts)):
        return Reachable(parts[0], is_exact, is_witnessed, holders)
    return None


def merit(header: SnapshotHeader) -> tuple[bool, bool]:
    """Among copies of one part: whether it has its witness, and whether it is in memory."""
    return header.witness is not None, not header.checksum


def _judge_shards(
    header: SnapshotHeader, by_rank: Sequence[Sequence[SnapshotHeader]]
) -> Reachable | None:
    """Every part must be somewhere, but not where it was, nor need the ranks be as many."""
    offers: dict[int, list[tuple[tuple[bool, bool], int]]] = {}
    for rank, headers in enumerate(by_rank):
        for part in headers:
            offers.setdefault(part.rank, []).append((merit(part), rank))
    if len(offers) < header.world_size:
        return None
    suppliers = []
    for old, found in sorted(offers.items()):
        best = max(found)[0]
        able = [rank for its_merit, rank in found if its_merit == best]
        heir = old * len(by_rank) // header.world_size
        suppliers.append(heir if heir in able else able[old % len(able)])
    if header.world_size != len(by_rank):
        return Reachable(header, False, False, [], suppliers)
    is_witnessed = all(max(found)[0][0] for found in offers.values())
    holders = [rank for rank, supplier in enumerate(suppliers) if rank == supplier]
    return Reachable(header, True, is_witnessed, holders, suppliers)
