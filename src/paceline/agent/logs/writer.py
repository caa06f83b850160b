"""Writes the node's log. A disk that fills up costs the record, never the training."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Callable

from ..formats import records
from ..formats.codec import Message, to_json
from ..system.loop import Callback, Loop
from .masking import SecretMask

_BACKLOG_LIMIT = 4 << 20


class _File:
    def __init__(self, path: str) -> None:
        self._path = path
        self._fd = -1
        self._torn = False
        self.size = 0
        """Up to the end of the last whole write."""

    def append(self, data: bytes) -> OSError | None:
        try:
            if self._fd < 0:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                self.size = os.fstat(self._fd).st_size
            rest = memoryview(b"\n" + data if self._torn else data)
            while rest:
                written = os.write(self._fd, rest)
                rest = rest[written:]
                self._torn = bool(rest)
                self.size += written
        except OSError as error:
            return error
        return None


class Log:
    """The log file, a file of the events alone, and the pipe to a waiting launcher.

    The launcher reads the file. From the first failed write on, the pipe carries the log too,
    after one line that gives the size at which the file stopped being whole. With no path, the
    pipe alone does: it is then standard output, which a platform collects.
    """

    def __init__(self, loop: Loop, path: str | None, pipe: int | None, mask: SecretMask) -> None:
        self.mask = mask
        self.number_lines: Callable[[bytes], bytes] = bytes
        """What the pipe's lines go through."""
        self._loop = loop
        self._all = _File(path + ".log" if path else os.devnull)
        self._events = _File(path + ".events" if path else os.devnull)
        self._pipe = pipe
        self._spilling = path is None
        self._backlog = bytearray()
        self._waiting: list[Callback] = []
        self._sequence = 0
        self._warned: set[str] = set()
        if pipe is not None:
            os.set_blocking(pipe, False)

    def output(self, source: str, stream: str, data: bytes) -> None:
        self._write(records.encode_output(source, stream, data))

    def event(self, type: str, **fields: Any) -> None:
        self.write_event({"type": type, **fields})

    def write_event(self, event: records.Event) -> None:
        event = {**self.mask.message(event), "time": round(time.time(), 4)}
        data = records.encode_event(self._sequence, event)
        self._sequence += 1
        self._events.append(data)
        self._write(data)

    def note(self, text: str, awaited: str = "") -> None:
        self.event("note", level="info", text=text, awaited=awaited)

    def warn(self, text: str) -> None:
        self.event("note", level="warning", text=text)

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.warn(text)

    @property
    def congested(self) -> bool:
        return len(self._backlog) > _BACKLOG_LIMIT

    def when_clear(self, callback: Callback) -> None:
        self._waiting.append(callback)

    def close(self, ending: Message) -> None:
        self.write_event(to_json(ending))
        if self._pipe is not None and self._backlog:
            os.set_blocking(self._pipe, True)
            with contextlib.suppress(OSError), open(self._pipe, "wb") as pipe:
                pipe.write(self._backlog)

    def _write(self, data: bytes) -> None:
        size = self._all.size
        error = self._all.append(data)
        first_failure = error is not None and not self._spilling
        if first_failure:
            self._spilling = True
            self._spill(b"%d\n" % size)
        if self._spilling:
            self._spill(data)
        if error and first_failure:
            self.warn(
                f"cannot write the run's log ({error.strerror}). Training goes on, "
                "but the stored log will have a gap until there is room"
            )

    def _spill(self, data: bytes) -> None:
        if self._pipe is not None:
            self._backlog += self.number_lines(data)
            self._flush()

    def _flush(self) -> None:
        assert self._pipe is not None
        try:
            del self._backlog[: os.write(self._pipe, self._backlog)]
        except BlockingIOError:
            pass
        except OSError:
            self._backlog.clear()
        self._loop.on_writable(self._pipe, self._flush if self._backlog else None)
        while self._waiting and not self.congested:
            self._waiting.pop()()
