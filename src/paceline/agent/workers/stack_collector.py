"""Asks one node's workers where they are, and what they wait for."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Callable

from .. import stacks
from ..formats.reports import Awaited, Position, RankSnapshot, RankState
from ..formats.traffic import Traffic
from ..formats.worker_messages import Question
from ..system import processes
from ..system.loop import EventLoop
from .leftovers import LOADER
from .worker import Worker

_ANSWER_TIME = 1.5
_TRAFFIC_TIME = 2.5
_DUMP_TIME = 0.3
_POLL = 0.02
_SEARCH_TIME, _SEARCH_POLL = 0.6, 0.002


class StackCollector:
    """One round of stacks. faulthandler speaks for a worker that cannot, and for its children."""

    def __init__(
        self,
        loop: EventLoop,
        workers: Sequence[Worker],
        on_done: Callable[[list[RankSnapshot]], None],
    ) -> None:
        self._loop = loop
        self._workers = [x for x in workers if x.alive and not x.keeps_the_store]
        self._on_done = on_done
        self._began = self._dumped_at = time.monotonic()
        for worker in self._workers:
            worker.position = worker.traffic = None
            worker.ask(Question.POSITION)
        self._timer = loop.after(_POLL, self._await_answers)

    def close(self) -> None:
        self._timer.cancel()

    def _await_answers(self) -> None:
        waited = time.monotonic() - self._began
        asked = [x for x in self._workers if x.alive and x.has_runner]
        if any(
            x.traffic is None and waited < (_ANSWER_TIME if x.position is None else _TRAFFIC_TIME)
            for x in asked
        ):
            self._timer = self._loop.after(_POLL, self._await_answers)
            return
        pids = [pid for pid in map(_pid_to_dump, asked) if pid and _can_dump(pid)]
        for pid in pids:
            processes.send(pid, stacks.DUMP_SIGNAL)
        searches = [_Search(x) for x in asked if x.position and _awaits_any(x.position)]
        self._dumped_at = time.monotonic()
        self._await_dumps(searches, _DUMP_TIME if pids else 0)

    def _await_dumps(self, searches: list[_Search], at_least: float) -> None:
        waited = time.monotonic() - self._dumped_at
        going_on = [search for search in searches if waited < _SEARCH_TIME and search.advance()]
        if going_on or waited < at_least:
            pause = _SEARCH_POLL if going_on else at_least - waited
            self._timer = self._loop.after(pause, lambda: self._await_dumps(going_on, at_least))
        else:
            self._on_done([_snapshot(worker) for worker in self._workers if worker.alive])


class _Search:
    """For a process that has a task. They are asked in turn, since they share one pipe."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._pids = [
            pid
            for pid in processes.descendants(worker.pid)
            if _can_dump(pid) and processes.status(pid, "Name") != LOADER
        ]
        self._asked = 0
        self._dump = ""

    def advance(self) -> bool:
        """Return whether it goes on."""
        worker, pid = self._worker, self._asked
        if pid:
            is_through = not processes.is_handling(pid, stacks.DUMP_SIGNAL)
            self._dump += worker.read_fault()
            if not (is_through and (self._dump or not _can_dump(pid))):
                return True
            frames = stacks.parse_dump(self._dump)
            if worker.position and stacks.has_a_task(stacks.since_the_fork(frames)):
                awaited = _with_its_stack(Awaited(f"its child process {pid}", pid), frames)
                worker.position = worker.position._replace(awaited=awaited)
                return False
        if not self._pids:
            return False
        self._asked, self._dump = self._pids.pop(0), ""
        processes.send(self._asked, stacks.DUMP_SIGNAL)
        return True


def _awaits_any(position: Position) -> bool:
    return position.awaited is not None and position.awaited.is_any


def _pid_to_dump(worker: Worker) -> int | None:
    if worker.position is None:
        return worker.pid
    awaited = worker.position.awaited
    return awaited.pid if awaited and awaited.pid in processes.descendants(worker.pid) else None


def _can_dump(pid: int) -> bool:
    return processes.catches(pid, stacks.DUMP_SIGNAL) and not _is_stopped(pid)


def _is_stopped(pid: int) -> bool:
    return processes.status(pid, "State")[:1] in ("T", "t")


def _snapshot(worker: Worker) -> RankSnapshot:
    state = RankState.ANSWERS
    if _is_stopped(worker.pid):
        state = RankState.STOPPED
    elif not worker.has_runner:
        state = RankState.NO_RUNNER
    elif worker.position is None:
        state = RankState.SILENT
    dumped = stacks.parse_dump(worker.read_fault())
    position = worker.position or stacks.describe(dumped)
    if _awaits_any(position):  # none was found
        position = position._replace(awaited=None)
    elif position.awaited and position.awaited.pid and not position.awaited.brief:
        position = position._replace(awaited=_with_its_stack(position.awaited, dumped))
    if error := worker.printed_error():
        position = position._replace(
            error=error._replace(traceback=position.brief), may_recover=False
        )
    return RankSnapshot(
        rank=worker.rank,
        position=position,
        collectives=worker.pulse.collectives,
        steps=worker.pulse.steps if worker.position else None,
        state=state,
        traffic=worker.traffic or Traffic(),
        is_computing=worker.is_computing,
    )


def _with_its_stack(process: Awaited, dumped: Sequence[stacks.Frame]) -> Awaited:
    position = stacks.describe(stacks.since_the_fork(dumped))
    if position.place:
        return process._replace(place=position.place, brief=position.brief)
    name, state = (processes.status(process.pid, field) for field in ("Name", "State"))
    return process._replace(what=f"{process.what} ({name}, {state[3:-1]})") if state else process
