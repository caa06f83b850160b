"""Asks one node's workers where they are, and what they wait for."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Callable

from .. import stacks
from ..formats.reports import Awaited, RankSnapshot, RankState
from ..formats.traffic import Traffic
from ..formats.worker_messages import Question
from ..system import processes
from ..system.loop import Loop
from .worker import Worker

_ANSWER_TIME = 1.5
_TRAFFIC_TIME = 2.5
_DUMP_TIME = 0.3
_POLL = 0.02


class StackCollector:
    """One round of stacks. faulthandler speaks for a worker that cannot, and for its children."""

    def __init__(
        self, loop: Loop, workers: Sequence[Worker], on_done: Callable[[list[RankSnapshot]], None]
    ) -> None:
        self._loop = loop
        self._workers = [x for x in workers if x.alive and not x.keeps_the_store]
        self._on_done = on_done
        self._began = time.monotonic()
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
        self._timer = self._loop.after(_DUMP_TIME if pids else 0, self._finish)

    def _finish(self) -> None:
        self._on_done([_snapshot(worker) for worker in self._workers if worker.alive])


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
    if position.awaited and position.awaited.pid:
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
