"""Sends one snapshot of a node's ranks to the next node."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..state.store.shared_memory import FilledSlot
from ..system.line import Line
from .wire import Confirmed, Offer, ShardPart, ShardsWanted

_CHUNK = 4 << 20  # the timeout holds for each
_TIME_TO_ALLOCATE = 600.0


class RefusedError(Exception):
    """To try again at once would not help. The text can follow "since"."""


def send(
    line: Line, attempt: str, parts: Sequence[FilledSlot], held: Sequence[FilledSlot]
) -> float:
    """`held`: all that the node has of that training. Return for how long the network was busy."""
    offered = [
        ShardPart(part.header, [x.header for x in held if x.header.share == part.header.share])
        for part in parts
    ]
    line.send(Offer(attempt, offered))
    wanted = line.receive(ShardsWanted, _TIME_TO_ALLOCATE)
    if wanted.problem:
        raise RefusedError(wanted.problem)
    began = time.monotonic()
    for local_rank in wanted.local_ranks:
        for piece in (parts[local_rank].view_index(), parts[local_rank].view_data()):
            for start in range(0, len(piece), _CHUNK):
                line.socket.sendall(piece[start : start + _CHUNK])
    line.receive(Confirmed)
    # A rank clears the header before it touches the rest, so this look vouches for all.
    if not all((now := part.slot.header()) and now.id == part.header.id for part in parts):
        raise RefusedError("")
    line.send(Confirmed())
    line.receive(Confirmed)
    return time.monotonic() - began
