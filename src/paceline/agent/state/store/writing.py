"""Brings snapshots from memory to the first disk that takes them. Training may go on meanwhile."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Callable, NamedTuple

from . import files, spares
from .shared_memory import FilledSlot


class OvertakenError(Exception):
    """The snapshot has left its slot, or is no longer wanted."""


class Written(NamedTuple):
    folder: str
    """Empty if no disk took it."""
    problem: str
    """Why it is not where it belongs."""


def write(
    parts: Sequence[FilledSlot],
    folder: str,
    spare_folders: Iterable[str],
    is_wanted: Callable[[], bool] = lambda: True,
    gently_until: float = 0.0,
) -> Written:
    """`gently_until` is given if the script goes on. It then also keeps room for a checkpoint."""
    problem = ""
    for place in itertools.chain([folder], spare_folders):
        if place != folder and not spares.make(place):
            continue
        try:
            _write_all(parts, place, is_wanted, gently_until)
            return Written(place, problem)
        except OSError as error:
            if error.filename2 and error.errno == errno.ENOENT:  # a worker has pruned it
                raise OvertakenError from None
            problem = problem or f"{folder}: {error.strerror}"
            with contextlib.suppress(OSError):
                os.rmdir(place)
    return Written("", problem)


def _write_all(
    parts: Sequence[FilledSlot], folder: str, is_wanted: Callable[[], bool], gently_until: float
) -> None:
    there = {(x.header.id, x.header.rank): x for x in files.listing(folder).parts}
    missing = []
    for part in parts:
        if file := there.get((part.header.id, part.header.rank)):
            file.amend(part.header)
        else:
            missing.append(part)
    if gently_until:
        _check_the_room(folder, 2 * sum(part.header.data_size for part in missing))
    with contextlib.ExitStack() as undo:  # half a snapshot would only take up room
        for part in missing:
            data = _data(part, is_wanted)
            file = files.write(folder, part.header, part.view_index(), data, gently_until)
            undo.callback(files.discard, file.path)
        undo.pop_all()


def _check_the_room(folder: str, size: int) -> None:
    disk = os.statvfs(folder if os.path.isdir(folder) else os.path.dirname(folder))
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < size:  # a bucket may report no size
        raise OSError(errno.ENOSPC, "it would leave too little space for the script")


def _data(part: FilledSlot, is_wanted: Callable[[], bool]) -> Iterator[memoryview]:
    """A rank clears the header before it touches the rest, so the last look vouches for all."""
    data = part.view_data()
    for start in range(0, len(data) + files.CHUNK, files.CHUNK):
        header = part.slot.header()
        if not (is_wanted() and header and header.id == part.header.id):
            raise OvertakenError
        yield data[start : start + files.CHUNK]
