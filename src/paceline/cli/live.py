"""How a run stands just now: under its output on a terminal, and else in a line now and then."""

from __future__ import annotations

import os
import signal
import stat
import time
from collections.abc import Callable

from paceline.runs import narration
from paceline.runs.history import History
from paceline.runs.narration import counted, duration, figure, plain

_SAVE, _RESTORE, _DOWN = b"\x1b7", b"\x1b8", b"\x1bD"  # down scrolls, and keeps the column
_ERASE_BELOW = b"\x1b[J"
_NO_WRAP, _WRAP = b"\x1b[?7l", b"\x1b[?7h"
_FEWEST_ROWS = 8

RESET = b"\x1b[0m\x1b(B\x0f"


def standing(history: History, created: float) -> list[str]:
    """The state; then what it waits for, and the metrics, if there are any."""
    words = [history.state, duration(int(time.time() - created)).replace(".0s", "s")]
    if history.attempts:
        words.append(f"attempt {history.attempts - 1}")
        words.append(counted(history.nodes or 1, "node"))
    if history.hold:
        return [plain(line, one_line=True) for line in (", ".join(words), narration.held(history))]
    awaited = narration.awaited(history)
    if history.steps is not None and history.attempts > 1:
        # A resumed script's own step is higher, so "step 16" would look like lost work.
        words.append(f"{counted(history.steps, 'step')} in this attempt")
    elif history.steps is not None:
        words.append(f"step {history.steps}")
    if history.steps_per_second and not awaited:
        words.append(f"{figure(history.steps_per_second)} steps/s")
    lines = [
        ", ".join(words),
        f"waiting for: {awaited}"
        if awaited
        else history.slow and narration.slow_rank(history.slow),
        narration.metrics(history, most=20),
    ]
    return [plain(line, one_line=True) for line in lines if line]


def has_the_screen() -> bool:
    """Not if a pipe's reader, such as tee, may be writing to it too."""
    try:
        shared = stat.S_ISFIFO(os.fstat(1).st_mode) or os.isatty(1)
        return os.path.sameopenfile(1, 2) or not shared
    except OSError:
        return False


class Footer:
    """Lines below the cursor's. That one stays the script's, for its bars and its prompts."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._shown: list[str] = []
        self._on_a_bar = False
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._suspend)

    def show(self, lines: list[str], on_a_bar: bool) -> None:
        try:
            columns, rows = os.get_terminal_size(2)
            in_front = os.tcgetpgrp(2) == os.getpgrp()
        except OSError:
            return
        width = (columns or 80) - 1
        lines = [x if len(x) <= width else x[: max(width - 3, 0)] + "..." for x in lines]
        if not in_front:
            self._shown = []
            return
        if self._shown and not on_a_bar:
            self._write(b"\x1b[K")  # Enter may have brought the cursor down onto it
        if lines != self._shown and not 0 < rows < _FEWEST_ROWS:
            first, *others = (line.encode() for line in lines)
            text = b"\x1b[K\r\n".join([b"\x1b[1;36m" + first + b"\x1b[22m", *others])
            room = _DOWN * len(lines) + b"\x1b[%dA" % len(lines)
            body = _NO_WRAP + RESET + text + b"\x1b[0m" + _ERASE_BELOW + _WRAP
            self._write(room + _SAVE + b"\r\n" + body + _RESTORE)
            self._shown, self._on_a_bar = lines, on_a_bar

    def _suspend(self, number: int, _: object) -> None:
        self.erase()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.signal(number, self._suspend)

    def erase(self) -> None:
        if self._shown:
            self._shown = []
            below = _SAVE + b"\r\x1b[B" + _ERASE_BELOW + _RESTORE
            self._write(below if self._on_a_bar else _ERASE_BELOW)
