"""What becomes of snapshots that a training does not go on from. None is simply dropped."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Callable

from ..formats.snapshot_header import SnapshotHeader
from .interface import WorkerHandle
from .store import copies, files, shared_memory, spares, writing
from .store.shared_memory import FilledSlot

Condition = Callable[[SnapshotHeader], bool]


def move_to_disk(worker: WorkerHandle, folder: str, is_meant: Condition) -> None:
    """This rank's parts in memory. A later call finds them there, once they fit."""
    _empty(worker, folder, is_meant, keeps_the_witness=True)


def set_aside(
    worker: WorkerHandle, folders: Iterable[str], is_meant: Condition, is_disproved: bool = False
) -> None:
    """Out of memory and out of those folders, to where no attempt looks. The first is the run's.

    One that is disproved loses its witness, so that whoever moves it back takes it with no proof.
    """
    folders = list(dict.fromkeys(folders))
    _empty(worker, os.path.join(folders[0], files.UNUSED), is_meant, keeps_the_witness=False)
    for folder in folders if worker.local_rank == 0 else ():
        for part in files.listing(folder).parts:
            if is_meant(part.header):
                if is_disproved:
                    part.amend(part.header._replace(witness=None))
                files.set_aside(part.path)


def discard(worker: WorkerHandle, folders: Iterable[str], is_meant: Condition) -> None:
    """For snapshots whose steps are about to be taken again, with the same result."""
    for part in _in_memory(worker):
        if is_meant(part.header):
            part.slot.clear()
    for folder in dict.fromkeys(folders) if worker.local_rank == 0 else ():
        for file in files.listing(folder).parts:
            if is_meant(file.header):
                files.discard(file.path)


def _in_memory(worker: WorkerHandle) -> list[FilledSlot]:
    """This rank's parts. A node's first rank also looks after the copies of another node's."""
    own = shared_memory.filled_slots(worker.memory, [worker.local_rank])
    origins = {part.header.id: part.header.origin for part in own}  # they tell if it has finished
    return own + [
        FilledSlot(header._replace(origin=origins.get(header.id, header.origin)), slot)
        for header, slot in (copies.filled(worker.memory) if worker.local_rank == 0 else ())
    ]


def _empty(worker: WorkerHandle, folder: str, is_meant: Condition, keeps_the_witness: bool) -> None:
    for part in _in_memory(worker):
        if not is_meant(part.header):
            continue
        header = part.header if keeps_the_witness else part.header._replace(witness=None)
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
        others = (
            spare if keeps_the_witness else os.path.join(spare, files.UNUSED)
            for spare in filter(spares.make, worker.options.spare_folders)
        )
        with contextlib.suppress(writing.OvertakenError):
            place, problem = writing.write([part._replace(header=header)], folder, others)
            if problem:
                text = f"cannot write the snapshot of step {header.step} to {problem}"
                worker.warn(f"{text}. It is in {place}" if place else text, from_any_rank=True)
            if not place and keeps_the_witness:
                continue  # it stays in memory for as long as its place is not needed
        part.slot.free()
