"""How much of the machine's memory a job takes at its peak."""

import threading
import time
from pathlib import Path

_FIELDS = ("AnonPages", "Shmem", "PageTables")
_INTERVAL = 0.02


def _in_use() -> float:
    rows = (
        line.replace(":", "").split() for line in Path("/proc/meminfo").read_text().splitlines()
    )
    return sum(int(size) for name, size, *_ in rows if name in _FIELDS) * 1024 / 1e6


class HostMemory:
    """Samples the memory that the kernel cannot drop, in MB beyond that at the start.

    It reads the whole machine's totals, so nothing else may run. They count each page once, also
    shared memory that no process maps. A sum over processes would miss that, and slow them.
    """

    def __enter__(self) -> "HostMemory":
        self._before = _in_use()
        self._samples: list[tuple[float, float]] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def peak(self, spans: list[tuple[float, float]]) -> float:
        """Within these spans of the monotonic clock."""
        within = (size for at, size in self._samples if any(a <= at <= b for a, b in spans))
        return max(within, default=0.0)

    def _sample(self) -> None:
        while not self._done.wait(_INTERVAL):
            self._samples.append((time.monotonic(), _in_use() - self._before))
