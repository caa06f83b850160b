"""A list of the checkpoints that a trainer has written to their end, for each series.

It tells this run's from those that lay in the folder before, and one `train()`'s from another's. It
also finds them when each attempt has a folder of its own, as under Hydra.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import NamedTuple

from ..state import whole_files
from .series import Series

_FORMAT = 1
_KEPT = 10


class OwnCheckpoint(NamedTuple):
    step: int
    path: str


class OwnCheckpoints:
    def __init__(self, series: Series) -> None:
        self._series = series
        self._file = os.path.join(series.folder, f"{series.number}-checkpoints.json")

    def add(self, step: int, path: str) -> None:
        if self._series.ranks.rank:
            return
        path = os.path.abspath(path)
        entries = [x for x in self._read() if x.path != path and x.step <= step]
        entries = [*entries[1 - _KEPT :], OwnCheckpoint(step, path)]
        text = json.dumps({"format": _FORMAT, "checkpoints": [x._asdict() for x in entries]})
        with contextlib.suppress(OSError):
            os.makedirs(self._series.folder, exist_ok=True)
            with open(f"{self._file}.partial", "w", encoding="utf-8") as file:
                file.write(text)
            os.replace(file.name, self._file)

    def newest(self) -> OwnCheckpoint | None:
        """Call it on every rank. All must be able to see the result."""
        ranks, found = self._series.ranks, None
        for entry in reversed(self._read() if ranks.rank == 0 else []):
            if whole_files.is_whole(entry.path):
                found = entry
                break
            if os.path.exists(entry.path):
                self._series.warn(f"{entry.path} is damaged, so that checkpoint is skipped")
        found = ranks.gather(found)[0]
        return found if found and all(ranks.gather(os.path.exists(found.path))) else None

    def _read(self) -> list[OwnCheckpoint]:
        with contextlib.suppress(OSError, ValueError), open(self._file, encoding="utf-8") as file:
            return [OwnCheckpoint(x["step"], x["path"]) for x in json.load(file)["checkpoints"]]
        return []
