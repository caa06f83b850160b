"""What snapshots need of the runner around the script."""

from __future__ import annotations

from typing import Protocol

from ..formats.worker_messages import FromWorker


class Link(Protocol):
    memory: int
    """The descriptor of the node's shared memory."""
    local_rank: int
    procs: int
    world_size: int
    output_dir: str

    def tell(self, message: FromWorker) -> None: ...

    def new_series(self) -> int:
        """The number for one more training. The runner then leaves the counting of steps to it."""

    def is_latest(self, series: int) -> bool: ...

    def forbid_snapshots(self) -> None:
        """From now on, no series is the latest."""

    def began(self, series: int, step: int, source: str) -> None:
        """`source`: what the state came from, in words. Empty if training starts afresh."""

    def reached(self, series: int, step: int) -> None: ...
