"""Decides how long each of a node's workers may take to end, once they have been told to."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Callable

from ..context import AgentContext
from ..formats.protocol import NodeNews, Stranded
from ..formats.reports import StopMode
from ..system import processes
from .deadlock import DeadlockDetector
from .worker import Worker

SHORT_GRACE_TIME = 2.0
"""From SIGTERM to SIGKILL, for a process that is saving nothing."""

_STRANDED = 0.015
_STRANDED_FOR_LONG = 0.25  # longer than anything is on its way between nodes
_SHORTEST_POLL, _LONGEST_POLL = 0.008, 0.05


class Shutdown:
    def __init__(
        self,
        context: AgentContext,
        stop_mode: StopMode,
        nodes: int,
        tell: Callable[[NodeNews], None],
    ) -> None:
        self.stop_mode = stop_mode
        self._context = context
        self._tell = tell
        self._began = time.monotonic()
        self._nodes = nodes
        self._forced_at: float | None = None
        self._deadlock = DeadlockDetector()
        self._stranded = False
        self._cut_off: set[int] = set()

    def escalate(self, stop_mode: StopMode) -> None:
        if stop_mode.is_quicker_than(self.stop_mode):
            self.stop_mode = stop_mode

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    @property
    def pause(self) -> float:
        """Until `enforce` is due again. Most shutdowns are over in a moment."""
        return min(max(self.waited / 20, _SHORTEST_POLL), _LONGEST_POLL)

    def enforce(self, alive: Sequence[Worker]) -> None:
        if self.stop_mode in (StopMode.SHORT_GRACE, StopMode.BREAK_DEADLOCK):
            self._break_a_deadlock(alive)
        for worker in alive:
            if self.stop_mode == StopMode.KILL or self._is_of_no_use(worker):
                worker.kill()
            else:
                self._hold_to_its_time(worker)

    def _break_a_deadlock(self, alive: Sequence[Worker]) -> None:
        deadlock = self._deadlock
        deadlock.look(alive, time.monotonic())
        stranded = deadlock.stranded_for(_STRANDED if self._nodes == 1 else _STRANDED_FOR_LONG)
        if stranded != self._stranded:
            # Whom they wait for may be saving on another node, so the coordinator decides.
            self._stranded = stranded
            self._tell(Stranded(stranded))
        doomed: Sequence[Worker] = ()
        if self.stop_mode == StopMode.BREAK_DEADLOCK and stranded:
            # The others' death frees rank 0, which is the one to save and to close the loggers.
            doomed = [worker for worker in alive if worker.rank != 0]
            if not doomed and self._rank_0_stays_stranded():
                doomed = alive
        elif deadlock.wedged_for(_STRANDED_FOR_LONG):
            doomed = alive
        for worker in doomed:
            worker.kill(alone=True)  # a child of its own may be uploading

    def _rank_0_stays_stranded(self) -> bool:
        """As under NCCL, which does not notice a dead peer."""
        if self._nodes == 1:
            return self._deadlock.stranded_for(_STRANDED_FOR_LONG)
        # We cannot see when the workers of other nodes are gone, and a large one dies slowly.
        self._forced_at = self._forced_at or time.monotonic()
        return time.monotonic() - self._forced_at >= SHORT_GRACE_TIME

    def _is_of_no_use(self, worker: Worker) -> bool:
        failed = self.stop_mode != StopMode.FULL_GRACE
        if not worker.finished:
            return failed and worker.cooperative and not worker.report
        # The interpreter's teardown is left. It is slow, and flushes what a handler left open.
        lost_a_peer = worker.report is not None and worker.report.consequence
        if worker.handling and (failed or lost_a_peer):
            return not processes.writes_a_file(worker.pid)
        return lost_a_peer

    def _hold_to_its_time(self, worker: Worker) -> None:
        grace = self._context.config.grace
        patient = self.stop_mode == StopMode.FULL_GRACE or worker.saving
        if self.waited < (grace if patient else min(grace, SHORT_GRACE_TIME)):
            return
        if patient and worker.rank not in self._cut_off:
            self._cut_off.add(worker.rank)
            self._context.log.warn(
                f"rank {worker.rank} was cut off: it was still running when --grace "
                f"({grace:g}s) ran out"
            )
        worker.kill()
