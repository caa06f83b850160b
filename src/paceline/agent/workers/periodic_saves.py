"""`--save-every`: writes the snapshot that the ranks have chosen, while they train on.

The agent notes in the shared memory when the next is due. The ranks vote on it, so that all nodes
write the same step, and leave that slot alone until the last node is done.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import Counter
from typing import Callable

from ..context import AgentContext
from ..formats.snapshot_header import SnapshotId
from ..formats.worker_messages import SaveSnapshot, SnapshotSaved, TrainingOpened, TrainingSaved
from ..state.store import files, shared_memory, writing
from ..state.store.shared_memory import FilledSlot
from ..system.loop import Timer

_POLL = 0.05
# Shares of the period. A write must have ended by the time that the one before is a period old,
# and how long the first will take is not known.
_FIRST, _LATER = 0.6, 0.9
_GENTLE = 0.2


class PeriodicSaves:
    """For one attempt."""

    def __init__(self, context: AgentContext) -> None:
        self._context, self._keeper = context, context.snapshots
        self._period = context.config.save_every
        self._heard: Counter[object] = Counter()
        self._thread: threading.Thread | None = None
        self._problems: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._timer = Timer()
        self._is_open = True

    def hear(self, news: TrainingOpened | TrainingSaved | SaveSnapshot | SnapshotSaved) -> None:
        """Every worker says the same, and the last one's word counts."""
        key = type(news), news
        self._heard[key] += 1
        if self._heard[key] < self._context.procs:
            return
        del self._heard[key]
        if isinstance(news, SaveSnapshot):
            trainings = dict(self._keeper.folders)
            self._in_the_background(lambda: self._save(news, trainings))
        elif isinstance(news, SnapshotSaved):
            self._in_the_background(lambda: self._keeper.prune(news.training, news.step))
        elif isinstance(news, TrainingSaved):
            self._set_due(time.monotonic() + _LATER * self._period)
        elif shared_memory.save_due_at(self._keeper.fd) is None:
            self._set_due(time.monotonic() + _FIRST * self._period)

    def close(self) -> None:
        """The next attempt's ranks know of no slot that they must leave alone."""
        self._is_open = False
        self._timer.cancel()

    def _set_due(self, at: float) -> None:
        shared_memory.set_save_due_at(self._keeper.fd, at)

    def _in_the_background(self, work: Callable[[], None]) -> None:
        earlier = self._thread

        def run() -> None:
            if earlier:
                earlier.join()
            work()

        self._thread = threading.Thread(target=run, daemon=True)  # a disk may hang for good
        self._thread.start()
        self._report()

    def _report(self) -> None:
        """Only the event loop may write to the log."""
        self._timer.cancel()
        if self._thread and self._thread.is_alive():
            self._timer = self._context.loop.after(_POLL, self._report)
        while not self._problems.empty():
            self._context.log.warn_once(self._problems.get())

    def _save(self, asked: SaveSnapshot, trainings: dict[str, str]) -> None:
        began, keeper, is_done = time.monotonic(), self._keeper, False
        snapshot = SnapshotId(asked.step, asked.writer)
        parts = [x for x in keeper.parts(asked.training) if x.header.id == snapshot]
        try:
            if len(parts) == self._context.procs and self._write(parts, trainings[asked.training]):
                is_done = True
                self._save_the_finished(trainings, asked.training)
        except writing.OvertakenError:
            self._set_due(began)
        else:
            took = time.monotonic() - began
            # A slow disk gets a rest as long as its work, since the script needs it too.
            self._set_due(began + max(_LATER * self._period - 1.5 * took, 2 * took))
        finally:
            shared_memory.end_saving(keeper.fd, snapshot, is_done)

    def _save_the_finished(self, trainings: dict[str, str], but: str) -> None:
        """The script's earlier trainings, which it would otherwise have to do again."""
        for training, folder in trainings.items():
            parts = self._keeper.worth_writing(training) if training != but else []
            with contextlib.suppress(writing.OvertakenError):
                place = self._write(parts, folder) if parts else ""
                if place and files.has_all_of(place, parts[-1].header):
                    self._keeper.prune(training, parts[-1].header.step)

    def _write(self, parts: list[FilledSlot], folder: str) -> str:
        spares, until = self._keeper.spare_folders, time.monotonic() + _GENTLE * self._period
        place, problem = writing.write(parts, folder, spares, lambda: self._is_open, until)
        if problem:
            result = f"They go to {place}" if place else "If this machine fails, they are lost"
            self._problems.put(f"cannot write snapshots to {problem}. {result}")
        return place
