"""Takes the folder of a `Trainer`, or of a `Checkpoint` with or without a runner."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from ...formats.worker_messages import FolderTaken
from ...system.checkpoint_locks import HOLDER, CheckpointLocks
from .ranks import TorchRanks


def take(folder: str, worker: Any, ranks: TorchRanks, is_needed: bool = True) -> None:
    """On every rank. Raises if another live training has it."""
    refusal = _take(folder, worker) if is_needed and ranks.rank == 0 else ""
    if refusal := ranks.gather(refusal)[0]:
        raise RuntimeError(refusal)


def _take(folder: str, worker: Any) -> str:
    with contextlib.suppress(OSError):  # whoever saves there reports that
        os.makedirs(folder, exist_ok=True)
    refusal = _locks(os.getpid(), worker).take(os.path.realpath(folder))
    if worker and not refusal:
        worker.tell(FolderTaken(os.path.realpath(folder)))
    return refusal


@functools.cache
def _locks(pid: int, worker: Any) -> CheckpointLocks:
    if worker is None:
        job, parents = f"{pid}-{os.urandom(4).hex()}", os.environ.get(HOLDER, "").split()
        os.environ[HOLDER] = " ".join([*parents, job])
        return CheckpointLocks(job, "", kin=parents)
    options = worker.options
    os.environ[HOLDER] = options.job
    return CheckpointLocks(options.job, options.run, f"attempt {worker.attempt}", options.continues)
