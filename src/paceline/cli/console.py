"""The launcher's standard streams."""

from __future__ import annotations

import errno
import functools
import json
import os
import select
import time
from collections.abc import Callable

from paceline.agent.formats.records import STDOUT, Output
from paceline.cli.live import RESET, Footer, has_the_screen
from paceline.cli.screen import Screen
from paceline.runs.narration import Remark, plain

_COLOURS = {"info": "2", "good": "32", "notable": "33", "warning": "33", "error": "1;31"}
_LONG_PAUSE = 2.0
_REDRAW = 0.1
_FIRST_STANDING, _RAREST_STANDING = 15.0, 300.0


def _width(fd: int) -> int | None:
    try:
        return os.get_terminal_size(fd).columns or 80
    except OSError:
        return None


def terminal_columns() -> dict[str, int]:
    widths = {"stdout": _width(1), "stderr": _width(2)}
    return {name: width for name, width in widths.items() if width}


def _may_draw(fd: int) -> bool:
    return bool(_width(fd)) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def colour(text: str, level: str, fd: int = 1) -> str:
    return f"\x1b[{_COLOURS[level]}m{text}\x1b[0m" if _may_draw(fd) else text


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: list[list[str]]) -> None:
    """The first row is its head."""
    cells = [[plain(cell, one_line=True) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


class Console:
    """Workers' output on the stream that they wrote it to; our own remarks on standard error."""

    def __init__(self, live: bool, merged: bool = False) -> None:
        """`merged`: all of the workers' output goes to standard output."""
        self.reader_left = False
        self.write_error: OSError | None = None
        self.skipped_output = False
        self._blocked: set[int] = set()
        self._merged = merged
        self._escaped = False
        self._last_output = time.monotonic()
        self._footer = None
        if live and _may_draw(2) and has_the_screen():
            self._footer = Footer(functools.partial(self._send, 2))
        self._standing_due = time.monotonic() + (0 if self._footer else _FIRST_STANDING)
        self._standing_pause = _FIRST_STANDING
        self._out = self._err = Screen(functools.partial(self._write, 1), _width(1), live)
        if not os.path.sameopenfile(1, 2):
            self._err = Screen(functools.partial(self._write, 2), _width(2), live)

    def output(self, output: Output, label: bytes) -> None:
        screen = self._out if self._merged or output.stream == STDOUT else self._err
        screen.output((output.source, output.stream), label, output.data)
        self._last_output = time.monotonic()
        self._escaped = self._escaped or b"\x1b" in output.data or b"\x0e" in output.data

    def remark(self, remark: Remark) -> None:
        first, newline, rest = plain(remark.text).partition("\n")
        if remark.level == "warning":
            first = f"warning: {first}"
        text = colour(f"paceline: {first}", remark.level, 2) + newline + rest
        # A script may have left the terminal concealing text, or in another alphabet.
        reset = RESET if self._escaped and _width(2) else b""
        self._err.remark(reset + text.encode())

    def pause(self) -> None:
        long = time.monotonic() - self._last_output > _LONG_PAUSE
        for screen in {self._out, self._err}:
            screen.pause(long)

    def stand(self, describe: Callable[[], list[str]], idle: bool) -> None:
        """Show how the run stands. `idle`: no more output is at hand."""
        now, screen = time.monotonic(), self._err
        if self._footer and (idle or now > self._standing_due):
            self._footer.show(describe(), screen.on_a_bar)
            self._standing_due = now + _REDRAW
        elif not self._footer and now > self._standing_due and not screen.mid_sentence:
            self.remark(Remark("info", "; ".join(describe())))
            self._standing_pause = min(self._standing_pause * 2, _RAREST_STANDING)
            self._standing_due = now + self._standing_pause

    def drop_blocked_streams(self) -> None:
        """Call it from a timer's signal. A stream that was blocked last time too is given up."""
        blocked = {1, 2}.difference(select.select([], [1, 2], [], 0)[1])
        for fd in blocked & self._blocked:
            self.skipped_output = True
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), fd)  # an interrupted write is tried again, and goes here
        self._blocked = blocked

    def close(self) -> None:
        if self._footer:
            self._footer.erase()
        self._out.close()
        self._err.close()

    def _write(self, fd: int, data: bytes) -> None:
        if self._footer and (fd == 2 or self._out is self._err):
            self._footer.erase()
        self._send(fd, data)

    def _send(self, fd: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError as error:
                # A full disk or a lost terminal costs the text, which is stored anyway.
                self.reader_left = self.reader_left or error.errno == errno.EPIPE
                self.write_error = self.write_error or error
                return
