"""Notices that a signal has killed a large worker, while the kernel is still freeing its memory.

Only after that do its sockets close and its parent hear of it. The other workers take as long
to end, and can do so meanwhile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from ..system import processes
from ..system.loop import EventLoop
from .worker import Worker

_LARGE = 1 << 30
"""In bytes. A smaller worker is gone before a look would show it."""
_OFTEN, _SELDOM = 0.05, 1.0


class DeathWatch:
    def __init__(
        self, loop: EventLoop, workers: Sequence[Worker], on_death: Callable[[Worker, int], None]
    ) -> None:
        """`on_death` gets the exit code that the worker is going to have."""
        self._loop, self._workers, self._on_death = loop, workers, on_death
        self._timer = loop.after(_SELDOM, self._look)

    def close(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        found = {x: processes.size_and_fatal_signal(x.pid) for x in self._workers if x.alive}
        is_large = any(size >= _LARGE for size, _ in found.values())
        self._timer = self._loop.after(_OFTEN if is_large else _SELDOM, self._look)
        for worker, (_, number) in found.items():
            if number:
                self._on_death(worker, -number)
