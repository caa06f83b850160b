"""Carries one output stream of one process into the log."""

from __future__ import annotations

import fcntl
import os
import re
import struct
import termios
import time
from typing import Callable

from ..formats import records
from ..system.loop import EventLoop, Timer
from .writer import Log

_CHUNK = 1 << 16
_PAUSE = 0.02  # an unbuffered print writes its newline apart from its text
_TAIL = 8192
_LABEL_WIDTH = 6
_TRACEBACK = records.TRACEBACK_HEADING.encode()
# As `warnings` and `logging` mark one, and then as torch, absl and TensorFlow do.
_WARNING = re.compile(rb"[Ww]arning:|\bWARN(ING)?\b|\bW\d{3,4} \d|: W \w+/")


def _open(columns: int | None) -> tuple[int, int]:
    """A pipe; or a terminal where the output ends on one, so that progress bars draw."""
    if columns is None:
        return os.pipe()
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    size = struct.pack("HHHH", 24, max(columns - _LABEL_WIDTH, 20), 0, 0)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)
    return ours, theirs


class Stream:
    """`child_end` is the caller's to hand over and close."""

    def __init__(
        self, loop: EventLoop, log: Log, source: str, stream: str, columns: int | None = None
    ) -> None:
        self._fd, self.child_end = _open(columns)
        self.tail = b""
        self.written = 0
        self.more_than_warnings = False
        self.traceback_at = float("-inf")
        """When it last carried one."""
        self.sink: Callable[[bytes], None] | None = None
        """Gets a copy."""
        self.watcher: Callable[[bytes], None] | None = None
        """Gets one too, also while the stream is muted."""
        self.muted = False
        self._loop = loop
        self._log = log
        self._source = source
        self._stream = stream
        self._held = b""
        self._mid_line = False
        self._timer = Timer()
        os.set_blocking(self._fd, False)
        self._resume()

    def drain(self) -> None:
        # Bounded, since a descendant may write for ever. A pipe holds 1 MiB at most.
        for _ in range(256):
            if not self._read():
                break

    def close(self) -> None:
        self.drain()
        self._finish()

    def _resume(self) -> None:
        if self._fd >= 0:
            self._loop.on_readable(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        if self._log.congested:
            self._loop.on_readable(self._fd, None)
            self._log.when_clear(self._resume)
        else:
            self._read()

    def _read(self) -> bool:
        if self._fd < 0:
            return False
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # a terminal's end of file is EIO
            data = b""
        if not data:
            self._finish()
            return False
        self.written += len(data)
        if _TRACEBACK in data:
            self.traceback_at = time.monotonic()
        self.tail = self._log.mask.data(self.tail + data)[-_TAIL:]  # a cut secret is not found
        self._held += data
        if whole := self._held.rfind(b"\n") + 1:
            self._timer.cancel()
            self._emit(whole)
        if len(self._held) >= _CHUNK:
            self._emit_unfinished()
        elif self._held and not self._timer.pending:
            self._timer = self._loop.after(_PAUSE, self._emit_unfinished)
        return True

    def _emit_unfinished(self) -> None:
        self._held = self._log.mask.data(self._held)
        self._emit(len(self._held) - self._log.mask.undecided(self._held))

    def _emit(self, length: int) -> None:
        data, self._held = self._held[:length], self._held[length:]
        if not self.more_than_warnings and data.strip() and not _WARNING.search(data):
            self.more_than_warnings = True
        data = self._log.mask.data(data)
        if self.watcher:
            self.watcher(data)
        if data and not self.muted:
            self._mid_line = not data.endswith(b"\n")
            self._log.output(self._source, self._stream, data)
            if self.sink:
                self.sink(data)

    def _finish(self) -> None:
        if self._fd < 0:
            return
        self._timer.cancel()
        self._loop.on_readable(self._fd, None)
        os.close(self._fd)
        self._fd = -1
        if self._held or self._mid_line:
            self._held += b"\n"
            self._emit(len(self._held))


def standard_streams(
    loop: EventLoop, log: Log, source: str, columns: dict[str, int]
) -> tuple[Stream, Stream]:
    return (
        Stream(loop, log, source, records.STDOUT, columns.get("stdout")),
        Stream(loop, log, source, records.STDERR, columns.get("stderr")),
    )
