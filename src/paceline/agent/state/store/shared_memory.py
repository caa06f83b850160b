"""The memory that an agent keeps for its workers, and that outlives each of them.

It is one file with no name, so the kernel frees it with its last descriptor, also after SIGKILL,
and the size of /dev/shm does not limit it. The file is sparse. Each slot has a fixed place in it,
and takes memory only as far as it is filled.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from ...formats import snapshot_header
from ...formats.snapshot_header import SnapshotHeader, SnapshotId

KEPT_TRAININGS = 4
"""A script that trains more often than this keeps the snapshots of its latest trainings."""

_NAME, _CLOSE_ON_EXEC = "paceline-snapshots", 1
_MOST_PROCS = 1024
_SLOT_SIZE = 1 << 40
_INDEX_ROOM = 1 << 36
_BOOKMARKS = (1 + KEPT_TRAININGS * 2 * _MOST_PROCS) * _SLOT_SIZE
_SIZE = _BOOKMARKS + _SLOT_SIZE
_DUE, _OUTCOME = struct.Struct("<d"), struct.Struct("<qI?")
SENDS, SAVES = 4040, 4072
"""Where the first page says how the agent's copies to the next node stand, and its saves to disk.

Each place holds when the next one is due, and then the outcome of the last."""


class Saving(IntEnum):
    """How the agent's save or copy stands. Of all nodes, the highest counts."""

    DONE = 0
    FAILED = 1
    UNDER_WAY = 2


def create() -> int:
    """Where the system has no such files, the result is one that `is_usable` refuses."""
    fd = _file_with_no_name()
    if fd < 0:
        return os.open(os.devnull, os.O_RDWR)
    with contextlib.suppress(OSError):  # `ulimit -f` counts this file too
        os.ftruncate(fd, _SIZE)
    return fd


def _file_with_no_name() -> int:
    """Negative if there is none."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME)
    try:  # a Python that was built for an old libc, as conda's is, may well run on a new one
        import ctypes

        return int(ctypes.CDLL(None).memfd_create(_NAME.encode(), _CLOSE_ON_EXEC))
    except (ImportError, AttributeError):
        return -1


def is_usable(fd: int) -> bool:
    return os.fstat(fd).st_size == _SIZE


def bytes_in_use(fd: int) -> int:
    return os.fstat(fd).st_blocks * 512


def first_page(fd: int) -> mmap.mmap:
    """No slot uses it."""
    return mmap.mmap(fd, mmap.PAGESIZE)


def read(fd: int, field: struct.Struct, at: int) -> tuple[Any, ...]:
    return field.unpack(os.pread(fd, field.size, at).ljust(field.size, b"\0"))


def save_due_at(fd: int, place: int = SAVES) -> float | None:
    """By the monotonic clock. None until a training has begun, or if there is no next node."""
    return read(fd, _DUE, place)[0] or None


def set_save_due_at(fd: int, at: float, place: int = SAVES) -> None:
    if is_usable(fd):
        os.pwrite(fd, _DUE.pack(at), place)


def saving(fd: int, snapshot: SnapshotId, place: int = SAVES) -> Saving:
    step, writer, is_done = read(fd, _OUTCOME, place + _DUE.size)
    if (step, writer) != (snapshot.step, int(snapshot.writer, 16)):
        return Saving.UNDER_WAY
    return Saving.DONE if is_done else Saving.FAILED


def end_saving(fd: int, snapshot: SnapshotId, is_done: bool, place: int = SAVES) -> None:
    outcome = _OUTCOME.pack(snapshot.step, int(snapshot.writer, 16), is_done)
    os.pwrite(fd, outcome, place + _DUE.size)


def bookmark_at(local_rank: int) -> int:
    return _BOOKMARKS + local_rank * (_SLOT_SIZE // _MOST_PROCS)


def write_all(fd: int, data: bytes, at: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(fd, memoryview(data)[written:], at + written)


def pairs(fd: int, local_rank: int) -> list[list[Slot]]:
    """A pair for each training. A rank writes its two by turns, so that a kill leaves one whole."""
    places = range(KEPT_TRAININGS if is_usable(fd) else 0)
    firsts = (1 + (place * _MOST_PROCS + local_rank) * 2 for place in places)
    return [[Slot(fd, number * _SLOT_SIZE) for number in (first, first + 1)] for first in firsts]


def filled_slots(fd: int, local_ranks: Iterable[int]) -> list[FilledSlot]:
    slots = (slot for rank in local_ranks for pair in pairs(fd, rank) for slot in pair)
    return [FilledSlot(header, slot) for slot in slots if (header := slot.header())]


class Slot:
    """Room for one rank's part of a snapshot. It counts as empty while it has no header."""

    def __init__(self, fd: int, start: int) -> None:
        self._fd = fd
        self.start = start

    def header(self) -> SnapshotHeader | None:
        return snapshot_header.decode(os.pread(self._fd, snapshot_header.SIZE, self.start))

    def set_header(self, header: SnapshotHeader) -> None:
        os.pwrite(self._fd, snapshot_header.encode(header), self.start)

    def clear(self) -> None:
        os.pwrite(self._fd, bytes(8), self.start)

    def free(self) -> None:
        """Give its memory back."""
        self.clear()
        with contextlib.suppress(OSError), mmap.mmap(self._fd, _SLOT_SIZE, offset=self.start) as x:
            x.madvise(mmap.MADV_REMOVE)

    def write_index(self, index: bytes) -> None:
        write_all(self._fd, index, self.start + snapshot_header.SIZE)

    def allocate(self, size: int) -> mmap.mmap:
        """A lack of memory is an OSError here, and so no SIGBUS in the middle of a copy."""
        start = self.start + _INDEX_ROOM
        os.posix_fallocate(self._fd, start, max(size, 1))
        return mmap.mmap(self._fd, max(size, 1), offset=start)

    def view_index(self, size: int) -> memoryview:
        return self._view(0, snapshot_header.SIZE + size)[snapshot_header.SIZE :]

    def view_data(self, size: int) -> memoryview:
        return self._view(_INDEX_ROOM, size)

    def _view(self, offset: int, size: int) -> memoryview:
        start = self.start + offset
        mapping = mmap.mmap(self._fd, max(size, 1), access=mmap.ACCESS_COPY, offset=start)
        return memoryview(mapping)[:size]


class FilledSlot(NamedTuple):
    header: SnapshotHeader
    slot: Slot

    def view_index(self) -> memoryview:
        return self.slot.view_index(self.header.index_size)

    def view_data(self) -> memoryview:
        return self.slot.view_data(self.header.data_size)
