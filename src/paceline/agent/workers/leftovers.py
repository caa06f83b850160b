"""Ends the processes that an attempt's workers leave behind: SIGTERM first, as for the workers."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence

from ..system import cleaners, processes
from .worker import Worker

_TIME_TO_CLEAN = 5.0
LOADER = "pt_data_worker"  # the name that torch gives to a DataLoader's processes


class Leftovers:
    def __init__(self, children: processes.Children, workers: Sequence[Worker]) -> None:
        self._children = children
        self._workers = workers
        self._asked: set[int] = set()
        self._dead: set[int] = set()
        self._alone_since: float | None = None
        """A cleaner begins only once all the others are gone."""

    def end_orphans(self) -> None:
        """Of the workers that are dead, without waiting for the others.

        A forked child holds its parent's sockets, so the peers get no error while it lives.
        """
        dead = {worker.pid for worker in self._workers if worker.pid and not worker.alive}
        if dead != self._dead:
            self._dead = dead
            for pid in self._children.leftovers():
                if processes.group_of(pid) in dead and not cleaners.is_cleaner(pid):
                    self._ask(pid)

    def sweep(self, overdue: bool, wrapped_overdue: bool) -> bool:
        """Return whether any is left. Those whose time is up are killed.

        A shell wrapper dies of SIGTERM at once, while the trainer in its group is still saving.
        Such a *wrapped* process has had its signal, and has a time of its own.
        """
        leftovers = [pid for pid in self._children.leftovers() if not cleaners.is_torchs(pid)]
        only_cleaners = all(map(cleaners.is_cleaner, leftovers))
        self._alone_since = (self._alone_since or time.monotonic()) if only_cleaners else None
        for pid in leftovers:
            if cleaners.is_cleaner(pid):
                if self._alone_since and time.monotonic() - self._alone_since > _TIME_TO_CLEAN:
                    processes.send(pid, signal.SIGKILL)
            elif wrapped_overdue if self._is_wrapped(pid) else overdue:
                processes.send(pid, signal.SIGKILL)
            elif not self._children.forking:  # or it may be a spare worker that is just born
                self._ask(pid)
        return bool(leftovers)

    def _is_wrapped(self, pid: int) -> bool:
        group = processes.group_of(pid)
        return any(worker.pid == group and worker.group_signalled for worker in self._workers)

    def _ask(self, pid: int) -> None:
        if _is_an_orphaned_loader(pid):  # it has nobody to load for, and may ignore SIGTERM
            processes.send(pid, signal.SIGKILL)
        elif pid not in self._asked and not self._is_wrapped(pid):
            self._asked.add(pid)
            processes.send(pid, signal.SIGTERM)


def _is_an_orphaned_loader(pid: int) -> bool:
    is_loader = processes.status(pid, "Name") == LOADER
    return is_loader and processes.status(pid, "PPid") == str(os.getpid())
