"""Whether one variant is better than all others, beyond the noise. Pure.

The best-looking variant wins if Welch's two-sided test tells it from each of the others. That needs
no correction for a grid's size: the more equal variants there are, the less likely one is to stand
clear of them all.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_LEVEL = 0.98  # within 5% of false winners, that leaves room for odd noise and the extra rounds
_SURELY, _HARDLY = 0.99, 0.8
_SLICES = 2000

FEWEST_REPEATS, MOST_REPEATS = 4, 6


class Estimate(NamedTuple):
    mean: float
    error: float
    """The standard error of the mean."""
    runs: int

    @property
    def margin(self) -> float:
        """Half of the 95% interval."""
        return student(0.95, self.runs - 1) * self.error


class Ranking(NamedTuple):
    leader: int
    level_with: list[int]
    """Those that cannot be told from the leader. With none, it has won."""
    resolution: float
    """The smallest difference from any of those that would have counted."""


def estimate(values: Sequence[float]) -> Estimate:
    error = statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(statistics.mean(values), error, len(values))


def is_open(estimates: Mapping[int, Estimate], higher_is_better: bool) -> bool:
    """Whether one more round may change the answer: there is a lead, but no sure one."""
    surely, hardly = (rank(estimates, higher_is_better, x).level_with for x in (_SURELY, _HARDLY))
    return bool(surely) and not hardly


def rank(
    estimates: Mapping[int, Estimate], higher_is_better: bool, level: float = _LEVEL
) -> Ranking:
    leader = (max if higher_is_better else min)(estimates, key=lambda at: estimates[at].mean)
    best = estimates[leader]
    needed = {at: _threshold(best, other, level) for at, other in estimates.items() if at != leader}
    alike = [at for at, gap in needed.items() if abs(best.mean - estimates[at].mean) <= gap]
    return Ranking(leader, alike, max((needed[at] for at in alike), default=0.0))


def _threshold(a: Estimate, b: Estimate, level: float) -> float:
    error = math.hypot(a.error, b.error)
    if not error:
        return abs(a.mean) * 1e-9  # rounding alone makes no winner
    freedom = 1 / sum((x.error / error) ** 4 / (x.runs - 1) for x in (a, b))
    return student(level, max(math.floor(freedom * 10 + 1e-6) / 10, 1)) * error


@functools.cache
def student(level: float, freedom: float) -> float:
    """The t that holds `level` of Student's distribution between -t and t.

    With t = sqrt(freedom) tan(angle), the density is a power of the cosine, on a finite range.
    """
    width = math.pi / 2 / _SLICES
    slices = (math.cos((at + 0.5) * width) ** (freedom - 1) for at in range(_SLICES))
    areas = list(itertools.accumulate(slices, initial=0.0))
    wanted = level * areas[-1]
    at = bisect.bisect_left(areas, wanted)
    part = (wanted - areas[at - 1]) / (areas[at] - areas[at - 1])
    return math.sqrt(freedom) * math.tan((at - 1 + part) * width)
