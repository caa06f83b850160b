"""Takes the folder of a `paceline.train.Checkpoint`, with or without a runner."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from ...formats.worker_messages import FolderTaken
from ...system.checkpoint_locks import CheckpointLocks


def take(folder: str, worker: Any) -> str:
    """On rank 0. Return why that is refused, if it is."""
    with contextlib.suppress(OSError):  # the `Checkpoint` reports that
        os.makedirs(folder, exist_ok=True)
    refusal = _locks(os.getpid(), worker).take(os.path.realpath(folder))
    if worker and not refusal:
        worker.tell(FolderTaken(os.path.realpath(folder)))
    return refusal


@functools.cache
def _locks(pid: int, worker: Any) -> CheckpointLocks:
    if worker is None:
        return CheckpointLocks(f"{pid}-{os.urandom(4).hex()}", "")
    options = worker.options
    return CheckpointLocks(options.job, options.run, f"attempt {worker.attempt}", options.continues)
