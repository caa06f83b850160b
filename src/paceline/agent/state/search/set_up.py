"""Gives back what a script has undone between its `Checkpoint` and its first batch.

An unbroken run does not repeat that set-up in the middle of an epoch.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import zlib
from collections import deque
from typing import Any, Callable

from ..interface import Restoring
from . import kinds
from .values import Encoder
from .walk import Baseline, token_of

FirstValues = dict[tuple[str, str], int]
"""A digest of each attribute that the set-up has made, by the path of its object and its name."""


def first_values(
    baseline: Baseline, new_encoder: Callable[[], Encoder], is_array: Callable[[Any], bool]
) -> FirstValues:
    """Arrays are left out, since a copy of the weights is another after each resume."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return "array" if is_array(value) else None

    found = {}
    for path, table in baseline.tables.items():
        if table.owner is None or table.is_closed or table.is_unchanged():
            continue
        for name, value in list(table.read().items()):
            if table.before.get(name) is None and value is not None and name not in table.skipped:
                pickler = Pickler(file := io.BytesIO())
                pickler.fast = True  # or equal values might differ in what they share
                with contextlib.suppress(Exception):  # the first save will say what is wrong
                    pickler.dump(new_encoder().encode(value, path))
                    found[path, name] = zlib.crc32(file.getvalue())
    return found


def place_of(iterator: Any) -> tuple[str, Any]:
    if kinds.is_over_a_sequence(iterator):
        return "left", iterator.__length_hint__()
    return "taken", getattr(iterator, "_num_yielded", None)


def catch_up(baseline: Baseline, path: str, place: tuple[str, Any], how: Restoring) -> None:
    """A script that has moved the iterator by itself is there already."""
    iterator = baseline.objects[path]
    (kind, then), (_, now) = place, place_of(iterator)
    if then is not None and now is not None:
        behind = now - then if kind == "left" else then - now
        deque(itertools.islice(iterator, max(behind, 0)), maxlen=0)
    elif token_of(iterator) == baseline.tokens[path]:
        how.note(f"{path} is an iterator whose place cannot be saved, so it begins anew")
