"""Reads the logs that lie in the run's folder, while agents write them."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
from typing import BinaryIO

from paceline.agent.formats import records
from paceline.agent.logs.files import segment_path, segments_among
from paceline.backends.base import Chunk
from paceline.backends.run_folder import RunFolder

_CHUNK = 1 << 20


class LocalLogs:
    def __init__(self, folder: RunFolder, suffix: str, pipes: dict[str, int]) -> None:
        """`pipes`: from the agents that this process started. See `agent.logs.writer.Log`."""
        self._folder = folder.path
        self._suffix = suffix
        self._pipes = pipes
        self._readers: dict[str, _Reader] = {}
        self._segments: dict[str, list[int]] = {}

    def read(self) -> list[Chunk]:
        chunks = map(self.read_on, self._list_the_logs())
        return [chunk for chunk in chunks if chunk.data]

    def read_on(self, log: str) -> Chunk:
        return self._readers[log].read(self._segments.get(log + self._suffix, []))

    def skip_to_the_last(self, size: int) -> float | None:
        times = (
            self._readers[log].skip_to_the_last(size, self._segments.get(log + self._suffix, []))
            for log in self._list_the_logs()
        )
        return max((time for time in times if time is not None), default=None)

    def _list_the_logs(self) -> list[str]:
        try:
            self._segments = segments_among(os.listdir(self._folder))
        except OSError:
            self._segments = {}
        suffix = self._suffix
        listed = (name.removesuffix(suffix) for name in self._segments if name.endswith(suffix))
        for log in {*listed, *self._pipes} - self._readers.keys():
            self._readers[log] = _Reader(log, str(self._folder / f"{log}{suffix}"), self._pipes)
        return sorted(self._readers)

    def wait(self, seconds: float) -> None:
        poller = select.poll()  # `select` itself fails on a descriptor above 1023
        for fd in self._pipes.values():
            poller.register(fd, select.POLLIN)
        poller.poll(seconds * 1000)


class _Reader:
    """Of one log: its segments in turn, and between them the pieces that only its pipe has."""

    def __init__(self, log: str, path: str, pipes: dict[str, int]) -> None:
        self._log = log
        self._path = path
        self._pipes = pipes
        self._segment = self._offset = self._segment_size = 0
        self._file: BinaryIO | None = None
        # A launcher holds its own agents' logs open, so that it can read on if they are deleted.
        self._stays_open = log in pipes
        self._piped = b""
        self._rest_of_piece = 0

    def read(self, segments: list[int]) -> Chunk:
        """`segments`: those that existed before this call, so that all but the last are whole."""
        if self._rest_of_piece:
            return Chunk(self._log, self._read_piece())
        data = self._read_file()
        # The pipe second: by then it has word of any failed write whose start we have just read.
        if b"\n" not in self._piped and self._read_pipe():
            data = self._read_file()
        later = [number for number in segments if number > self._segment]
        header, newline, rest = self._piped.partition(b"\n")
        if newline:
            segment, offset, length = map(int, header.split())
            if segment <= self._segment:
                data = data[: max(offset - self._offset, 0)] if segment == self._segment else b""
            if not data and (segment <= self._segment or not later):
                self._piped, self._rest_of_piece = rest, length
                return Chunk(self._log, self._read_piece())
        if later and not data:
            return self._go_on_to(min(later))
        self._offset += len(data)
        return Chunk(self._log, data, has_more=len(data) == _CHUNK or bool(later))

    def skip_to_the_last(self, size: int, segments: list[int]) -> float | None:
        """Go on from the first mark among those bytes, since it dates the lines that follow."""
        for segment in sorted(segments, reverse=True):
            with (
                contextlib.suppress(OSError),
                open(segment_path(self._path, segment), "rb") as file,
            ):
                size -= (length := os.fstat(file.fileno()).st_size)
                if size < 0:
                    with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as data:
                        self._offset, time = records.first_mark(data, -size)
                    self._segment = segment
                    return time
        return None

    def _go_on_to(self, segment: int) -> Chunk:
        self._segment_size = max(self._segment_size, self._offset)
        is_next = segment == self._segment + 1
        dropped = 0 if is_next else (segment - self._segment) * self._segment_size - self._offset
        self._close()
        self._segment, self._offset = segment, 0
        return Chunk(self._log, b"\n", dropped, has_more=True)  # an empty line is no record

    def _read_file(self) -> bytes:
        data = b""
        with contextlib.suppress(OSError):
            path = segment_path(self._path, self._segment)
            self._file = self._file or open(path, "rb")  # noqa: SIM115
            if os.fstat(self._file.fileno()).st_size < self._offset:  # someone has cut it
                self._offset = 0
            data = os.pread(self._file.fileno(), _CHUNK, self._offset)
        if not self._stays_open:
            self._close()
        return data

    def _close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _read_piece(self) -> bytes:
        if not self._piped:
            self._read_pipe()
        data, self._piped = self._piped[: self._rest_of_piece], self._piped[self._rest_of_piece :]
        self._rest_of_piece = self._rest_of_piece - len(data) if self._log in self._pipes else 0
        return data

    def _read_pipe(self) -> bool:
        if self._log not in self._pipes:
            return False
        try:
            data = os.read(self._pipes[self._log], 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            os.close(self._pipes.pop(self._log))
        self._piped += data
        return bool(data)
