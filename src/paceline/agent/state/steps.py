"""How far each attempt got, noted in the node's shared memory, so that no kill can lose it."""

from __future__ import annotations

import functools
import mmap
import struct
import time
from typing import NamedTuple

from .store import shared_memory

PLAIN_LOOP = -1
"""In place of a training's key: a script whose steps we know only from its optimiser."""

_MARK = struct.Struct("<?qqdqq")
_PLACES = 61
_FINGERPRINTS_AT = 3072
MOST_FINGERPRINTS = 32
_FINGERPRINTS = struct.Struct(f"<?{MOST_FINGERPRINTS}I")


class StepMark(NamedTuple):
    is_set: bool
    key: int
    step: int
    """-1 if it is not known."""
    step_time: float
    ended_before_at: int
    """The step that the attempt before reached."""
    times_ended_there: int


class StepMarks:
    """For rank 0."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._marks: dict[int, StepMark] = {}
        self._offsets: dict[int, int] = {}
        self._first_steps: dict[int, tuple[int, float]] = {}

    @functools.cached_property
    def _page(self) -> mmap.mmap:
        """Not before training: a mapping takes a low descriptor, which the script may want."""
        if shared_memory.is_usable(self._memory):
            return shared_memory.first_page(self._memory)
        return mmap.mmap(-1, mmap.PAGESIZE)

    def begin(self, key: int, step: int) -> StepMark | None:
        """Return where the last attempt that came this far ended."""
        self._offsets[key] = self._find(key)
        last = self._read(self._offsets[key])
        if not (last.is_set and last.key == key):
            self._store(StepMark(True, key, step, 0.0, -1, 0))
            return None
        times = last.times_ended_there + 1 if last.step == last.ended_before_at else 1
        last = last._replace(ended_before_at=last.step, times_ended_there=times)
        self._store(last._replace(step=step))
        return last

    def reach(self, key: int, step: int) -> None:
        mark, now = self._marks[key], time.monotonic()
        first_step, first_at = self._first_steps.setdefault(key, (step, now))
        step_time = (now - first_at) / (step - first_step) if step > first_step else mark.step_time
        _MARK.pack_into(self._page, self._offsets[key], True, key, step, step_time, *mark[4:])

    def first_fingerprints(self, present: list[int]) -> list[int]:
        """Those of the first attempt. `present` are stored if this is the one."""
        is_set, *stored = _FINGERPRINTS.unpack_from(self._page, _FINGERPRINTS_AT)
        if is_set:
            return stored
        padding = [0] * (MOST_FINGERPRINTS - len(present))
        _FINGERPRINTS.pack_into(self._page, _FINGERPRINTS_AT, True, *present, *padding)
        return present

    def _store(self, mark: StepMark) -> None:
        self._marks[mark.key] = mark
        _MARK.pack_into(self._page, self._offsets[mark.key], *mark)

    def _find(self, key: int) -> int:
        """Its own place, or else a free one. Only on a full page does it take another's."""
        for offset in range(0, _PLACES * _MARK.size, _MARK.size):
            mark = self._read(offset)
            if not mark.is_set or mark.key == key:
                return offset
        return key % _PLACES * _MARK.size

    def _read(self, offset: int) -> StepMark:
        return StepMark(*_MARK.unpack_from(self._page, offset))
