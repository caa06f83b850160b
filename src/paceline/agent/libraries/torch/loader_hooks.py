"""Hooks on the iterators of torch's `DataLoader`, by their private names."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch.utils.data import dataloader

from ..wrapping import wrap

_to_skip = 0
_followed: tuple[object, deque[Any]] | None = None
_started: dict[int, str] = {}
"""A name for each loader with persistent processes that has been started, by its sampler's id."""
_owed: Counter[str] = Counter()
"""Those that the earlier attempts had started, and this one has yet to."""


def follow(sampler: object, drawn: deque[Any]) -> None:
    """Add each batch of indices that is drawn from it."""
    global _followed
    _followed = sampler, drawn


@contextlib.contextmanager
def skipping_indices(count: int) -> Iterator[None]:
    """The next loader to draw indices passes over that many batches, without loading them."""
    global _to_skip
    _to_skip = count
    try:
        yield
    finally:
        _to_skip = 0


def started() -> list[str]:
    return [*_started.values(), *_owed.elements()]


def count_as_started(names: Iterable[str]) -> None:
    """Such a loader draws a seed only the first time, as at a training's first evaluation."""
    _owed.clear()
    _owed.update(Counter(names) - Counter(_started.values()))


def forget() -> None:
    _started.clear()
    _owed.clear()


def _next_index(real: Callable[[Any], Any], iterator: Any) -> Any:
    global _to_skip
    if _to_skip:
        count, _to_skip = _to_skip, 0
        next(itertools.islice(iterator._sampler_iter, count, count), None)
    indices = real(iterator)
    if _followed and _followed[0] is iterator._index_sampler:
        _followed[1].append(indices)
    return indices


def _make(real: Callable[..., None], iterator: Any, loader: Any) -> None:
    if not loader.persistent_workers or id(loader._index_sampler) in _started:
        real(iterator, loader)
        return
    name = _started[id(loader._index_sampler)] = type(loader.dataset).__name__
    before = torch.get_rng_state()
    real(iterator, loader)
    if _owed[name]:
        _owed[name] -= 1
        torch.set_rng_state(before)


wrap(dataloader._BaseDataLoaderIter, _next_index)
wrap(dataloader._BaseDataLoaderIter, _make, "__init__")
