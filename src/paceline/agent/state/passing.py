"""Brings a snapshot's parts to the ranks that do not reach them. Call these on every rank."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

from ..formats.snapshot_header import SnapshotHeader
from .interface import Ranks
from .store import shared_memory


class Parcel(NamedTuple):
    header: SnapshotHeader
    pieces: list[memoryview]
    """The index, and then the data of each share."""
    shares: list[int]
    is_in_memory: bool


class _Label(NamedTuple):
    header: SnapshotHeader
    sizes: list[int]
    shares: list[int]
    is_in_memory: bool

    def open(self, room: mmap.mmap) -> Parcel:
        pieces = [memoryview(room)[at : at + x] for at, x in zip(self.starts, self.sizes)]
        return Parcel(self.header, pieces, self.shares, self.is_in_memory)

    @property
    def starts(self) -> list[int]:
        """Each at a page's boundary, so that every tensor is aligned. The last is the end."""
        rounded = ((size // mmap.PAGESIZE + 1) * mmap.PAGESIZE for size in self.sizes)
        return [0, *itertools.accumulate(rounded)]


def _label(parcel: Parcel) -> _Label:
    sizes = [len(piece) for piece in parcel.pieces]
    return _Label(parcel.header, sizes, parcel.shares, parcel.is_in_memory)


def to_each_rank(ranks: Ranks, outgoing: dict[int, Parcel]) -> Parcel | None:
    """`outgoing`: by the rank that is to get it. Return the one for this rank, if there is one."""
    sent = [(rank, piece) for rank, parcel in outgoing.items() for piece in parcel.pieces]
    labels = ranks.gather({rank: _label(parcel) for rank, parcel in outgoing.items()})
    for sender, its_labels in enumerate(labels):
        if label := its_labels.get(ranks.rank):
            parcel = label.open(mmap.mmap(-1, label.starts[-1], mmap.MAP_PRIVATE))
            ranks.exchange(sent, [(sender, piece) for piece in parcel.pieces])
            return parcel
    ranks.exchange(sent, [])
    return None


def to_each_node(
    ranks: Ranks, local_rank: int, holders: Sequence[int], held: Parcel | None
) -> tuple[Parcel, int]:
    """The same state for all ranks but the `holders`. Return this rank's, and who has sent it.

    A node's first rank receives it into memory that the others map too, and that goes with them.
    """
    first = ranks.rank - local_rank
    everyone = ranks.gather((held and _label(held), first))
    lacking = sorted({its_first for label, its_first in everyone if label is None})
    sender = holders[lacking.index(first) % len(holders)] if held is None else ranks.rank
    label = everyone[sender][0]
    assert label
    size, is_the_first, room = label.starts[-1], held is None and local_rank == 0, None
    with contextlib.ExitStack() as stack:
        path = ""
        with contextlib.suppress(OSError):
            if is_the_first:
                stack.callback(os.close, fd := shared_memory.create())
                os.posix_fallocate(fd, 0, size)
                room, path = mmap.mmap(fd, size), f"/proc/{os.getpid()}/fd/{fd}"
        path = ranks.gather(path)[first]
        if held is None and not is_the_first:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                room = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        is_receiving = held is None and (is_the_first or room is None)
        wishes = ranks.gather(sender if is_receiving else None)
    parcel = held or label.open(room or mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    receivers = [rank for rank, wish in enumerate(wishes) if wish == ranks.rank]
    ranks.exchange(
        [(rank, piece) for rank in receivers for piece in parcel.pieces],
        [(sender, piece) for piece in parcel.pieces if is_receiving],
    )
    ranks.gather(None)  # it has arrived on every node
    return parcel, sender
