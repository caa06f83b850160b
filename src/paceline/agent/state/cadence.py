"""How many steps lie between two snapshots. Pure."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple


class Budget(NamedTuple):
    """As shares of the training's time."""

    snapshots: float
    bookmarks: float


FOR_A_TRAINER = Budget(0.006, 0.008)
FOR_A_LOOP = Budget(0.013, 0.035)
"""A script that was edited for `Checkpoint` has asked for the quickest restart."""

_RETRY_BUDGET = 0.0005  # for a bookmark now and then, which may show that they have become cheap
_SEARCH_BUDGET = 0.004  # with frozen weights, to look at them is most of a snapshot.
_MEMORY = 0.98  # how much of the earlier steps' weight is left after one more step
_CHEAP = 0.5  # seconds. However small the state, a first snapshot in a fork can take a tenth.


class Cadence:
    def __init__(self, budget: Budget, longest: float = math.inf) -> None:
        """`longest`: the most seconds between two snapshots, whatever they cost."""
        self.budget, self._longest = budget, longest
        self._costs: deque[float] = deque(maxlen=5)
        self._searches: deque[float] = deque(maxlen=5)
        self._bookmarks: deque[float] = deque(maxlen=5)
        self._seconds = self._steps = self._since_a_bookmark = 0.0

    @property
    def step_time(self) -> float:
        return self._seconds / self._steps if self._steps else 0.0

    def note_step(self, seconds: float) -> None:
        """Without the time of any snapshot."""
        self._seconds = self._seconds * _MEMORY + seconds
        self._steps = self._steps * _MEMORY + 1
        self._since_a_bookmark += seconds

    def note_search(self, seconds: float) -> None:
        """The part of a snapshot's cost that went to finding the state."""
        self._searches.append(seconds)

    def note_cost(self, seconds: float) -> None:
        self._costs.append(seconds)

    def note_bookmark(self, seconds: float) -> None:
        self._bookmarks.append(seconds)
        self._since_a_bookmark = 0.0

    def affords_a_bookmark(self) -> bool:
        """After every step. Steps that are too short for one cost little to take again."""
        cost = _median(self._bookmarks) if len(self._bookmarks) > 2 else 0.0
        is_cheap = cost <= self.budget.bookmarks * self.step_time
        return is_cheap or cost <= _RETRY_BUDGET * self._since_a_bookmark

    def interval(self) -> int:
        """This rank's wish. The ranks take the longest."""
        cost = _median(self._costs)
        if not self.step_time:
            return 1
        if len(self._costs) < 3 and cost < _CHEAP:
            return 1  # the first are several times slower than the rest, and say little
        seconds = max(cost / self.budget.snapshots, _median(self._searches) / _SEARCH_BUDGET)
        return max(math.ceil(min(seconds, self._longest) / self.step_time), 1)


def _median(values: deque[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2] if values else 0.0
