"""Lets all ranks agree on the step at which to save, when each is asked at its own moment."""

from __future__ import annotations

from typing import Any

NOTHING, SAVE, SAVE_AND_STOP = 0, 1, 2


class Agreement:
    """Each step's vote is counted during the next, so that no step waits for one."""

    def __init__(self, ranks: Any) -> None:
        """`ranks`: a `TorchRanks` on which nothing else votes."""
        self._ranks = ranks
        self._is_open = False

    def vote(self, wish: int) -> int:
        """Return the strongest wish that any rank had a step ago."""
        if self._ranks.group is None:
            return wish
        decision: int = self._ranks.count_votes()[0] if self._is_open else NOTHING
        self._is_open = decision != SAVE_AND_STOP
        if self._is_open:
            # A wish that is being granted right now must not be granted again.
            self._ranks.vote([wish if wish > decision else NOTHING])
        return decision
