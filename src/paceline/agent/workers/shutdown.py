"""Decides how long each of a node's workers may go on, once they are to end."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Callable

from ..context import AgentContext
from ..formats import events
from ..formats.protocol import NodeNews, Stranded
from ..formats.reports import StopMode
from ..system import processes
from .deadlock import DeadlockDetector
from .overtime import LONGEST, Overtime
from .saves import SaveDetector, open_checkpoints
from .worker import Worker

SHORT_GRACE_TIME = 2.0
"""From SIGTERM to SIGKILL, for a process that is saving nothing."""

_WORTH_TELLING, _NEWS_PERIOD = 1.0, 5.0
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
        self.is_the_last = False
        """No restart may follow, so there is no hurry."""
        self.has_a_deadline = False
        """The node must be gone soon after --grace, whatever is being saved."""
        self.overtime = Overtime()
        self._context = context
        self._tell = tell
        self._began = self._told_at = time.monotonic()
        self._nodes = nodes
        self._forced_at: float | None = None
        self._deadlock = DeadlockDetector()
        self._stranded = self._has_asked_for_a_rescue = False
        self._saves: dict[Worker, SaveDetector] = {}
        self._awaited: set[Worker] = set()
        """Those of which the user has been told that they are waited for."""
        self._due_since: dict[Worker, float] = {}
        """When each had no save under way any more."""

    def escalate(self, stop_mode: StopMode) -> None:
        if stop_mode.is_quicker_than(self.stop_mode):
            self.stop_mode = stop_mode

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_overdue(self) -> bool:
        """--grace counts from when a save or an upload last advanced."""
        spent = self.waited if self.has_a_deadline else self.overtime.idle_for
        grace = self._context.config.grace
        return spent >= grace or self.waited >= grace + LONGEST

    @property
    def pause(self) -> float:
        """Until `enforce` is due again. Most shutdowns are over in a moment."""
        return min(max(self.waited / 20, _SHORTEST_POLL), _LONGEST_POLL)

    def enforce(self, alive: Sequence[Worker]) -> None:
        self.overtime.look(alive, asks=self.stop_mode is StopMode.FULL_GRACE)
        self.tell_of_overtime()
        if self._waits_for_a_rescue(alive):
            return
        for worker in alive:
            if self.stop_mode is StopMode.KILL:
                worker.kill()
            elif worker not in self._due_since and self._waits_for_a_save(worker):
                continue
            elif self._is_of_no_use(worker):
                worker.kill()
            else:
                self._hold_to_its_time(worker)
        if self.stop_mode in (StopMode.SHORT_GRACE, StopMode.BREAK_DEADLOCK):
            self._break_a_deadlock(alive)

    def tell_of_overtime(self) -> None:
        """So that `paceline stop` does not have the platform cancel the job meanwhile."""
        now, idle_for = time.monotonic(), self.overtime.idle_for
        if now - self._told_at >= _NEWS_PERIOD and idle_for < _NEWS_PERIOD:
            self._told_at = now
            self._context.log.event(events.SaveUnderWay(seconds=float(self._context.config.grace)))

    def _waits_for_a_rescue(self, alive: Sequence[Worker]) -> bool:
        """All wait, since a rank that is still copying would take a stopped one's share too."""
        if self.stop_mode is not StopMode.SHORT_GRACE or not self._context.snapshots.folders:
            return False
        if not self._has_asked_for_a_rescue:
            self._has_asked_for_a_rescue = True
            for worker in alive:
                worker.ask_for_a_rescue()
        return any(worker.is_rescuing for worker in alive) and not self.is_overdue

    def _waits_for_a_save(self, worker: Worker) -> bool:
        if worker not in self._saves:
            self._saves[worker] = SaveDetector(worker)
        detector = self._saves[worker]
        if not detector.may_be_saving(peers_can_answer=self.stop_mode is StopMode.FULL_GRACE):
            return False
        if not detector.has_seen_a_save:  # its answer is still to come
            return True
        if self.is_overdue:
            self._cut_off(worker, "in the middle of a save, whose file may be damaged,")
        elif self.waited >= _WORTH_TELLING:
            self._tell_of_the_wait(worker, "its save")
        return True

    def _tell_of_the_wait(self, worker: Worker, task: str) -> None:
        if worker not in self._awaited:
            self._awaited.add(worker)
            awaited = f"rank {worker.rank} to finish {task}"
            self._context.log.note(f"waiting for {awaited}", awaited=awaited)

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
        else:
            doomed = list(filter(self._only_spins, alive))
        for worker in doomed:
            worker.kill(alone=True)  # a child of its own may be uploading

    def _only_spins(self, worker: Worker) -> bool:
        """As CUDA does while NCCL waits for a dead peer."""
        spins = self._deadlock.spins_for(worker, SHORT_GRACE_TIME, bool(self._context.devices))
        if not spins or worker.killed_at or open_checkpoints(worker):
            return False
        self._context.log.note(f"rank {worker.rank} is killed, since it only spins in one call")
        return True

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
            return processes.LINUX and not worker.files_being_written()
        return lost_a_peer

    def _hold_to_its_time(self, worker: Worker) -> None:
        now, grace = time.monotonic(), self._context.config.grace
        # One that ended by itself is in its exit handlers, which flush and upload.
        has_ended = worker.report is not None and not worker.report.consequence
        if worker not in self._due_since:
            self._due_since[worker] = now
            if not has_ended:
                worker.terminate()
        is_exiting = has_ended and worker.has_runner and not worker.finished
        is_patient = self.stop_mode is StopMode.FULL_GRACE or worker.in_its_handler
        if is_exiting and not is_patient and self.is_the_last:
            is_patient, self._due_since[worker] = True, now  # for the teardown that follows
        if is_patient and self.is_overdue:
            self._cut_off(worker, "still running")
        elif is_patient:
            if worker.report and is_exiting and self.waited >= SHORT_GRACE_TIME:
                # The failure itself is told only once all workers are gone.
                error = worker.report.message.partition("\n")[0]
                after = f", after {error}" if error else ""
                self._tell_of_the_wait(worker, f"its threads and exit handlers{after}")
            elif self.waited >= grace + _WORTH_TELLING:
                self._tell_of_the_wait(worker, "its save")
        elif now - self._due_since[worker] >= SHORT_GRACE_TIME or self.is_overdue:
            is_uploading = is_exiting and self.overtime.idle_for < SHORT_GRACE_TIME
            if not is_uploading or self.waited >= grace:
                worker.kill()

    def _cut_off(self, worker: Worker, doing: str) -> None:
        if worker.killed_at is None:
            limit = f"--grace ({self._context.config.grace:g}s)"
            self._context.log.warn(
                f"rank {worker.rank} was cut off: it was {doing} when {limit} ran out"
            )
        worker.kill()
