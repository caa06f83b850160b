"""Which snapshot the ranks go on from, given what each of them can reach. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..formats.snapshot_header import Header, Identity, is_whole


class Choice(NamedTuple):
    header: Header
    """Of any of its parts."""
    is_exact: bool
    """Every rank has its own part, with its random state and buffers."""
    holders: list[int]
    """The ranks that can load it without help."""


def choose(reachable: Sequence[Sequence[Header]]) -> Choice | None:
    """`reachable[rank]` holds the parts in that rank's node's memory and on its disk."""
    identities = sorted({header.identity for headers in reachable for header in headers})
    usable = list(filter(None, (_judge(identity, reachable) for identity in identities)))
    if not usable:
        return None
    newest = usable[-1]
    if not newest.is_exact:
        # A rank died in mid-copy. One snapshot further back, nothing is missing.
        for choice in reversed(usable):
            if choice.is_exact and choice.header.step >= newest.header.previous_step:
                return choice
    return newest


def is_own(header: Header, rank: int, world_size: int) -> bool:
    return (header.rank, header.world_size) == (rank, world_size)


def _judge(identity: Identity, reachable: Sequence[Sequence[Header]]) -> Choice | None:
    by_rank = [[x for x in headers if x.identity == identity] for headers in reachable]
    parts = [header for headers in by_rank for header in headers]
    ranks = range(len(reachable))
    is_exact = all(any(is_own(x, rank, len(ranks)) for x in by_rank[rank]) for rank in ranks)
    if not parts[0].shares:
        return Choice(parts[0], True, list(ranks)) if is_exact else None
    holders = [rank for rank in ranks if is_whole(by_rank[rank])]
    if holders and (is_exact or any(header.is_trusted for header in parts)):
        return Choice(parts[0], is_exact, holders)
    return None
