"""Which rank keeps the others waiting, and for what share of the time. Pure.

All ranks begin the same collectives in a step. One that spends 60% of its time before the first of
them, where all others spend 20% at most, arrives there 40% of a step late. Shares need no common
clock.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_SHARE = 0.15
_LEAST_SAMPLES = 30
_NOISE = 2.5  # over the root of the samples: 3.5 standard errors of a difference between shares
_MEMORY = 1000  # samples, some three minutes


class SlowRank(NamedTuple):
    rank: int
    share: float


class Lateness:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._counts: dict[int, list[float]] = {}

    def add(self, rank: int, counts: Sequence[int]) -> None:
        """`counts`: new samples, by the number of collectives that it had begun."""
        earlier = self._counts.get(rank, [])
        fading = 0.5 if sum(earlier) > _MEMORY else 1
        pairs = itertools.zip_longest(earlier, counts, fillvalue=0)
        self._counts[rank] = [old * fading + max(new, 0) for old, new in pairs]

    def slow_rank(self) -> SlowRank | None:
        if not 2 <= len(self._counts) == self._world_size:
            return None
        samples = min(map(sum, self._counts.values()))
        if samples < _LEAST_SAMPLES:
            return None
        before = [
            [(part / sum(counts), rank) for part in itertools.accumulate(counts)]
            for rank, counts in self._counts.items()
        ]
        leads = []
        for shares in zip(*before):
            (second, _), (last, rank) = sorted(shares)[-2:]
            leads.append((last - second, rank))
        share, rank = max(leads)
        clear = share >= max(_LEAST_SHARE, _NOISE / math.sqrt(samples))
        return SlowRank(rank, round(share, 2)) if clear else None


def is_news(told: SlowRank | None, found: SlowRank | None) -> bool:
    if told and found:
        return told.rank != found.rank or abs(told.share - found.share) >= 0.05
    return told != found
