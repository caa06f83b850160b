"""How fast a worker steps, and where in its step it spends the time."""

from __future__ import annotations

from time import time

from ..formats.reports import PaceReading
from ..libraries.torch import hooks as torch_hooks

PHASES = 8

_MOST_STALLS = 100


def is_a_stall(pause: float, usual: float) -> bool:
    """Whether a pause between steps stands out from the usual time of a step."""
    return pause > max(3.0, 5 * usual)


class Pace:
    """The script's thread ticks, and the probe's reads."""

    def __init__(self) -> None:
        self.count = 0
        self.last_step = (0.0, 0.0)
        """When the last whole step began and ended."""
        self._last = (0, 0.0)
        self._marks: list[tuple[int, float]] = []
        """Steps 1, 2, 4, 8 and so on, of which one ends the warm-up."""
        self._stalls: list[list[float]] = []

    def tick(self) -> None:
        now, before = time(), self._last[1]
        if self.count > 1 and len(self._stalls) < _MOST_STALLS:
            usual = (before - self._marks[0][1]) / (self.count - 1)
            if is_a_stall(now - before, usual):
                self._stalls.append([round(before, 3), round(now, 3)])
        self.count += 1
        self.last_step = (before or now, now)
        if not self.count & (self.count - 1):
            self._marks.append((self.count, now))
        self._last = (self.count, now)

    def reading(self) -> PaceReading:
        """Each stall is told once. `steady` leaves out the first tenth to fifth of the steps."""
        count, last = self._last
        stalls, self._stalls = self._stalls, []
        warm_up = max(count / 5, min(4, count / 2), 1)
        mark, since = [mark for mark in self._marks if mark[0] <= warm_up][-1]
        steady = (count - mark) / (last - since) if last > since else None
        return PaceReading(count, round(self._marks[0][1], 4), round(last, 4), steady, stalls)

    @property
    def begun(self) -> bool:
        return self._last[0] > 0


class PhaseSampler:
    """Samples of how many of its step's collectives a rank has begun. See `slow_ranks`."""

    def __init__(self) -> None:
        self._base: int | None = None
        self._has_stepped = False
        self._counts = [0] * PHASES
        self._pending = [0] * PHASES

    @property
    def known(self) -> bool:
        return self._base is not None

    def stepped(self) -> None:
        self._base = torch_hooks.world_collectives()
        self._has_stepped = True

    def sample(self) -> None:
        stepped, base, begun = self._has_stepped, self._base, torch_hooks.world_collectives()
        if stepped:  # only a step that has ended counts: what follows the last one is no training
            self._has_stepped = False
            self._counts = [a + b for a, b in zip(self._counts, self._pending)]
            self._pending = [0] * PHASES
        if base is not None and begun is not None:
            self._pending[min(max(begun - base, 0), PHASES - 1)] += 1

    def take(self) -> list[int]:
        counts, self._counts = self._counts, [0] * PHASES
        return counts
