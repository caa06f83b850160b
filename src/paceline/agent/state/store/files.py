"""Snapshots on disk: a file for each rank's part, which has its name only while it is whole."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import time
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from ...formats import snapshot_header
from ...formats.snapshot_header import SnapshotHeader

FOLDER = "paceline-snapshots"
UNUSED = "unused"
"""Below a folder of snapshots: those that were set aside."""
SUPPLEMENTS = "supplements"
"""Below it too: snapshots of all that a trainer's checkpoint of the same step lacks."""

CHUNK = 16 << 20  # between two chunks, a signal can end the writing
_REST = 0.03
_NAME = re.compile("([0-9a-f]+)-step-([0-9]+)-")


class PartFile(NamedTuple):
    header: SnapshotHeader
    path: str

    def view_index(self) -> memoryview:
        return self._view()[snapshot_header.SIZE :][: self.header.index_size]

    def view_data(self) -> memoryview:
        return self._view()[_data_start(self.header) :]

    def is_intact(self) -> bool:
        try:
            index, data = self.view_index(), self.view_data()
        except OSError:
            return False
        is_complete = (len(index), len(data)) == (self.header.index_size, self.header.data_size)
        return is_complete and zlib.crc32(data, zlib.crc32(index)) == self.header.checksum

    def amend(self, header: SnapshotHeader) -> None:
        """Give it another header, if it is still there."""
        if header._replace(checksum=self.header.checksum) == self.header:
            return
        with contextlib.suppress(OSError), open(self.path, "r+b") as file:
            file.write(snapshot_header.encode(header._replace(checksum=self.header.checksum)))

    def _view(self) -> memoryview:
        with open(self.path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


class SnapshotListing(NamedTuple):
    parts: list[PartFile]
    unreadable: list[str]


def _data_start(header: SnapshotHeader) -> int:
    """At a page's boundary, so that every tensor is aligned."""
    pages = -(-header.index_size // snapshot_header.SIZE)
    return (1 + pages) * snapshot_header.SIZE


def steps_by_path(folder: str, training: str | None = None) -> dict[str, int]:
    """With the parts that were never finished. None stands for every training."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return {}
    matches = filter(None, map(_NAME.match, names))
    return {os.path.join(folder, x.string): int(x[2]) for x in matches if training in (None, x[1])}


def listing(folder: str, training: str | None = None) -> SnapshotListing:
    found = SnapshotListing([], [])
    for path in steps_by_path(folder, training):
        if not path.endswith(".snapshot"):
            continue
        try:
            with open(path, "rb") as file:
                header = snapshot_header.decode(file.read(snapshot_header.SIZE))
        except FileNotFoundError:  # another node has just removed it
            continue
        except OSError:
            header = None
        if header:
            found.parts.append(PartFile(header, path))
        else:
            found.unreadable.append(path)
    return found


def write(
    folder: str,
    header: SnapshotHeader,
    index: bytes | memoryview,
    data: Iterable[memoryview],
    gently_until: float = 0.0,
) -> PartFile:
    """The folder's parent must exist: a run that was deleted stays deleted.

    Until that moment, the disk gets it bit by bit, since one burst would hold up a step.
    """
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    name = f"{header.training}-step-{header.step}-{header.writer}-rank-{header.rank}"
    whole = os.path.join(folder, f"{name}.snapshot")
    partial = f"{whole}.{os.urandom(4).hex()}.partial"  # a rank and its agent may both write it
    try:
        with open(partial, "wb") as file:
            file.seek(snapshot_header.SIZE)
            file.write(bytes(index).ljust(_data_start(header) - snapshot_header.SIZE, b"\0"))
            checksum = zlib.crc32(index)
            for piece in data:
                for start in range(0, len(piece), CHUNK):
                    checksum = zlib.crc32(piece[start : start + CHUNK], checksum)
                    file.write(piece[start : start + CHUNK])
                    if time.monotonic() < gently_until:
                        os.fsync(file.fileno())
                        time.sleep(_REST)
            header = header._replace(checksum=checksum)
            file.seek(0)
            file.write(snapshot_header.encode(header))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, whole)
    finally:
        discard(partial)
    return PartFile(header, whole)


def has_all_of(folder: str, snapshot: SnapshotHeader) -> bool:
    parts = listing(folder, snapshot.training).parts
    return snapshot_header.is_whole(x.header for x in parts if x.header.id == snapshot.id)


def remove(folder: str, training: str, before_step: int) -> None:
    for path, step in steps_by_path(folder, training).items():
        if step < before_step:
            discard(path)


def set_aside(path: str) -> None:
    """State that is not used may yet be wanted."""
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.join(folder, UNUSED), exist_ok=True)
        os.rename(path, os.path.join(folder, UNUSED, name))


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
