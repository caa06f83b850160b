"""Where a node's shared memory holds the shards of the node before it, and how its own fare.

The copies lie in the slots of local ranks that no node has. Only the agent fills them.
"""

from __future__ import annotations

import os
import struct
import time

from ...formats.snapshot_header import SnapshotId
from . import shared_memory
from .shared_memory import SENDS, FilledSlot, Slot

MOST = 512
"""Ranks of a node, and so the local rank that stands for the first rank of the other node."""

_COUNT, _COUNT_AT = struct.Struct("<I"), 4032  # in the first page


def pairs(fd: int, local_rank: int) -> list[list[Slot]]:
    return shared_memory.pairs(fd, MOST + local_rank)


def make_room_for(fd: int, ranks: int) -> None:
    os.pwrite(fd, _COUNT.pack(max(ranks, _count(fd))), _COUNT_AT)


def filled(fd: int, first: int = 0) -> list[FilledSlot]:
    return shared_memory.filled_slots(fd, range(MOST + first, MOST + _count(fd)))


def free(fd: int, training: str, but: int = 0) -> None:
    """`but`: those of that many ranks stay."""
    for part in filled(fd, but):
        if part.header.training == training:
            part.slot.free()


def reset(fd: int, has_a_next_node: bool) -> None:
    """Before an attempt."""
    if shared_memory.is_usable(fd):
        shared_memory.end_saving(fd, SnapshotId(-1, "0"), False, SENDS)
        shared_memory.set_save_due_at(fd, time.monotonic() if has_a_next_node else 0.0, SENDS)


def end_sending(fd: int, snapshot: SnapshotId, is_done: bool, rest: float) -> None:
    shared_memory.set_save_due_at(fd, time.monotonic() + rest, SENDS)
    shared_memory.end_saving(fd, snapshot, is_done, SENDS)


def _count(fd: int) -> int:
    return int(shared_memory.read(fd, _COUNT, _COUNT_AT)[0])
