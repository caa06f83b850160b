"""Where training is in an epoch's data, and how to get a new iterator to that very place.

An epoch's order comes from the random state at the moments when its iterator is made and first
asked. A batch that was loaded ahead comes from the state at the last fetch. All three are kept.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import time
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader

from . import random_state

_LOADED_AGAIN = 10.0
"""Within this many seconds of an epoch's start, loader processes load the skipped batches too."""

Position = dict[str, Any]
"""Plain types, since it is stored."""


class DataCursor:
    def __init__(self) -> None:
        self.batches = 0
        """How many the iterator has given."""
        self.knows_its_position = True
        self._generators: list[torch.Generator] = []
        self._began = 0.0
        self._reuses_processes = False
        self._at_start = self._at_first_fetch = b""
        self._at_last_fetch: Any = None

    def before_start(self, loaders: Sequence[Any], skipped: int = 0) -> None:
        """An epoch's iterator is about to be made, which will pass over `skipped` batches."""
        self._use(loaders)
        self.batches, self._began = skipped, time.monotonic()
        self.knows_its_position = True
        self._at_first_fetch = b""
        self._reuses_processes = any(getattr(x, "_iterator", None) is not None for x in loaders)
        self._at_start = pickle.dumps(self.random_state())

    def before_fetch(self, a_snapshot_may_follow: bool) -> None:
        """To read the random state at every fetch would cost a small model 3% of its time."""
        self.knows_its_position = a_snapshot_may_follow
        if a_snapshot_may_follow:
            self._at_last_fetch = self.random_state()
        if not self._at_first_fetch:
            self._at_first_fetch = pickle.dumps(self.random_state())
        self.batches += 1

    def position(self) -> Position:
        return {
            "batches": self.batches,
            "seconds": time.monotonic() - self._began,
            "reuses_processes": self._reuses_processes,
            "at_start": self._at_start,
            "at_first_fetch": self._at_first_fetch,
            "at_last_fetch": self._at_last_fetch,
            "now": self.random_state(),
        }

    def go_to(
        self, position: Position, loaders: Sequence[Any], start: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """`start` makes the epoch's iterator. The caller then restores `position["now"]`."""
        self._use(loaders)
        for loader in loaders:
            # Making persistent processes draws a seed, and using them again does not.
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None
                if position["reuses_processes"]:
                    iter(loader)
        batches = position["batches"]
        is_early = position["seconds"] < _LOADED_AGAIN
        by_index = 0
        if _is_indexed(loaders) and not (is_early and loaders[0].num_workers):
            by_index = max(batches - 2, 0)
        self.restore(pickle.loads(position["at_start"]))
        with _skipping_indices(by_index):
            iterator = start()
            for fetch in range(by_index, batches):
                if fetch == batches - 1:
                    self.restore(position["at_last_fetch"])
                elif fetch == by_index:
                    self.restore(pickle.loads(position["at_first_fetch"]))
                next(iterator, None)
        self.batches, self._began = batches, time.monotonic() - position["seconds"]
        self._reuses_processes = position["reuses_processes"]
        self._at_start, self._at_first_fetch = position["at_start"], position["at_first_fetch"]
        self._at_last_fetch = position["at_last_fetch"]
        return iterator

    def position_after(self, batches: int, loaders: Sequence[Any]) -> Position:
        """For ranks that no snapshot fits: that far into an epoch, from the random state of now."""
        self.before_start(loaders)
        self.before_fetch(a_snapshot_may_follow=True)
        return {**self.position(), "batches": batches, "seconds": _LOADED_AGAIN}

    def random_state(self) -> Any:
        return random_state.get(), [generator.get_state() for generator in self._generators]

    def restore(self, state: Any) -> None:
        random_state.restore(state[0])
        for generator, its_state in zip(self._generators, state[1]):
            generator.set_state(its_state)

    def _use(self, loaders: Sequence[Any]) -> None:
        self._generators = list({id(x): x for y in loaders for x in _generators(y, 4)}.values())


def limits(loaders: Sequence[Any]) -> Iterator[str]:
    """What a resumed run cannot do exactly or quickly with these loaders."""
    if not _is_indexed(loaders):
        yield "this data cannot be skipped by index, so a restart loads the epoch's batches again"
    elif loaders[0].num_workers and loaders[0].persistent_workers:
        yield "after a restart, persistent loader processes draw other random numbers"
    elif loaders[0].num_workers:
        yield (
            f"after a restart more than {_LOADED_AGAIN:g}s into an epoch, loader processes give "
            "the same samples, but draw other random numbers until the epoch ends"
        )


def _is_indexed(loaders: Sequence[Any]) -> bool:
    if len(loaders) != 1 or not isinstance(loaders[0], DataLoader):
        return False
    return not isinstance(loaders[0].dataset, IterableDataset)


def _generators(holder: Any, depth: int) -> Iterator[torch.Generator]:
    """Those of a loader and its samplers, which may wrap each other."""
    attributes = getattr(holder, "__dict__", {})
    # accelerate's sampler makes its generator late, and seeds it anew from each epoch's number.
    if (
        isinstance(attributes.get("generator"), torch.Generator)
        and "initial_seed" not in attributes
    ):
        yield attributes["generator"]
    for name in ("sampler", "batch_sampler") if depth else ():
        yield from _generators(attributes.get(name), depth - 1)


@contextlib.contextmanager
def _skipping_indices(count: int) -> Iterator[None]:
    """The next loader to draw indices passes over that many batches, without loading them."""
    base: Any = dataloader._BaseDataLoaderIter
    real = base._next_index

    def _next_index(iterator: Any) -> Any:
        base._next_index = real
        next(itertools.islice(iterator._sampler_iter, count, count), None)
        return real(iterator)

    if count:
        base._next_index = _next_index
    try:
        yield
    finally:
        base._next_index = real
