"""Asks one node's workers how far they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from ..formats.worker_messages import Question
from ..system.loop import EventLoop
from .worker import Worker

_EARLY = 20  # open files are listed at this many pulses with progress, and then at one in as many


class ProgressPoller:
    """Calls back when any worker has made progress."""

    def __init__(
        self,
        loop: EventLoop,
        workers: Sequence[Worker],
        period: float,
        on_progress: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._workers = workers
        self._period = period
        self._on_progress = on_progress
        self._counted = self._written = self._advances = 0
        self._timer = loop.after(period, self._beat)

    def close(self) -> None:
        self._timer.cancel()

    def _beat(self) -> None:
        counted = sum(worker.advances for worker in self._workers)
        written = 0
        if any(worker.shows_work for worker in self._workers):
            written = sum(worker.written for worker in self._workers)
        # Output counts only where nothing better was ever seen: a stuck rank may print for ever.
        if counted > self._counted or (not counted and written > self._written):
            self._on_progress()
            self._advances += 1
            if self._advances <= _EARLY or not self._advances % _EARLY:
                for worker in self._workers:
                    worker.list_open_files()
        self._counted, self._written = counted, written
        for worker in self._workers:
            worker.ask(Question.PULSE)
        self._timer = self._loop.after(self._period, self._beat)
