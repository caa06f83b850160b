"""Which older snapshots stay on disk, for `paceline restart --step`."""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter
from collections.abc import Collection

from . import files

_MOST = 4
_SHARE_OF_THE_ROOM = 0.1


def worth_keeping(steps: Collection[int], newest: int, most: int) -> list[int]:
    """The further back they lie, the further apart."""
    kept = [0, *sorted(steps), newest]

    def gap_without(at: int) -> float:
        return (kept[at + 1] - kept[at - 1]) / math.sqrt(newest - kept[at])

    while len(kept) - 2 > most:
        del kept[min(range(1, len(kept) - 1), key=gap_without)]
    return kept[1:-1]


def thin_out(folder: str, training: str, newest: int) -> None:
    """Every node does this, and comes to the same steps unless its disk is fuller."""
    found = {path: x for path, x in files.steps_by_path(folder, training).items() if x < newest}
    whole = {path: step for path, step in found.items() if path.endswith(".snapshot")}
    sizes: Counter[int] = Counter()
    for path, step in whole.items():
        with contextlib.suppress(OSError):
            sizes[step] += os.path.getsize(path)
    most = 0
    with contextlib.suppress(OSError):
        disk = os.statvfs(folder)
        room = (disk.f_bavail * disk.f_frsize + sum(sizes.values())) * _SHARE_OF_THE_ROOM
        most = min(int(room // max([1, *sizes.values()])), _MOST)
    kept = worth_keeping(sizes, newest, most)
    for path in found:
        if whole.get(path) not in kept:
            files.discard(path)
