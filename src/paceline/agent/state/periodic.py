"""The ranks' side of `--save-every`: which snapshot the agents write, and when they are done."""

from __future__ import annotations

import time

from ..formats.snapshot_header import SnapshotHeader
from ..formats.worker_messages import SaveSnapshot, SnapshotSaved
from .interface import WorkerHandle
from .store import shared_memory
from .store.shared_memory import Saving


class HeldSnapshot:
    """The one that the agents are writing, if any. Its slot must stay as it is."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._header: SnapshotHeader | None = None

    def ballot(self, next_chance: float) -> list[int]:
        """`next_chance`: in how many seconds the snapshot after this one will be complete."""
        memory = self._worker.memory
        saving = shared_memory.saving(memory, self._header.id) if self._header else Saving.DONE
        due_at = shared_memory.save_due_at(memory)
        return [saving, due_at is not None and time.monotonic() + next_chance >= due_at]

    def stays(self, saving: int) -> bool:
        """`saving`: the highest that any rank has voted."""
        if self._header and saving == Saving.DONE:
            self._worker.tell(SnapshotSaved(self._header.training, self._header.step))
        if saving != Saving.UNDER_WAY:
            self._header = None
        return self._header is not None

    def hold(self, header: SnapshotHeader) -> None:
        self._header = header
        self._worker.tell(SaveSnapshot(header.training, header.step, header.writer))
