"""Keeps the error lines that one worker has printed since it last made progress."""

from __future__ import annotations

from typing import Callable

from ..decisions import error_lines
from ..decisions.error_lines import Meaning

_LONGEST_LINE = 4096
_MOST_SEARCHED = 1 << 20
"""Bytes between two pulses. A flood of warnings must not cost the agent a core."""


class ErrorWatch:
    def __init__(self, on_timeout: Callable[[], None]) -> None:
        self.lines: dict[Meaning, str] = {}
        self._on_timeout = on_timeout
        self._new: set[Meaning] = set()
        self._unfinished = b""
        self._searched = 0

    def feed(self, data: bytes) -> None:
        whole, _, unfinished = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = unfinished[-_LONGEST_LINE:]
        if not any(mark in whole for mark in error_lines.MARKS):
            return
        lines = [x for x in whole.split(b"\n") if any(mark in x for mark in error_lines.MARKS)]
        self._searched += sum(map(len, lines))
        if self._searched > _MOST_SEARCHED:
            lines = lines[-50:]
        for meaning, line in error_lines.find(b"\n".join(lines).decode(errors="replace")).items():
            if meaning not in self._new:
                self._new.add(meaning)
                self.lines[meaning] = line
                if meaning is Meaning.TIMED_OUT:
                    self._on_timeout()

    def note_pulse(self, shows_progress: bool) -> None:
        """The progress that a pulse shows may have come just before a line, so that stays once."""
        self._searched = 0
        if shows_progress:
            self.lines = {meaning: self.lines[meaning] for meaning in self._new}
            self._new = set()
