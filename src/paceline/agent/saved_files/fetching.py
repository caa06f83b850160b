"""Brings one folder up to date with the first node's. No file of this node's own is ever lost."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import stat
import time
from typing import Callable, NamedTuple

from ..state import whole_files
from ..system.line import Line
from .folder import Copy, CopyRecord, Folder, Stamp
from .wire import TIME_TO_LIST, Header, Inquiry, Listing, Wanted

_STAGING = ".paceline-incoming"


class FetchOutcome(NamedTuple):
    copied: int = 0
    set_aside: int = 0


class Fetch:
    def __init__(
        self, line: Line, folder: Folder, saved: Callable[[Folder], dict[str, Stamp]]
    ) -> None:
        self._line = line
        self._folder = folder
        self._own = functools.cache(lambda: saved(folder))
        self._record = folder.read()
        self._staging = os.path.join(folder.path, _STAGING)

    def run(self, index: int, attempt: int | None) -> FetchOutcome:
        """With no `attempt`, the workers are running, and may be in the middle of a save."""
        record = self._record
        self._line.send(Inquiry(index, record.id, attempt, record.source, list(record.copies)))
        listing = self._line.receive(Listing, TIME_TO_LIST)
        if listing.problem or listing.id == self._record.id:
            self._line.send(Wanted(""))
            if listing.problem:
                raise OSError(listing.problem)
            return FetchOutcome()
        wanted = self._choose(listing, is_running=attempt is None)
        try:
            received = {name: self._receive(name, attempt is None) for name in wanted}
            self._line.send(Wanted(""))
            return self._install(listing, received)
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _is_a_copy(self, name: str) -> bool:
        copy = self._record.copies.get(name)
        return copy is not None and copy.own == self._folder.stamp(name)

    def _is_wanted(self, name: str, source: Stamp) -> bool:
        if os.path.isabs(name) or ".." in name.split("/") or "\0" in name:
            raise OSError("the first node has named a file outside its folder")
        record = self._record
        if self._folder.stamp(name) is None:
            return True
        if self._is_a_copy(name):
            return record.copies[name].source != source
        # Otherwise each node writes a file of this name for itself.
        return record.source == record.id or name not in self._own()

    def _choose(self, listing: Listing, is_running: bool) -> list[str]:
        """The oldest first, so that the times of the copies are in the same order."""
        files, too_new = listing.files, set(listing.too_new)
        wanted = [x for x in files if x not in too_new and self._is_wanted(x, files[x])]
        wanted.sort(key=lambda name: files[name].written)
        free = shutil.disk_usage(self._folder.path).free
        size = sum(files[name].size for name in wanted)
        if is_running:  # the job needs room too, so the newest must do for now
            at = 0
            while size > free // 2:
                size, at = size - files[wanted[at]].size, at + 1
            return wanted[at:]
        if size > free:
            raise OSError(
                f"they need {size / 2**20:.0f} MiB in {self._folder.path}, and {free >> 20} MiB "
                "are free. Make room there, or delete old checkpoints on the first node"
            )
        return wanted

    def _receive(self, name: str, must_be_whole: bool) -> Stamp | None:
        """Return the stamp of its source, or None if it is of no use."""
        line, path = self._line, os.path.join(self._staging, name)
        line.send(Wanted(name))
        header = line.receive(Header)
        if header.stamp is None:
            return None
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # left by an agent that was killed
        if stat.S_ISLNK(header.mode):
            os.symlink(line.incoming.read(header.stamp.size), path)
            return header.stamp if line.receive(Header) == header else None
        with open(path, "wb") as file:
            os.fchmod(file.fileno(), header.mode & 0o777)
            left = header.stamp.size
            while left and (data := line.incoming.read(min(left, 1 << 20))):
                left -= file.write(data)
        if line.receive(Header) != header:
            return None
        is_cut_off = must_be_whole and header.stamp.size and not whole_files.is_whole(path)
        return None if is_cut_off else header.stamp

    def _install(self, listing: Listing, received: dict[str, Stamp | None]) -> FetchOutcome:
        """Only once all has arrived, so that a checkpoint of several files is not left half new."""
        folder, record = self._folder, self._record
        arrived = {name: stamp for name, stamp in received.items() if stamp}
        copies = {name: copy for name, copy in record.copies.items() if self._is_a_copy(name)}
        displaced = {name for name in arrived if name not in copies and folder.stamp(name)}
        if record.source != listing.id:
            # What the new first node lacks may be the only one, yet the script must not find it.
            earlier = self._own() if record.source == record.id else copies
            displaced |= earlier.keys() - listing.files.keys()
        batch = time.strftime("%Y%m%d-%H%M%S")
        for name in displaced:
            folder.set_aside(name, batch)
            copies.pop(name, None)
        for name, source in arrived.items():
            os.makedirs(os.path.dirname(os.path.join(folder.path, name)), exist_ok=True)
            os.replace(os.path.join(self._staging, name), os.path.join(folder.path, name))
            copies[name] = Copy(source, folder.stamp(name) or source)
        if len(arrived) == len(received):  # or an old checkpoint may be our last whole one
            for name in copies.keys() - listing.files.keys():
                folder.remove(name)
                del copies[name]
        if (new := CopyRecord(record.id, record.since, listing.id, copies)) != record:
            folder.write(new)
        return FetchOutcome(len(arrived), len(displaced))
