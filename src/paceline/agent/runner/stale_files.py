"""Names what an earlier attempt left behind, when this one trips on it."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

_SHARED_MEMORY = "/dev/shm"
_OUT_OF_ROOM = re.compile(r"No space left on device|shared memory|[Bb]us error")
_WORTH_NAMING = 1 << 20


class EarlierAttempts(NamedTuple):
    """From the start of the node's first attempt to the start of this one, by the wall clock."""

    began: float = 0.0
    ended: float = 0.0

    def made(self, path: str) -> bool:
        try:
            status = os.lstat(path)
        except (OSError, ValueError):
            return False
        return status.st_uid == os.getuid() and self.began <= status.st_ctime < self.ended


def hint(error: BaseException, message: str, earlier: EarlierAttempts) -> str:
    """Empty if nothing that was left behind explains the error."""
    if isinstance(error, FileExistsError) and isinstance(error.filename, str):
        for path in (error.filename, _SHARED_MEMORY + error.filename):
            if earlier.made(path):
                return f"an earlier attempt left {path} behind. Have the script remove or reuse it"
    if _OUT_OF_ROOM.search(message):
        sizes = _shared_memory_of(earlier)
        if sum(sizes.values()) >= _WORTH_NAMING:
            largest, total = max(sizes, key=sizes.__getitem__), sum(sizes.values()) >> 20
            return f"{total} MiB of shared memory date from earlier attempts, such as {largest}"
    return ""


def _shared_memory_of(earlier: EarlierAttempts) -> dict[str, int]:
    with contextlib.suppress(OSError), os.scandir(_SHARED_MEMORY) as entries:
        return {x.path: x.stat().st_blocks * 512 for x in entries if earlier.made(x.path)}
    return {}
