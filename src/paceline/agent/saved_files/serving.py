"""Hands out the saved files, in threads, so that the agent's loop never waits for them."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Sequence
from typing import Callable

from ..system.line import Line, serve
from .folder import Folder, Stamp, stamp_of
from .wire import SERVICE, TIME_TO_LIST, Header, Inquiry, Listing, Wanted


class FileServer:
    def __init__(
        self, folders: Sequence[Folder], token: str, saved: Callable[[Folder], dict[str, Stamp]]
    ) -> None:
        self.began: dict[int, float] = {}
        """When the latest attempt did, by its number."""
        self._folders = folders
        self._token = token
        self._saved = saved

    def serve(self, listener: socket.socket) -> None:
        serve(listener, lambda: self._token, SERVICE, self._attend)

    def _attend(self, line: Line) -> None:
        while True:
            self._answer(line, line.receive(Inquiry, TIME_TO_LIST))

    def _answer(self, line: Line, inquiry: Inquiry) -> None:
        listing = self._listing(inquiry)
        line.send(listing)
        while (name := line.receive(Wanted, TIME_TO_LIST).name) in listing.files:
            _send(line, os.path.join(self._folders[inquiry.folder].path, name))

    def _listing(self, inquiry: Inquiry) -> Listing:
        try:
            folder = self._folders[inquiry.folder]
            id = folder.read().id
            files = {} if id == inquiry.id else self._saved(folder)
            if id == inquiry.source != inquiry.id:
                files |= folder.stamps_of(set(inquiry.copies) - files.keys())
        except (OSError, IndexError) as error:
            return Listing("", {}, [], str(error))
        began = None if inquiry.attempt is None else self.began.get(inquiry.attempt)
        too_new = [name for name, stamp in files.items() if began and stamp.written >= began]
        return Listing(id, files, too_new)


def _send(line: Line, path: str) -> None:
    with contextlib.ExitStack() as stack:
        try:
            status = os.lstat(path)
            target = os.readlink(os.fsencode(path)) if stat.S_ISLNK(status.st_mode) else None
            file = stack.enter_context(open(path, "rb")) if target is None else None
        except OSError:
            line.send(Header(None))
            return
        status = os.fstat(file.fileno()) if file else status
        line.send(Header(stamp_of(status), status.st_mode))
        if file:
            sent = line.socket.sendfile(file, 0, status.st_size) if status.st_size else 0
            if sent < status.st_size:
                raise OSError("it has shrunk")
            status = os.fstat(file.fileno())
        line.socket.sendall(target or b"")
        line.send(Header(stamp_of(status), status.st_mode))
