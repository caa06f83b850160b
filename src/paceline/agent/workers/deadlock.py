"""Finds out when the workers that outlive a failure only wait for each other.

A worker that lives keeps its connections open, so its peers get no error. They wait for it in one
collective while it waits for them in another, such as one in a SIGTERM handler.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..formats.worker_messages import Occupation, Save
from ..system import processes
from .worker import Worker

_ASK_AGAIN = 0.05
_IDLE_LOAD = 0.1
"""The share of a core that threads which only poll stay below."""


class _Watch:
    """One worker, from look to look."""

    def __init__(self, worker: Worker, now: float) -> None:
        self.idle_since = now
        """Since when its main thread has used no CPU to speak of."""
        self._asleep_since = now
        """Since when that thread has not woken at all, and no other has been busy."""
        self._spinning_since = now
        self._worker = worker
        self._thread = processes.main_thread(worker.pid)
        self._cpu, self._looked_at = processes.cpu_seconds(worker.pid), now
        self._seen_at_rest = False
        self._asked_at = now
        self._asked_about: processes.Thread | None = None

    def look(self, now: float) -> None:
        pid, before = self._worker.pid, self._thread
        thread, cpu = processes.main_thread(pid), processes.cpu_seconds(pid)
        if thread is None or before is None or thread.ticks != before.ticks:
            self.idle_since = now
        # One that compresses or copies touches new memory, and one that only spins does not.
        is_at_work = thread is None or before is None or thread.faults != before.faults
        is_at_rest = thread is not None and thread.asleep and self.idle_since < now
        if is_at_work or is_at_rest:
            self._spinning_since = now
        asleep = thread is not None and thread.asleep and thread == before
        if not asleep or cpu - self._cpu > _IDLE_LOAD * (now - self._looked_at):
            self._asleep_since, self._seen_at_rest = now, False
        self._thread, self._cpu, self._looked_at = thread, cpu, now
        # An answer holds for the sleep in which it was given. Other threads may finish meanwhile.
        settled = (
            thread == self._asked_about and self._worker.occupation == Occupation.IN_COLLECTIVE
        )
        in_a_new_sleep = asleep and thread != self._asked_about
        if in_a_new_sleep or (not settled and now - self._asked_at >= _ASK_AGAIN):
            self._asked_at, self._asked_about = now, thread
            self._worker.ask_occupation()

    def is_stranded(self, since: float) -> bool:
        worker = self._worker
        answered = self._thread == self._asked_about and not worker.owed_answers
        if (
            not answered
            or worker.occupation != Occupation.IN_COLLECTIVE
            or self._asleep_since > since
        ):
            return False
        # On a busy machine, the thread that brings it an error may be waiting for a core.
        self._seen_at_rest = self._seen_at_rest or processes.all_asleep(worker.pid)
        return self._seen_at_rest

    def spins(self, since: float, has_a_gpu: bool) -> bool:
        occupied = self._worker.occupied
        if occupied is None or occupied.still_since is None or self._worker.owed_answers > 1:
            return False
        if occupied.still_since > since or occupied.save not in (Save.NONE, Save.IN_A_COLLECTIVE):
            return False
        # In a backward pass, a thread of torch's spins while the main one sleeps.
        is_in_torch = has_a_gpu and occupied.occupation is Occupation.IN_COLLECTIVE
        return self._spinning_since <= since or (is_in_torch and self._asleep_since > since)


class DeadlockDetector:
    def __init__(self) -> None:
        self._watches: dict[Worker, _Watch] = {}
        self._now = 0.0

    def look(self, alive: Sequence[Worker], now: float) -> None:
        self._now = now
        if set(alive) != self._watches.keys():  # a death may free the others, so begin anew
            self._watches = {worker: _Watch(worker, now) for worker in alive}
            return
        for watch in self._watches.values():
            watch.look(now)

    def stranded_for(self, seconds: float) -> bool:
        """Whether all have slept in a collective for that long, with no thread at work."""
        return all(watch.is_stranded(self._now - seconds) for watch in self._watches.values())

    def spins_for(self, worker: Worker, seconds: float, has_a_gpu: bool) -> bool:
        """Whether it has been busy in one native call for that long, with nothing being saved."""
        watch = self._watches.get(worker)
        return watch is not None and watch.spins(self._now - seconds, has_a_gpu)

    def wedged_for(self, seconds: float) -> bool:
        """Whether all have sat in their framework for that long, where no handler can run.

        This needs less evidence, since a library's own threads may spin while it waits. So it
        holds for no worker that has begun to save or to exit.
        """
        return all(
            not (worker.handling or worker.report)
            and worker.signalled
            and worker.occupation not in (None, Occupation.AT_WORK)
            and watch.idle_since <= self._now - seconds
            for worker, watch in self._watches.items()
        )
