"""The launcher's standard streams."""

from __future__ import annotations

import errno
import functools
import json
import os
import select
import time

from paceline.agent.records import STDOUT, Output
from paceline.cli.screen import Screen
from paceline.runs.narration import Remark, plain

_COLOURS = {"info": "2", "good": "32", "notable": "33", "warning": "33", "error": "1;31"}
_LONG_PAUSE = 2.0


def _width(fd: int) -> int | None:
    try:
        return os.get_terminal_size(fd).columns or 80
    except OSError:
        return None


def terminal_columns() -> dict[str, int]:
    widths = {"stdout": _width(1), "stderr": _width(2)}
    return {name: width for name, width in widths.items() if width}


def colour(text: str, level: str, fd: int = 1) -> str:
    if _width(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        return f"\x1b[{_COLOURS[level]}m{text}\x1b[0m"
    return text


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


class Console:
    """Workers' output on the stream that they wrote it to; our own remarks on standard error."""

    def __init__(self, live: bool, merged: bool = False) -> None:
        """`merged`: all of the workers' output goes to standard output."""
        self.reader_left = False
        self._merged = merged
        self._last_output = time.monotonic()
        self._out = self._err = Screen(functools.partial(self._write, 1), _width(1), live)
        if not os.path.sameopenfile(1, 2):
            self._err = Screen(functools.partial(self._write, 2), _width(2), live)

    def output(self, output: Output, label: bytes) -> None:
        screen = self._out if self._merged or output.stream == STDOUT else self._err
        screen.output((output.source, output.stream), label, output.data)
        self._last_output = time.monotonic()

    def remark(self, remark: Remark) -> None:
        first, newline, rest = plain(remark.text).partition("\n")
        if remark.level == "warning":
            first = f"warning: {first}"
        text = colour(f"paceline: {first}", remark.level, 2) + newline + rest
        self._err.remark(text.encode())

    def pause(self) -> None:
        long = time.monotonic() - self._last_output > _LONG_PAUSE
        for screen in {self._out, self._err}:
            screen.pause(long)

    def close(self) -> None:
        self._out.close()
        self._err.close()

    def _write(self, fd: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError as error:
                # A full disk or a lost terminal costs the text, which is stored anyway.
                self.reader_left = self.reader_left or error.errno == errno.EPIPE
                return
