"""Writes the node's log. A disk that fills up costs the record, never the training."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable

from ..formats import events, records
from ..formats.codec import to_json
from ..system.loop import Callback, EventLoop
from .files import SEGMENT_SIZE, EndingFile, LogFile
from .masking import SecretMask

_BACKLOG_LIMIT = 4 << 20
_MARK_EVERY = 0.05


class Log:
    """The log file, a file of the events alone, and the pipe to a waiting launcher.

    The launcher reads the file. The pipe carries what could not be written to it, each piece after
    a line with its segment, its offset and its length. With no path, the pipe carries the whole log
    as it is: it is then standard output, which a platform collects.
    """

    def __init__(
        self, loop: EventLoop, path: str | None, pipe: int | None, mask: SecretMask
    ) -> None:
        self.mask = mask
        self.number_lines: Callable[[bytes], bytes] = bytes
        """What the lines on standard output go through."""
        self.on_event: Callable[[events.Event], None] = lambda _: None
        self._loop = loop
        self._all = LogFile(f"{path}.log", SEGMENT_SIZE) if path else None
        self._events = LogFile(f"{path}.events") if path else None
        self._ending = EndingFile(f"{path}.ending") if path else None
        self._copy: LogFile | None = None
        self._pipe = pipe
        self._needs_the_pipe = path is None
        self._backlog = bytearray()
        self._waiting: list[Callback] = []
        self._sequence = 0
        self._attempt: int | None = None
        self._marked_at = 0.0
        self._recap = _Recap()
        self._warned: set[str] = set()
        if pipe is not None:
            os.set_blocking(pipe, False)

    def copy_to(self, folder: str, name: str) -> None:
        """Of what goes to standard output."""
        with contextlib.suppress(OSError):  # the first write tells of it
            os.mkdir(folder, 0o700)
        self._copy = LogFile(os.path.join(folder, f"{name}.log"), SEGMENT_SIZE)

    def output(self, source: str, stream: str, data: bytes) -> None:
        now, mark = time.time(), b""
        if abs(now - self._marked_at) >= _MARK_EVERY:
            self._marked_at, mark = now, records.encode_mark(now, self._attempt)
        self._write(mark + records.encode_output(source, stream, data))

    def event(self, event: events.Event) -> None:
        if isinstance(event, events.AttemptBegan):
            self._attempt = event.attempt
        size = len(self._write_event(event))
        if old_values := self._recap.add(event, size):
            self._write_event(events.Recap(values=old_values))
        self.on_event(event)

    def note(self, text: str, awaited: str = "") -> None:
        self.event(events.Note(level="info", text=text, awaited=awaited))

    def warn(self, text: str) -> None:
        self.event(events.Note(level="warning", text=text))

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.warn(text)

    def note_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.note(text)

    @property
    def congested(self) -> bool:
        return self._needs_the_pipe and len(self._backlog) > _BACKLOG_LIMIT

    def when_clear(self, callback: Callback) -> None:
        self._waiting.append(callback)

    def close(self, ending: events.EndingEvent) -> None:
        record = self._write_event(ending)
        if self._ending:
            self._ending.write(record)
        if self._pipe is not None and self._backlog:
            os.set_blocking(self._pipe, True)
            with contextlib.suppress(OSError), open(self._pipe, "wb") as pipe:
                pipe.write(self._backlog)

    def _write_event(self, event: events.Event) -> bytes:
        fields = {**self.mask.message(to_json(event)), "time": round(time.time(), 4)}
        record = records.encode_event(self._sequence, fields)
        self._sequence += 1
        if self._events:
            self._events.append(record)
        self._write(record)
        return record

    def _write(self, data: bytes) -> None:
        if self._all is None:
            self._send(self.number_lines(data))
            if self._copy and (lost := self._copy.append(data)):
                self.warn_once(f"cannot copy the log to the output folder ({lost.error.strerror})")
            return
        lost = self._all.append(data)
        self._needs_the_pipe = lost is not None
        if lost is None:
            self._resume_writers()
            return
        self._send(b"%d %d %d\n%s" % (lost.segment, lost.offset, len(lost.data), lost.data))
        self.warn_once(
            f"cannot write the run's log ({lost.error.strerror}). Training goes on, "
            "but the stored log will have a gap until there is room"
        )

    def _send(self, data: bytes) -> None:
        if self._pipe is not None:
            self._backlog += data
            self._flush()

    def _flush(self) -> None:
        assert self._pipe is not None
        self._loop.write_some(self._pipe, self._backlog, self._flush)
        self._resume_writers()

    def _resume_writers(self) -> None:
        while self._waiting and not self.congested:
            self._waiting.pop()()


class _Recap:
    """Finds the metrics that are no longer logged, so that a reader can skip old `metrics` events.

    Each metric's last value is then in a `recap` event, or within two periods of the events' end.
    """

    def __init__(self) -> None:
        self._size = 0
        self._last_period: dict[str, float | None] = {}
        self._this_period: dict[str, float | None] = {}

    def add(self, event: events.Event, size: int) -> dict[str, float | None]:
        """Return the values that are due."""
        if isinstance(event, events.MetricValues):
            self._this_period.update(event.values)
        self._size += size
        if self._size < records.RECAP_PERIOD:
            return {}
        due = {name: x for name, x in self._last_period.items() if name not in self._this_period}
        self._size, self._last_period, self._this_period = 0, self._this_period, {}
        return due
