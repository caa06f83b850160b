"""The files of a log. Output is kept in segments, so that the middle of a long log can be dropped.

`node-0.log` is the first segment, and is always kept. `node-0.log.1` and so on follow it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

SEGMENT_SIZE = 256 << 20
LATEST_SEGMENTS = 15

_SEGMENT = re.compile(r"(.*\.log)\.([1-9][0-9]{0,8})")
_ROOM_FOR_THE_ENDING = 8192


def segment_path(path: str, number: int) -> str:
    return f"{path}.{number}" if number else path


def segments_among(names: Iterable[str]) -> dict[str, list[int]]:
    """For each file, under the name of its first segment, the numbers of those that exist."""
    found: dict[str, list[int]] = {}
    for name in names:
        match = _SEGMENT.fullmatch(name)
        found.setdefault(match[1] if match else name, []).append(int(match[2]) if match else 0)
    return found


class Unwritten(NamedTuple):
    """What a write could not store, and where it belongs."""

    error: OSError
    segment: int
    offset: int
    data: bytes


class LogFile:
    def __init__(self, path: str, segment_size: int | None = None) -> None:
        """With no `segment_size` it is one file, of which nothing is dropped."""
        self._path = path
        self._segment_size = segment_size
        self._segment = 0
        self._fd = -1
        self._torn = False
        if segment_size:
            folder, name = os.path.split(path)
            with contextlib.suppress(OSError, KeyError):
                self._segment = max(segments_among(os.listdir(folder))[name])

    def append(self, data: bytes) -> Unwritten | None:
        """`data` is whole records."""
        rest = memoryview(data)
        try:
            if self._fd < 0:
                self._open(self._segment)
            if self._segment_size and self._size() >= self._segment_size:
                self._begin_a_segment()
            if self._torn:
                os.write(self._fd, b"\n")
                self._torn = False
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        except OSError as error:
            self._torn = self._torn or len(rest) < len(data)
            return Unwritten(error, self._segment, self._size(), bytes(rest))
        return None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _size(self) -> int:
        """Asked each time, since someone may have cut the file."""
        return os.fstat(self._fd).st_size if self._fd >= 0 else 0

    def _open(self, segment: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        fd = os.open(segment_path(self._path, segment), flags, 0o600)
        self.close()
        self._fd, self._segment = fd, segment

    def _begin_a_segment(self) -> None:
        self._open(self._segment + 1)
        if self._segment > LATEST_SEGMENTS:
            with contextlib.suppress(OSError):
                os.unlink(segment_path(self._path, self._segment - LATEST_SEGMENTS))


class EndingFile:
    """Takes its room at the start, so that a disk which fills up later cannot lose the verdict."""

    def __init__(self, path: str) -> None:
        self._fd = -1
        with contextlib.suppress(OSError):
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            os.write(self._fd, b"\n" * _ROOM_FOR_THE_ENDING)

    def write(self, record: bytes) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._fd, record, 0)
