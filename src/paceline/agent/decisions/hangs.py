"""When a job has stalled, and the round of questions to its ranks that follows. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from ..formats.reports import RankSnapshot
from .wording import TROUBLES, with_awaited

FIRST_WARNING = 60.0
ANSWER_TIME = 4.0
TIME_TO_EXIT = 60.0


class Purpose(Enum):
    """Why the ranks are asked where they are."""

    USER = auto()
    STALL = auto()
    HANG = auto()
    BLAME = auto()
    """Ranks have failed on account of another, which has not."""
    CLEAN_UP = auto()


class Watchdog:
    """One attempt's clock. It calls a hang only after progress, or while ranks wait to meet."""

    def __init__(self, now: float, timeout: float | None) -> None:
        self.has_seen_progress = False
        self._timeout = timeout
        self._last = now
        self._ranks_wait_to_meet = False
        self._warn_after = FIRST_WARNING
        self._not_before = now

    def progress(self, now: float) -> None:
        self._last, self.has_seen_progress = now, True

    def meeting(self, now: float, ranks_wait: bool) -> None:
        """A rank has come to make the process group, has made it, or is on its way there."""
        self._last, self._ranks_wait_to_meet = now, ranks_wait

    def silence(self, now: float) -> float:
        return now - self._last

    @property
    def limit(self) -> float | None:
        """The silence that is a hang by now."""
        return self._timeout if self.has_seen_progress or self._ranks_wait_to_meet else None

    @property
    def deadline(self) -> float:
        wait = min(self.limit or self._warn_after, self._warn_after)
        return max(self._last + wait, self._not_before)

    def due(self, now: float) -> Purpose | None:
        if now < self.deadline:
            return None
        self._not_before = now + ANSWER_TIME
        if self.limit and now >= self._last + self.limit:
            return Purpose.HANG
        self._warn_after *= 2  # a slow evaluation in every epoch is told of once, not each time
        return Purpose.STALL


class StackRequest:
    def __init__(self, number: int, now: float, purpose: Purpose, nodes: set[str]) -> None:
        self.number = number
        self.purposes = {purpose}
        self.deadline = now + ANSWER_TIME
        self.unanswered = set(nodes)
        self.snapshots: list[RankSnapshot] = []


def grouped(snapshots: Sequence[RankSnapshot]) -> list[dict[str, Any]]:
    """Equal stacks together, the rarest first."""
    groups: dict[tuple[str, str], list[int]] = {}
    for snapshot in sorted(snapshots, key=lambda s: s.rank):
        stack, awaited = snapshot.position.stack, snapshot.position.awaited
        if awaited and awaited.brief:
            stack = with_awaited(stack, awaited)
        groups.setdefault((stack, TROUBLES.get(snapshot.state, "")), []).append(snapshot.rank)
    ordered = sorted(groups.items(), key=lambda item: len(item[1]))
    if len(ordered) > 32:  # a message has a size limit
        rest = sorted(rank for _, ranks in ordered[31:] for rank in ranks)
        ordered[31:] = [(("", "in yet other places"), rest)]
    return [{"ranks": ranks, "stack": stack, "trouble": why} for (stack, why), ranks in ordered]
