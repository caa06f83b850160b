"""The agent's share in snapshots: it owns their memory, and writes them to disk at the end."""

from __future__ import annotations

import contextlib
import os

from ...formats.snapshot_header import is_whole
from . import files as snapshot_files
from . import shared_memory
from .shared_memory import FilledSlot


class SnapshotKeeper:
    def __init__(self, procs: int) -> None:
        self.fd = shared_memory.create()
        self.folders: dict[int, str] = {}
        """Where each series of snapshots belongs on disk."""
        self.saved_steps: dict[int, int] = {}
        """Of each series, the step up to which `Checkpoint` has saved it already."""
        self._procs = procs

    def write_to_disk(self, series: int) -> int | None:
        """Return the newest step that was written, if any. Raises OSError."""
        folder, parts = self.folders[series], self._worth_writing(series)
        for part in parts:
            snapshot_files.write(folder, part.header, part.view_index(), [part.view_data()])
        if not parts:
            return None
        identities = [part.header.identity for part in parts]
        snapshot_files.prune(folder, series, min(identities))
        return max(identities).step

    def remove_from_disk(self) -> None:
        """After a success, a later run has nothing to go on from."""
        for series, folder in self.folders.items():
            snapshot_files.remove(folder, series)
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _worth_writing(self, series: int) -> list[FilledSlot]:
        """The newest snapshot, and the one before it if another node may lack the newest."""
        filled = shared_memory.filled_slots(self.fd, series, self._procs)
        saved = self.saved_steps.get(series, -1)
        filled = [x for x in filled if x.header.series == series and x.header.step > saved]
        chosen: list[FilledSlot] = []
        for identity in sorted({part.header.identity for part in filled}, reverse=True):
            parts = [part for part in filled if part.header.identity == identity]
            headers = [part.header for part in parts]
            if len(parts) < self._procs and not is_whole(headers):
                continue
            chosen += parts
            if len(parts) == headers[0].world_size or any(x.is_everywhere for x in headers):
                break
        return chosen
