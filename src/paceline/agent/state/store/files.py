"""Snapshots on disk: a file for each rank's part, which has its name only while it is whole."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from ...formats import snapshot_header
from ...formats.snapshot_header import Header

FOLDER = "paceline-snapshots"

_CHUNK = 16 << 20  # between two chunks, a signal can end the writing


class PartFile(NamedTuple):
    header: Header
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

    def _view(self) -> memoryview:
        with open(self.path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


class Listing(NamedTuple):
    parts: list[PartFile]
    unreadable: list[str]


def _data_start(header: Header) -> int:
    """At a page's boundary, so that every tensor is aligned."""
    pages = -(-header.index_size // snapshot_header.SIZE)
    return (1 + pages) * snapshot_header.SIZE


def _paths(folder: str, series: int) -> list[str]:
    """With those of parts that were never finished."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    return [os.path.join(folder, x) for x in names if re.match(f"{series}-step-[0-9]+-", x)]


def listing(folder: str, series: int) -> Listing:
    found = Listing([], [])
    for path in _paths(folder, series):
        if not path.endswith(".snapshot"):
            continue
        header = None
        with contextlib.suppress(OSError), open(path, "rb") as file:
            header = snapshot_header.decode(file.read(snapshot_header.SIZE))
        if header:
            found.parts.append(PartFile(header, path))
        else:
            found.unreadable.append(path)
    return found


def write(
    folder: str, header: Header, index: bytes | memoryview, data: Iterable[memoryview]
) -> None:
    """The folder's parent must exist: a run that was deleted stays deleted."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    name = f"{header.series}-step-{header.step}-{header.writer}-rank-{header.rank}"
    partial = os.path.join(folder, f"{name}.partial")
    try:
        with open(partial, "wb") as file:
            file.seek(snapshot_header.SIZE)
            file.write(bytes(index).ljust(_data_start(header) - snapshot_header.SIZE, b"\0"))
            checksum = zlib.crc32(index)
            for piece in data:
                for start in range(0, len(piece), _CHUNK):
                    checksum = zlib.crc32(piece[start : start + _CHUNK], checksum)
                    file.write(piece[start : start + _CHUNK])
            file.seek(0)
            file.write(snapshot_header.encode(header._replace(checksum=checksum)))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, os.path.join(folder, f"{name}.snapshot"))
    finally:
        _remove(partial)


def prune(folder: str, series: int, kept: snapshot_header.Identity) -> None:
    """Remove what is older than that snapshot, once all its parts are there."""
    parts = listing(folder, series).parts
    if snapshot_header.is_whole(x.header for x in parts if x.header.identity == kept):
        remove(folder, series, before_step=kept.step)


def remove(folder: str, series: int, before_step: float = float("inf")) -> None:
    for path in _paths(folder, series):
        if _step(path) < before_step:
            _remove(path)


def set_aside(folder: str, series: int, after_step: int) -> None:
    """A snapshot that could not be used may yet be wanted, as when an edit is taken back."""
    for path in _paths(folder, series):
        if _step(path) > after_step:
            with contextlib.suppress(OSError):
                os.renames(path, os.path.join(folder, "unused", os.path.basename(path)))


def _step(path: str) -> int:
    return int(os.path.basename(path).split("-")[2])


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
