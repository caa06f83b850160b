"""Where each rank keeps its own small state after every step, for a survivor to find."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from . import shared_memory

_HEAD = struct.Struct("<8sqqqIq")
_RANGE = struct.Struct("hhqqi4x")  # struct flock
_LOCK_THIS_DESCRIPTION = 37  # F_OFD_SETLK, which a Python that was built for an old libc lacks


class Bookmark(NamedTuple):
    writer: bytes
    pid: int
    step: int = -1
    """-1 from the end of a step until its bookmark is complete."""
    spare: int = 0
    """Where the slot begins that the rank's next snapshot would overwrite."""
    digest: int = 0
    """Of a sample of the replicated state."""
    size: int = 0


def write(fd: int, local_rank: int, bookmark: Bookmark, own: bytes = b"") -> None:
    """The head comes last, so that a kill leaves no half."""
    start = shared_memory.bookmark_at(local_rank)
    shared_memory.write_all(fd, own, start + _HEAD.size)
    os.pwrite(fd, _HEAD.pack(*bookmark._replace(size=len(own))), start)


def read(fd: int, local_rank: int) -> Bookmark:
    return Bookmark(*_HEAD.unpack(os.pread(fd, _HEAD.size, shared_memory.bookmark_at(local_rank))))


def own_state(fd: int, local_rank: int) -> bytes:
    start = shared_memory.bookmark_at(local_rank) + _HEAD.size
    return os.pread(fd, read(fd, local_rank).size, start)


@contextlib.contextmanager
def claimed(fd: int, local_rank: int) -> Iterator[bool]:
    """Whether no other process is filling that rank's slot. The claim ends with its process."""
    with open(f"/proc/self/fd/{fd}", "r+b", buffering=0) as file:  # all workers share `fd`'s locks
        try:
            wanted = _RANGE.pack(fcntl.F_WRLCK, os.SEEK_SET, local_rank, 1, 0)
            fcntl.fcntl(file, _LOCK_THIS_DESCRIPTION, wanted)
        except BlockingIOError:
            yield False
        else:
            yield True
