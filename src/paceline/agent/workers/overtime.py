"""Sees that a save or an upload still advances, which earns it more time than --grace."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from ..formats.worker_messages import Save
from ..system import processes
from .saves import may_be_a_checkpoint, open_checkpoints
from .worker import Worker

LONGEST = 3600.0

_PERIOD = 0.2
_MORE_THAN_A_LOG = 1 << 20


class Transfer:
    """The data that some processes move."""

    def __init__(self) -> None:
        self.advanced_at = self._looked_at = time.monotonic()
        self._counts: dict[tuple[int, int], int] | None = None
        self._moved = 0

    def is_due(self) -> bool:
        return time.monotonic() - self._looked_at >= _PERIOD

    def look(self, pids: Iterable[int]) -> None:
        self._looked_at = time.monotonic()
        counts = {(pid, key): x for pid in pids for key, x in processes.bytes_moved(pid).items()}
        before = counts if self._counts is None else self._counts
        self._moved += sum(max(0, x - before.get(key, 0)) for key, x in counts.items())
        self._counts = counts
        if self._moved >= _MORE_THAN_A_LOG:
            self._moved, self.advanced_at = 0, self._looked_at


class Overtime:
    """For all workers of a node together, since they may wait for the one that writes."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._transfer = Transfer()
        self._files: set[processes.OpenFile] | None = None
        self._steps: dict[Worker, int] = {}

    @property
    def idle_for(self) -> float:
        return time.monotonic() - self._transfer.advanced_at

    def look(self, alive: Sequence[Worker], asks: bool) -> None:
        """`asks`: nobody else keeps the workers' occupations up to date."""
        transfer = self._transfer
        if not transfer.is_due():
            return
        # Any other worker may only be reading its training data.
        busy = [x.pid for x in alive if x.report or _save_of(x) is not Save.NONE]
        transfer.look([*busy, *(pid for parent in busy for pid in processes.descendants(parent))])
        self._compare({file for worker in alive for file in open_checkpoints(worker)})
        steps = {x: x.occupied.steps + x.pulse.metric_calls for x in alive if x.occupied}
        trains_on = any(count > self._steps.get(x, count) for x, count in steps.items())
        if trains_on and Save.IN_BACKGROUND not in map(_save_of, alive):
            transfer.advanced_at = self._began
        self._steps = steps
        for worker in alive:
            if asks and not worker.owed_answers:
                worker.ask_occupation()

    def look_below_wrappers(self, wrapped: dict[int, Worker]) -> None:
        """At the processes that have outlived their workers."""
        files = (file for pid in wrapped for file in processes.files_being_written(pid))
        self._compare({file for file in files if may_be_a_checkpoint(file, wrapped[file.pid])})

    def _compare(self, files: set[processes.OpenFile]) -> None:
        if self._files is not None and files - self._files:
            self._transfer.advanced_at = time.monotonic()
        self._files = files


def _save_of(worker: Worker) -> Save:
    return worker.occupied.save if worker.occupied else Save.NONE
