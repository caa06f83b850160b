"""Ends the processes that an attempt's workers leave behind: SIGTERM first, as for the workers."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from typing import Callable

from ..context import AgentContext
from ..formats.reports import FailureKind
from ..system import cleaners, processes
from .overtime import LONGEST, Transfer
from .worker import Worker

_TIME_TO_CLEAN = 5.0
_WORTH_TELLING = 1.0
LOADER = "pt_data_worker"  # the name that torch gives to a DataLoader's processes


class Lingering:
    """What workers that succeeded have left running, such as an upload of their result."""

    def __init__(
        self, context: AgentContext, workers: Sequence[Worker], on_waiting: Callable[[], None]
    ) -> None:
        """`on_waiting` is called all along, so that the wait is taken for no hang."""
        self._context = context
        self._workers = workers
        self._on_waiting = on_waiting
        self._transfer: Transfer | None = None
        self._began = 0.0
        self._has_told = False

    def is_waited_for(self) -> bool:
        if not all(x.report and x.report.kind is FailureKind.DONE for x in self._workers):
            return False
        pids = [
            pid
            for pid in self._context.children.leftovers()
            if not cleaners.is_cleaner(pid) and not _is_an_orphaned_loader(pid)
        ]
        if not pids:
            return False
        now, grace, log = time.monotonic(), self._context.config.grace, self._context.log
        if self._transfer is None:
            self._transfer, self._began = Transfer(), now
        if self._transfer.is_due():
            self._transfer.look(pids)
            self._on_waiting()
        what = f"process {pids[0]} ({processes.status(pids[0], 'Name')})"
        if now - self._transfer.advanced_at >= grace or now - self._began >= grace + LONGEST:
            log.warn(
                f"ending {what}, which the script left running, since --grace ({grace:g}s) has "
                "run out. If it had work left, have the script wait for it"
            )
            return False
        if now - self._began >= _WORTH_TELLING and not self._has_told:
            self._has_told = True
            awaited = f"{what}, which the script left running"
            log.note(f"waiting for {awaited}", awaited=awaited)
        return True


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
            elif wrapped_overdue if self._wrapper_of(pid) else overdue:
                processes.send(pid, signal.SIGKILL)
            elif not self._children.forking:  # or it may be a spare worker that is just born
                self._ask(pid)
        return bool(leftovers)

    def wrapped(self) -> dict[int, Worker]:
        """Each with its wrapper."""
        return {pid: x for pid in self._children.leftovers() if (x := self._wrapper_of(pid))}

    def _wrapper_of(self, pid: int) -> Worker | None:
        group = processes.group_of(pid)
        return next((x for x in self._workers if x.pid == group and x.group_signalled), None)

    def _ask(self, pid: int) -> None:
        if _is_an_orphaned_loader(pid):  # it has nobody to load for, and may ignore SIGTERM
            processes.send(pid, signal.SIGKILL)
        elif pid not in self._asked and not self._wrapper_of(pid):
            self._asked.add(pid)
            processes.send(pid, signal.SIGTERM)


def _is_an_orphaned_loader(pid: int) -> bool:
    is_loader = processes.status(pid, "Name") == LOADER
    return is_loader and processes.status(pid, "PPid") == str(os.getpid())
