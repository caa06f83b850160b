"""When a job has stalled, and the round of questions to its ranks that follows. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ..formats.events import StackGroup
from ..formats.reports import RankSnapshot
from .wording import TROUBLES, with_awaited

FIRST_WARNING = 60.0
ANSWER_TIME = 4.0
TIME_TO_EXIT = 60.0

_SHORTEST_LEARNED, _FACTOR, _LONGEST_FOR_WORK = 60.0, 3, 3600.0


class Purpose(Enum):
    """Why the ranks are asked where they are."""

    USER = auto()
    STALL = auto()
    HANG = auto()
    BLAME = auto()
    """Ranks have failed on account of another, which has not."""
    CLEAN_UP = auto()


class Timeouts(NamedTuple):
    hang: float | None = None
    start: float | None = None
    learns: bool = False
    """The limit for a hang follows from `longest_pause`."""
    longest_pause: float = 0.0


class Watchdog:
    """One attempt's clock. It calls a hang only after progress, or while ranks wait to meet."""

    def __init__(self, now: float, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._longest_pause = timeouts.longest_pause
        self._allowed = 0.0
        """For the present pause, in which a rank is computing."""
        self._began = self._last = now
        self._first: float | None = None
        self._ranks_wait_to_meet = False
        self._warn_after = FIRST_WARNING
        self._not_before = now

    @property
    def has_seen_progress(self) -> bool:
        return self._first is not None

    @property
    def active_for(self) -> float:
        return 0.0 if self._first is None else self._last - self._first

    def progress(self, now: float) -> None:
        if self._first is None:
            self._first = now
        else:
            self._longest_pause = max(self._longest_pause, now - self._last)
        self._last, self._allowed = now, 0.0

    def meeting(self, now: float, ranks_wait: bool) -> None:
        """A rank has come to make the process group, has made it, or is on its way there."""
        self._last, self._ranks_wait_to_meet = now, ranks_wait

    def silence(self, now: float) -> float:
        return now - self._last

    def longest_pause(self, is_stuck_again: bool) -> float:
        """A job that hangs with no new progress may have been cut off in a long, honest pause."""
        if is_stuck_again and self._timeouts.learns:
            return max(self._longest_pause, self.limit or 0)
        return self._longest_pause

    def allow_more(self, now: float) -> bool:
        """A learned limit knows nothing of the first evaluation, so work gets more time."""
        if not self._timeouts.learns or self.silence(now) >= _LONGEST_FOR_WORK:
            return False
        self._allowed = self.silence(now) + _SHORTEST_LEARNED / 2
        return True

    def start_has_timed_out(self, now: float) -> float | None:
        """The limit, if it has."""
        start = self._timeouts.start
        return (
            start if start and not self.has_seen_progress and now >= self._began + start else None
        )

    @property
    def limit(self) -> float | None:
        """The silence that is a hang by now."""
        if not self._timeouts.learns:
            return (
                self._timeouts.hang if self.has_seen_progress or self._ranks_wait_to_meet else None
            )
        learned = max(_SHORTEST_LEARNED, _FACTOR * self._longest_pause, self._allowed)
        return learned if self.has_seen_progress else None

    @property
    def deadline(self) -> float:
        due = self._last + min(self.limit or self._warn_after, self._warn_after)
        if self._timeouts.start and not self.has_seen_progress:
            due = min(due, self._began + self._timeouts.start)
        return max(due, self._not_before)

    def due(self, now: float) -> Purpose | None:
        if now < self.deadline:
            return None
        self._not_before = now + ANSWER_TIME
        if self.start_has_timed_out(now) or (self.limit and now >= self._last + self.limit):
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


def grouped(snapshots: Sequence[RankSnapshot], brief: bool = False) -> list[StackGroup]:
    """Equal stacks together, the rarest first. `brief`: with the frames of libraries folded."""
    groups: dict[tuple[str, str], list[int]] = {}
    for snapshot in sorted(snapshots, key=lambda s: s.rank):
        position = snapshot.position
        own = position.brief if brief and position.brief else position.stack
        stack = with_awaited(own, position.awaited)
        groups.setdefault((stack, TROUBLES.get(snapshot.state, "")), []).append(snapshot.rank)
    ordered = sorted(groups.items(), key=lambda item: len(item[1]))
    if len(ordered) > 32:  # a message has a size limit
        rest = sorted(rank for _, ranks in ordered[31:] for rank in ranks)
        ordered[31:] = [(("", "in yet other places"), rest)]
    return [StackGroup(ranks, stack, why) for (stack, why), ranks in ordered]
