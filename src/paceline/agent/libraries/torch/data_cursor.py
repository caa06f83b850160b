"""Where training is in an epoch's data, and how to get a new iterator to that very place.

An epoch's order comes from the state of the generators and samplers at the moments when its
iterator is made and first asked. A batch that was loaded ahead comes from their state at the last
fetch. All three are kept. For another batch size or number of ranks, the place is known in samples.
"""

from __future__ import annotations

import contextlib
import pickle
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ...state import identity
from ...state.interface import Captured, Restoring
from ...state.search import kinds
from ...state.search.changes import Changes
from ...state.search.walk import Scope
from . import loader_hooks, random_state, rest_of_epoch
from .leaves import TorchLeaves
from .rest_of_epoch import Rest

_LOADED_AGAIN = 10.0
"""Within this many seconds of an epoch's start, loader processes load the skipped batches too."""
_CHEAP = 0.002
"""Of the time between two fetches."""
_QUIETLY = Restoring(is_own=True, is_asked_for=False, note=lambda _: None)

Position = dict[str, Any]
"""Plain types, since it is stored."""


class Grid(NamedTuple):
    """How an epoch is cut into batches."""

    batch_size: int
    """Of one rank. 0 if it is not known."""
    ranks: int


class DataCursor:
    def __init__(self, loads_ahead: bool) -> None:
        loader_hooks.forget()
        self.loads_ahead = loads_ahead
        self.batches = 0
        """How many the iterator has given, or has passed over."""
        self.knows_its_position = True
        self.grid = Grid(0, 1)
        self._offset = 0
        """The samples that ranks on another grid had taken of this epoch."""
        self._shuffled_by: int | None = None
        """The seed of the order in which they took them, if today's sampler has another."""
        self._loaders: list[Any] = []
        self._changes: Changes | None = None
        self._began = self._fetched_at = self._cost = 0.0
        self._reuses_processes = False
        self._at_start: Any = None
        self._at_first_fetch: Any = None
        self._at_last_fetch: Any = None
        self._drawn: deque[Any] = deque(maxlen=4096)
        """The indices of each batch that the loader has yet to give."""
        self.indices: list[Any] = []
        """Of the last batch, if they are known."""

    def use(self, loaders: Sequence[Any], ranks: int) -> None:
        """As soon as they are made, since their changes are counted from then."""
        if list(map(id, loaders)) == list(map(id, self._loaders)):
            return
        self._loaders = list(loaders)
        self._changes = Changes(
            Scope({**self.roots(), **_global_generators()}, is_data=True), TorchLeaves()
        )
        inner = _batch_sampler(loaders)
        size = inner.batch_size if inner else getattr(next(iter(loaders), None), "batch_size", 0)
        is_split = getattr(
            getattr(next(iter(loaders), None), "batch_sampler", None), "split_batches", False
        )
        self.grid = Grid((size or 0) // (ranks if is_split else 1), ranks)

    def roots(self) -> dict[str, object]:
        found = {}
        for number, loader in enumerate(self._loaders):
            for name in ("sampler", "batch_sampler", "dataset", "collate_fn", "generator"):
                value = getattr(loader, name, None)
                while type(value).__name__ in ("BatchSamplerShard", "IterableDatasetShard"):
                    value = getattr(value, name)
                found[f"loader {number}.{name}"] = value
            if not isinstance(loader, DataLoader):
                found[f"loader {number}"] = loader
        # Those of Hugging Face change only their caches, and their epoch is set from outside.
        return {k: x for k, x in found.items() if not type(x).__module__.startswith("datasets.")}

    def before_start(self, skipped: int = 0) -> None:
        """An epoch's iterator is about to be made, which will pass over `skipped` batches."""
        self.batches, self._offset, self._began = skipped, 0, time.monotonic()
        self.knows_its_position = True
        self._at_first_fetch = self._at_last_fetch = self._shuffled_by = None
        self._reuses_processes = any(_has_processes(x) for x in self._loaders)
        self._at_start = self._state()
        self._follow_indices()

    def before_fetch(self, a_snapshot_may_follow: bool) -> None:
        """To read the random state at every fetch would cost a small model 3% of its time."""
        now = time.perf_counter()
        if self._at_first_fetch is None:
            self._at_first_fetch = self._state()
        if self.loads_ahead:
            is_cheap = self._cost < _CHEAP * (now - self._fetched_at)
            self.knows_its_position = a_snapshot_may_follow or is_cheap
            if self.knows_its_position:
                self._at_last_fetch = self._state()
                self._cost = time.perf_counter() - now
        self._fetched_at = now
        self.batches += 1

    def samples_of_the_batch(self) -> int | None:
        """After each fetch. None unless loader processes may draw other numbers after a resume."""
        self.indices = []
        if self._drawn:
            drawn = self._drawn.popleft()
            self.indices = drawn if isinstance(drawn, list) else [drawn]
            if self._loaders[0].num_workers:
                return zlib.crc32(repr(drawn).encode())
        return 0 if any(getattr(x, "persistent_workers", False) for x in self._loaders) else None

    def position(self) -> Position:
        return {
            "batches": self.batches,
            "offset": self._offset,
            "sampler": self._sampler(),
            "shuffled_by": self._shuffled_by,
            "grid": tuple(self.grid),
            "seconds": time.monotonic() - self._began,
            "reuses_processes": self._reuses_processes,
            "at_start": self._at_start,
            "at_first_fetch": self._at_first_fetch,
            "at_last_fetch": self._at_last_fetch,
            "started": loader_hooks.started(),
            "now": self._state(frozen=False),
        }

    def on_this_grid(self, position: Position) -> Position:
        """The same place in samples, though the batch size or the number of ranks has changed."""
        then, now = Grid(*position["grid"]), self.grid
        if then == now:
            return position
        sizes = (then.batch_size, now.batch_size) if then.batch_size and now.batch_size else (1, 1)
        samples = position["offset"] + position["batches"] * sizes[0] * then.ranks
        moved = {**position, "grid": tuple(now), "at_last_fetch": None, "seconds": _LOADED_AGAIN}
        if _batch_sampler(self._loaders):
            seed = position.get("shuffled_by")
            if seed is None and _kind(position.get("sampler")) != _kind(self._sampler()):
                seed = self._seed_of(position)
            return {**moved, "offset": samples, "batches": 0, "shuffled_by": seed}
        return {**moved, "offset": 0, "batches": samples // (sizes[1] * now.ranks)}

    def batches_left(self, position: Position, length: int) -> int:
        """`length`: of a whole epoch."""
        inner = _batch_sampler(self._loaders)
        if inner and position["offset"]:
            with self._without_the_first(position) as rest:
                assert rest
                rest.shows_its_length = True
                length = len(self._loaders[0])
        return max(length - int(position["batches"]), 0)

    def go_to(
        self, position: Position, start: Callable[[], Iterator[Any]], is_own: bool
    ) -> Iterator[Any]:
        """`start` makes the epoch's iterator. The position must be on this grid."""
        own_state = None if is_own else random_state.get()
        for loader in self._loaders:
            # Making persistent processes draws a seed, and using them again does not.
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None
                if position["reuses_processes"]:
                    iter(loader)
        batches, by_index = position["batches"], 0
        is_early = position["seconds"] < _LOADED_AGAIN
        if is_indexed(self._loaders) and not (is_early and self._loaders[0].num_workers):
            by_index = max(batches - 2, 0)
        self._restore(position["at_start"])
        self._follow_indices()
        with contextlib.ExitStack() as stack:
            stack.enter_context(loader_hooks.skipping_indices(by_index))
            rest = stack.enter_context(self._without_the_first(position))
            iterator = start()
            for fetch in range(by_index, batches):
                if fetch == by_index:
                    self._restore(position["at_first_fetch"])
                if fetch == batches - 1:
                    self._restore(position["at_last_fetch"])
                next(iterator, None)
                self.samples_of_the_batch()
            if rest and not batches:  # its order must be drawn now, from the state of then
                self._restore(position["at_first_fetch"])
                rest.draw_now()
                stack.pop_all()
        self.batches, self._offset = batches, position["offset"]
        self._shuffled_by = position.get("shuffled_by")
        self._began = time.monotonic() - position["seconds"]
        self._reuses_processes = position["reuses_processes"]
        self._at_start, self._at_first_fetch = position["at_start"], position["at_first_fetch"]
        self._at_last_fetch = position["at_last_fetch"]
        loader_hooks.count_as_started(position.get("started", ()))
        self._restore(position["now"], is_own)
        if own_state:  # two ranks must not draw the same numbers
            random_state.restore(own_state)
        return iterator

    def upgraded(self, position: Position, ranks: int) -> Position:
        """Format 1 held the generators of a loader and its samplers in a list."""

        def state(old: Any) -> Any:
            old = pickle.loads(old) if isinstance(old, bytes) and old else old
            found = (x for loader in self._loaders for x in _generators(loader, 4))
            generators = {id(generator): generator for generator in found}.values()
            return old and (old[0], [], list(zip(generators, old[1])))

        moments = ("at_start", "at_first_fetch", "at_last_fetch", "now")
        states = {name: state(position[name]) or None for name in moments}
        return {**position, **states, "offset": 0, "grid": (self.grid.batch_size, ranks)}

    def _sampler(self) -> object:
        inner = _batch_sampler(self._loaders)
        return inner and rest_of_epoch.describe(inner.sampler)

    def _seed_of(self, position: Position) -> int | None:
        has_processes = bool(self._loaders[0].num_workers)  # they ask for indices at once
        moment = position["at_start" if has_processes else "at_first_fetch"]
        draws = 2 if has_processes and not position["reuses_processes"] else 1
        return moment and rest_of_epoch.seed_of(position.get("sampler"), moment[0]["torch"], draws)

    def _state(self, frozen: bool = True) -> Any:
        return random_state.get(), self._changes.gather(frozen) if self._changes else [], []

    def _restore(self, state: Any, is_own: bool = True) -> None:
        if state is None:
            return
        random_state.restore(state[0])
        if self._changes:
            self._changes.restore(Captured(own=state[1]), _QUIETLY._replace(is_own=is_own))
        for generator, its_state in state[2]:
            generator.set_state(its_state)
        state[2].clear()  # they are format 1's, and must not go into a new snapshot

    def _follow_indices(self) -> None:
        self._drawn.clear()
        if is_indexed(self._loaders):
            loader_hooks.follow(self._loaders[0]._index_sampler, self._drawn)

    @contextlib.contextmanager
    def _without_the_first(self, position: Position) -> Iterator[Rest | None]:
        inner, samples = _batch_sampler(self._loaders), position["offset"]
        if not (inner and samples):
            yield None
            return
        is_a_ranks_own = self._loaders[0].batch_sampler is inner  # as a DistributedSampler is
        ranks = self.grid.ranks if is_a_ranks_own else 1
        rest = inner.sampler = Rest(inner, samples, ranks, position.get("shuffled_by"))
        yield rest
        rest.step_aside()


def limits(loaders: Sequence[Any]) -> Iterator[str]:
    """What a resumed run cannot do exactly or quickly with these loaders."""
    if not is_indexed(loaders):
        yield "this data cannot be skipped by index, so a restart loads the epoch's batches again"
    elif loaders[0].num_workers and loaders[0].persistent_workers:
        yield "after a restart, persistent loader processes draw other random numbers"
    elif loaders[0].num_workers:
        yield (
            f"after a restart more than {_LOADED_AGAIN:g}s into an epoch, loader processes give "
            "the same samples, but draw other random numbers until the epoch ends"
        )


def _global_generators() -> dict[str, object]:
    """A data set may draw from one, and does not show it."""
    return {
        f"{module_name}.{name}": value
        for module_name, module in identity.script_modules().items()
        for name, value in vars(module).items()
        if kinds.is_a_generator(value)
    }


def _kind(described: Any) -> object:
    return described and described[0]


def is_indexed(loaders: Sequence[Any]) -> bool:
    if len(loaders) != 1 or not isinstance(loaders[0], DataLoader):
        return False
    return not isinstance(loaders[0].dataset, IterableDataset)


def _has_processes(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) and loader._iterator is not None


def _batch_sampler(loaders: Sequence[Any]) -> Any:
    """The one that cuts a sampler's indices into batches of one size, if there is such a one."""
    found: Any = loaders[0].batch_sampler if is_indexed(loaders) else None
    while type(found).__name__ == "BatchSamplerShard":
        found = found.batch_sampler
    return found if isinstance(found, BatchSampler) and hasattr(found, "sampler") else None


def _generators(holder: Any, depth: int) -> Iterator[Any]:
    attributes = getattr(holder, "__dict__", {})
    if hasattr(attributes.get("generator"), "get_state") and "initial_seed" not in attributes:
        yield attributes["generator"]
    for name in ("sampler", "batch_sampler") if depth else ():
        yield from _generators(attributes.get(name), depth - 1)
