"""Where a node's shared memory holds the shards of the node before it, and how its own fare.

The copies lie in the slots of local ranks that no node has. Only the agent fills them.
"""

from __future__ import annotations

import os
import struct
import time

from ...formats.snapshot_header import SnapshotId
from . import shared_memory
from .shared_memory import FilledSlot, Saving, Slot

MOST = 512
"""Ranks of a node, and so the local rank that stands for the first rank of the other node."""

_COUNT, _DUE, _OUTCOME = struct.Struct("<I"), struct.Struct("<d"), struct.Struct("<qI?")
_COUNT_AT, _DUE_AT, _OUTCOME_AT = 4032, 4040, 4048  # in the first page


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
        os.pwrite(fd, _OUTCOME.pack(-1, 0, False), _OUTCOME_AT)
        os.pwrite(fd, _DUE.pack(time.monotonic() if has_a_next_node else 0.0), _DUE_AT)


def due_at(fd: int) -> float | None:
    """When the agent will send another, by the monotonic clock. None if there is no next node."""
    return _DUE.unpack(_read(fd, _DUE, _DUE_AT))[0] or None


def sending(fd: int, snapshot: SnapshotId) -> Saving:
    step, writer, is_done = _OUTCOME.unpack(_read(fd, _OUTCOME, _OUTCOME_AT))
    if (step, writer) != (snapshot.step, int(snapshot.writer, 16)):
        return Saving.UNDER_WAY
    return Saving.DONE if is_done else Saving.FAILED


def end_sending(fd: int, snapshot: SnapshotId, is_done: bool, rest: float) -> None:
    os.pwrite(fd, _DUE.pack(time.monotonic() + rest), _DUE_AT)
    os.pwrite(fd, _OUTCOME.pack(snapshot.step, int(snapshot.writer, 16), is_done), _OUTCOME_AT)


def _count(fd: int) -> int:
    return int(_COUNT.unpack(_read(fd, _COUNT, _COUNT_AT))[0])


def _read(fd: int, field: struct.Struct, at: int) -> bytes:
    return os.pread(fd, field.size, at).ljust(field.size, b"\0")
