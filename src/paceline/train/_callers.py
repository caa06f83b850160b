"""Finds out who asks for a batch: which line of the script, and through which libraries."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

Line = tuple[CodeType, int]
Site = tuple[Line, ...]
"""The script's part of a stack, from the innermost call."""

_LIBRARIES = {"torch", "torchdata", "tqdm", "rich", "lightning", "lightning_fabric", "accelerate"}
"""They pass each batch on at once, or hold back a number that is known here."""


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_the_scripts(frame: FrameType) -> bool:
    return _package(frame) not in _LIBRARIES and _package(frame) != "paceline"


def site() -> Site:
    return tuple((x.f_code, x.f_lineno) for x in _frames() if _is_the_scripts(x))


def line() -> Line | None:
    return next(((x.f_code, x.f_lineno) for x in _frames() if _is_the_scripts(x)), None)


def is_running(code: CodeType) -> bool:
    return any(frame.f_code is code for frame in _frames())


def _helpers() -> Iterator[tuple[set[str], Any]]:
    """The libraries' objects whose methods are running, each after the names of its classes."""
    for frame in _frames():
        if _package(frame) in _LIBRARIES and (helper := frame.f_locals.get("self")) is not None:
            yield {kind.__name__ for kind in type(helper).__mro__}, helper


def prevent_a_second_split(world: int) -> None:
    """Libraries divide a loader's batches among the ranks, and ours are divided already."""
    for kinds, helper in _helpers() if world > 1 else ():
        if "BatchSamplerShard" in kinds:
            helper.num_processes, helper.process_index = 1, 0
        elif "DataLoaderDispatcher" in kinds:
            raise RuntimeError(
                "Accelerate's dispatch_batches would give all ranks rank 0's share of "
                "Checkpoint.batches, and lose the rest. Set dispatch_batches=False"
            )
        elif "_DatasetSamplerWrapper" in kinds:
            raise RuntimeError(
                "Lightning would divide Checkpoint.batches among the ranks a second time, and lose "
                "samples. Give use_distributed_sampler=False"
            )


def held_back() -> int:
    """Accelerate fetches one batch ahead, to know which is the last."""
    return int(any(kinds & {"DataLoaderShard", "DataLoaderDispatcher"} for kinds, _ in _helpers()))


def loader_with_processes() -> Any:
    """The iterator of a DataLoader that asks for indices long before it delivers them, or None."""
    for kinds, helper in _helpers():
        if "_BaseDataLoaderIter" in kinds and helper._num_workers:
            if not getattr(helper, "_in_order", True):
                raise RuntimeError(
                    "a DataLoader with in_order=False has no place in Checkpoint.batches from "
                    "which to resume. Leave that argument out"
                )
            return helper
    return None


def follow(iterator: Any, delivered: Callable[[], None], ended: Callable[[], None]) -> None:
    """Report what such an iterator hands to the script."""
    reference = weakref.ref(iterator)  # a cycle would keep its processes alive

    def next_data() -> Any:
        try:
            data = type(reference())._next_data(reference())  # type: ignore[union-attr]
        except StopIteration:
            ended()
            raise
        except Exception:  # the script may catch a bad sample's error, and go on
            delivered()
            raise
        delivered()
        return data

    iterator._next_data = next_data
