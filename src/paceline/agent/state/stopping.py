"""Turns a SIGTERM, which reaches each rank at its own moment, into a stop at one step."""

from __future__ import annotations

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from ..emit import COOPERATIVE
from .interface import Ranks

STOPPED = 143
_SLOW_STEP = 1.0


class StopRequest:
    """A SIGTERM handler that only takes note, and calls the script's own if it has one."""

    def __init__(self) -> None:
        self.received = False
        self._owner = os.getpid()
        self._earlier: Any = signal.getsignal(signal.SIGTERM)
        self.is_alone = not callable(self._earlier) or getattr(self._earlier, COOPERATIVE, False)
        """The script has no handler of its own."""
        setattr(self, COOPERATIVE, self.is_alone)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if callable(self._earlier):
            self._earlier(number, frame)
        elif os.getpid() != self._owner:  # a child of the script's, which is meant to end
            self.close()
            signal.raise_signal(number)

    @property
    def is_in_place(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def close(self) -> None:
        if self.is_in_place:
            signal.signal(signal.SIGTERM, self._earlier or signal.SIG_DFL)


class StopVote:
    """A step's vote is counted after the next, unless steps are too slow to wait for another."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._is_open = self._is_slow = False
        self._voted_at = time.monotonic()

    def is_carried(self, wish: bool) -> bool:
        if self._is_open and self._count():
            return True
        before, self._voted_at = self._voted_at, time.monotonic()
        self._ranks.vote([wish, self._voted_at - before > _SLOW_STEP])
        self._is_open = True
        return self._is_slow and self._count()

    def _count(self) -> bool:
        self._is_open = False
        wish, self._is_slow = map(bool, self._ranks.count_votes())
        return wish
