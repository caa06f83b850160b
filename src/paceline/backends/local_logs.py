"""Reads the logs that local agents write into the run's folder."""

from __future__ import annotations

import os
import select
import time
from pathlib import Path

from paceline.backends.base import Chunk

_CHUNK = 1 << 20


class LocalLogs:
    def __init__(self, folder: Path, suffix: str, pipes: dict[str, int]) -> None:
        """`pipes`: from the agents that this process started. See `agent.logs.writer.Log`."""
        self._folder = folder
        self._suffix = suffix
        self._pipes = pipes
        self._offsets: dict[str, int] = {}
        self._whole_up_to: dict[str, int] = {}
        self._spilled: dict[str, bytes] = {}
        self._switched: set[str] = set()

    def read(self) -> list[Chunk]:
        try:
            files = [name for name in os.listdir(self._folder) if name.endswith(self._suffix)]
        except OSError:
            files = []
        logs = {name.removesuffix(self._suffix) for name in files} | self._pipes.keys()
        return [chunk for log in sorted(logs | self._spilled.keys()) if (chunk := self._read(log))]

    def wait(self, seconds: float) -> None:
        if self._pipes:
            select.select(list(self._pipes.values()), [], [], seconds)
        else:
            time.sleep(seconds)

    def _read(self, log: str) -> Chunk | None:
        if log in self._switched:
            data = self._read_pipe(log)
            return Chunk(log, data) if data else None
        offset = self._offsets.get(log, 0)
        data = self._read_file(log, offset)
        # The pipe second: by then it has word of any failed write whose remains we just read.
        if log not in self._spilled and (spilled := self._read_pipe(log)):
            size, _, self._spilled[log] = spilled.partition(b"\n")
            self._whole_up_to[log] = int(size)
            data = self._read_file(log, offset)
        if log in self._spilled:
            data = data[: max(0, self._whole_up_to[log] - offset)]
            if not data:
                self._switched.add(log)
                # The pipe starts with the write that failed, of which we may have had a part.
                had = max(0, offset - self._whole_up_to[log])
                return Chunk(log, self._spilled[log][had:])
        self._offsets[log] = offset + len(data)
        return Chunk(log, data) if data else None

    def _read_file(self, log: str, offset: int) -> bytes:
        try:
            with open(self._folder / f"{log}{self._suffix}", "rb") as file:
                file.seek(offset)
                return file.read(_CHUNK)
        except OSError:
            return b""

    def _read_pipe(self, log: str) -> bytes:
        if log not in self._pipes:
            return b""
        try:
            data = os.read(self._pipes[log], _CHUNK)
        except BlockingIOError:
            return b""
        if not data:
            os.close(self._pipes.pop(log))
        return data
