"""Times the phases of this node's restarts, and logs each as soon as it has ended."""

from __future__ import annotations

import time

from ..formats import events
from ..formats.protocol import Membership
from ..formats.worker_messages import FirstStepTaken
from ..logs.writer import Log


class RestartClock:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._stops: dict[int, tuple[float, float]] = {}
        """For the last attempts: how long their workers took to end, and when they were gone."""
        self._started_at = 0.0

    def stopped(self, attempt: int, seconds: float) -> None:
        self._stops[attempt] = seconds, time.monotonic()
        self._stops.pop(attempt - 2, None)  # one that is redone still needs the one before it

    def started(self, place: Membership) -> None:
        self._started_at = time.monotonic()
        if stop := self._stops.get(place.attempt - 1):  # a node that joins has none
            self._write(place, stopping=stop[0], starting=self._started_at - stop[1])

    def stepped(self, place: Membership, step: FirstStepTaken) -> None:
        known = {name: x for name, x in step._asdict().items() if x is not None}
        rest = time.monotonic() - self._started_at - sum(known.values())
        self._write(place, set_up=max(rest, 0.0), **known)

    def _write(self, place: Membership, **phases: float) -> None:
        if place.attempt:
            seconds = {name: round(x, 3) for name, x in phases.items()}
            self._log.event(
                events.PhaseTimes(attempt=place.attempt, node=place.node_rank, seconds=seconds)
            )
