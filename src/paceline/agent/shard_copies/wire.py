"""What a node says to the next one.

`Offer` is answered with `ShardsWanted`. Then come the index and the data of each wanted part. Last,
the receiver, the sender and the receiver again each say `Confirmed`: that all has arrived, that it
was not overwritten as it was sent, and that the copy now counts.
"""

from typing import NamedTuple

from ..formats.snapshot_header import SnapshotHeader

SERVICE = "shards"


class ShardPart(NamedTuple):
    header: SnapshotHeader
    spares: list[SnapshotHeader]
    """What else its rank holds. Until all nodes have the new copy, that one is needed."""


class Offer(NamedTuple):
    attempt: str
    parts: list[ShardPart]
    """By local rank."""


class ShardsWanted(NamedTuple):
    local_ranks: list[int]
    problem: str = ""
    """Why it takes none. It can follow "since"."""


class Confirmed(NamedTuple):
    pass
