"""Asks one node's workers how far they are, and where."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Callable

from ..formats.reports import RankSnapshot, RankState
from ..formats.worker_messages import Question
from ..runner import stacks
from ..system import processes
from ..system.loop import Loop, Timer
from .worker import Worker

_ANSWER_TIME = 1.0
_DUMP_TIME = 0.3
_POLL = 0.02
_EARLY = 20  # open files are listed at this many pulses with progress, and then at one in as many


class ProgressPoller:
    """Calls back when any worker has made progress."""

    def __init__(
        self, loop: Loop, workers: Sequence[Worker], period: float, on_progress: Callable[[], None]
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


class StackCollector:
    """One round of stacks. A worker that cannot answer has faulthandler speak for it."""

    def __init__(
        self, loop: Loop, workers: Sequence[Worker], on_done: Callable[[list[RankSnapshot]], None]
    ) -> None:
        self._loop = loop
        self._workers = [x for x in workers if x.alive and not x.keeps_the_store]
        self._on_done = on_done
        self._timer = Timer()
        self._deadline = time.monotonic() + _ANSWER_TIME
        self._signalled = False
        for worker in self._workers:
            worker.position = None
            worker.ask(Question.POSITION)
        self._timer = loop.after(_POLL, self._check)

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        silent = [w for w in self._workers if w.alive and w.has_runner and w.position is None]
        if silent and time.monotonic() >= self._deadline and not self._signalled:
            self._signalled, self._deadline = True, time.monotonic() + _DUMP_TIME
            for worker in silent:
                if processes.catches(worker.pid, stacks.DUMP_SIGNAL) and not _is_stopped(worker):
                    processes.send(worker.pid, stacks.DUMP_SIGNAL)
        if silent and time.monotonic() < self._deadline:
            self._timer = self._loop.after(_POLL, self._check)
        else:
            self._on_done([_snapshot(worker) for worker in self._workers if worker.alive])


def _is_stopped(worker: Worker) -> bool:
    return processes.status(worker.pid, "State")[:1] in ("T", "t")


def _snapshot(worker: Worker) -> RankSnapshot:
    state = RankState.ANSWERS
    if _is_stopped(worker):
        state = RankState.STOPPED
    elif not worker.has_runner:
        state = RankState.NO_RUNNER
    elif worker.position is None:
        state = RankState.SILENT
    return RankSnapshot(
        rank=worker.rank,
        position=worker.position or stacks.describe(stacks.parse_dump(worker.read_fault())),
        collectives=worker.pulse.collectives,
        steps=worker.pulse.steps,
        state=state,
    )
