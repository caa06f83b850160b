"""What tells one data set from another, read without running any of its code.

To ask it for a sample might draw from its generator, or open a file that its processes then share.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import UserDict
from typing import Any

import torch
from torch.utils.data import Dataset

from ...state.search import kinds
from . import sampling

_FIRST, _ITEMS, _DEPTH = 3, 12, 6


def of(dataset: Any) -> object:
    size = None
    with contextlib.suppress(Exception):  # an iterable one may refuse
        size = len(dataset)
    with contextlib.suppress(Exception):  # the proof still sees the data itself
        return size, _digest(dataset, _DEPTH)
    return size


def looks_like_data(value: Any) -> bool:
    kind = type(value)
    if kind in (list, torch.Tensor) or kinds.is_numpys(value):
        return bool(getattr(value, "ndim", 1)) and len(value) > _ITEMS
    return issubclass(kind, Dataset) or kind.__module__ == "datasets.arrow_dataset"


def _digest(value: Any, depth: int) -> object:
    kind = type(value)
    if kind in (bool, int, float, range):
        return value
    if kind in (str, bytes):
        return value[-40:].rpartition("/" if kind is str else b"/")[2]  # a folder may be temporary
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), sampling.digest(sampling.of([value], 1, 64))
    if kinds.is_numpys(value):
        return value.shape, value.flat[:: value.size // 64 + 1].tobytes()
    if not depth:
        return None
    if isinstance(value, (list, tuple)):
        items = (
            value if len(value) <= _ITEMS else [*value[:_FIRST], value[len(value) // 2], value[-1]]
        )
        return len(value), [_digest(item, depth - 1) for item in items]
    if isinstance(value, (dict, UserDict)):
        return [_digest(item, depth - 1) for item in itertools.islice(value.values(), _ITEMS)]
    if kind.__module__ == "datasets.arrow_dataset":
        rows = (
            value._indices.slice(0, _FIRST).column(0).to_pylist()
            if value._indices
            else range(_FIRST)
        )
        table = value._data
        return [_digest(table.slice(x, 1).to_pydict(), 3) for x in rows if x < table.num_rows]
    if kind.__name__ == "DataFrame":
        return value.shape, _digest(value.head(_FIRST).to_numpy().tolist(), 2)
    if isinstance(value, Dataset) or (depth == _DEPTH and kinds.is_own(kind.__module__)):
        # Its own texts are mostly paths, and its counters change as it is used.
        held = getattr(value, "__dict__", {}).values()
        return [_digest(x, depth - 1) for x in held if type(x) not in kinds.SCALARS]
    return None
