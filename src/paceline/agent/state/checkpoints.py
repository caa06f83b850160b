"""The checkpoints that a trainer has written to their end, and their supplements.

The list tells this training's from those that lay in the folder before, or that another has written
over. It also finds them when each attempt has a folder of its own, as under Hydra.

A checkpoint lacks some of the state, such as the place in the data and a callback's attributes. So
after each, the ranks write a *supplement*: a snapshot of everything but the weights and moments.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import zlib

from ..formats.origin import NotedCheckpoint, Origin, TrainingRecord
from . import whole_files
from .store import files, records

_KEPT = 10
_STAMPED_FILES, _STAMPED_BYTES = 16, 1 << 16


class TrainerCheckpoints:
    """Rank 0 keeps the list."""

    def __init__(self, folder: str, origin: Origin, noted: list[NotedCheckpoint]) -> None:
        self.noted = noted
        self._folder = folder
        self._origin = origin

    def write(self, origin: Origin | None = None) -> None:
        self._origin = origin or self._origin
        records.write(self._folder, TrainingRecord(self._origin, self.noted))

    def add(self, step: int, path: str, is_finite: bool) -> None:
        earlier = [x for x in self.noted if x.path != path and os.path.exists(x.path)]
        finite = [x for x in earlier if x.is_finite and not x.is_undone][-1:]
        kept = earlier[1 - _KEPT :]
        self.noted = [*(x for x in finite if x not in kept), *kept]
        self.noted.append(NotedCheckpoint(step, path, _stamps(path), is_finite))
        self.write()

    def stamp_again(self, step: int) -> None:
        """Once all ranks, and any thread that saves in the background, have had time to write."""
        self.noted = [
            x._replace(stamps=_stamps(x.path)) if x.step == step else x for x in self.noted
        ]
        self.write()

    def undo_after(self, step: int) -> None:
        self.noted = [x._replace(is_undone=x.is_undone or x.step > step) for x in self.noted]


def prune_supplements(folder: str, training: str, paths_by_step: dict[int, list[str]]) -> None:
    """Those whose checkpoint the trainer has removed."""
    for path, step in files.steps_by_path(folder, training).items():
        if not any(map(os.path.exists, paths_by_step.get(step, ()))):
            files.discard(path)


def keep_a_copy(checkpoint: NotedCheckpoint, folder: str) -> str:
    """Return its path. A link would not do, since a trainer writes over its files in place."""
    copy = os.path.join(folder, os.path.basename(checkpoint.path))
    if not os.path.exists(copy):
        partial = f"{copy}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        os.makedirs(folder, exist_ok=True)
        try:
            is_a_folder = os.path.isdir(checkpoint.path)
            (shutil.copytree if is_a_folder else shutil.copy)(checkpoint.path, partial)
            os.rename(partial, copy)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            files.discard(partial)
    return copy


def set_aside(later: list[NotedCheckpoint], step: int, named: str) -> None:
    """Training goes back to that step, and would write over them. The script needs `named`."""
    name = f"after-step-{step}-{os.urandom(2).hex()}"
    for checkpoint in (x for x in later if os.path.exists(x.path)):
        folder = os.path.join(os.path.dirname(checkpoint.path), files.UNUSED, name)
        if checkpoint.path == named:
            keep_a_copy(checkpoint, folder)
        else:
            os.makedirs(folder, exist_ok=True)
            os.rename(checkpoint.path, os.path.join(folder, os.path.basename(checkpoint.path)))


def problem_of(checkpoint: NotedCheckpoint) -> str:
    """Why it cannot be loaded. Empty if it can."""
    if not whole_files.is_whole(checkpoint.path):
        return "is damaged"
    if any(_stamp(checkpoint.path, name) != stamp for name, stamp in checkpoint.stamps.items()):
        return "has been written over"
    return ""


def _stamps(path: str) -> dict[str, int]:
    names = ["."]
    if os.path.isdir(path):
        with contextlib.suppress(OSError):
            sizes = {x: os.path.getsize(os.path.join(path, x)) for x in whole_files.files_in(path)}
            names = sorted(sizes, key=lambda name: -sizes[name])[:_STAMPED_FILES]
    return {name: _stamp(path, name) for name in names}


def _stamp(path: str, name: str) -> int:
    """Of both ends of the file. Its time would not survive a copy to another machine."""
    try:
        with open(os.path.normpath(os.path.join(path, name)), "rb") as file:
            start = file.read(_STAMPED_BYTES)
            file.seek(max(os.fstat(file.fileno()).st_size - _STAMPED_BYTES, 0))
            return zlib.crc32(start + file.read(_STAMPED_BYTES))
    except OSError:
        return 0
