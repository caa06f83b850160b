"""The samples that an epoch has left, after the batch size or the number of ranks has changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler


def describe(sampler: Any) -> tuple[str, int] | None:
    """Lightning puts the first in place of the second only where there are several ranks."""
    sampler = getattr(sampler, "stands_for", sampler)
    if type(sampler) is DistributedSampler and sampler.shuffle:
        return "distributed", sampler.seed + sampler.epoch
    is_plain = type(sampler) is RandomSampler and not (sampler.generator or sampler.replacement)
    return ("random", 0) if is_plain else None


def seed_of(described: Any, random_state: torch.Tensor, draws: int) -> int | None:
    """Of that sampler's permutation. A `RandomSampler`'s is the last of so many draws."""
    if described is None or described[0] == "distributed":
        return described and int(described[1])
    generator = torch.Generator()
    generator.set_state(random_state)
    seeds = [torch.empty((), dtype=torch.int64).random_(generator=generator) for _ in range(draws)]
    return int(seeds[-1])


class Rest:
    """Stands in for a batch sampler's sampler for one epoch, and leaves out what is done."""

    def __init__(self, holder: Any, done: int, ranks: int, shuffled_by: int | None) -> None:
        """`ranks`: among how many that sampler divides the epoch."""
        self.stands_for = holder.sampler
        self.shows_its_length = False
        """A trainer must go on counting the batches of a whole epoch."""
        self._holder, self._done, self._ranks, self._seed = holder, done, ranks, shuffled_by
        self._indices: Iterator[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_for, name)

    def __len__(self) -> int:
        skipped = self._done // self._ranks if self.shows_its_length else 0
        return max(len(self.stands_for) - skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        self.draw_now()
        self.step_aside()
        yield from self._indices or ()

    def draw_now(self) -> None:
        if self._indices is not None:
            return
        sampler, skipped = self.stands_for, self._done // self._ranks
        self._indices = iter(sampler)
        if self._seed is not None and describe(sampler):
            size = len(getattr(sampler, "dataset", sampler))
            order = torch.randperm(size, generator=torch.Generator().manual_seed(self._seed))
            padded = order.repeat(2)[getattr(sampler, "rank", 0) :: self._ranks]
            self._indices = iter(padded[: len(sampler)].tolist())
        next(itertools.islice(self._indices, skipped, skipped), None)

    def step_aside(self) -> None:
        self._holder.sampler = self.stands_for
