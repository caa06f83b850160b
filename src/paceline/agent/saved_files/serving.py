"""Hands out the saved files, in threads, so that the agent's loop never waits for them."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import stat
import threading
import time
from collections.abc import Sequence
from typing import Callable

from ..formats import protocol
from .folder import Folder, Stamp, stamp_of
from .wire import Greeting, Header, Inquiry, Line, Listing, Wanted

_MOST_CALLERS = 64


class FileServer:
    def __init__(
        self, folders: Sequence[Folder], token: str, saved: Callable[[Folder], dict[str, Stamp]]
    ) -> None:
        self.began: dict[int, float] = {}
        """When the latest attempt did, by its number."""
        self._folders = folders
        self._token = token
        self._saved = saved
        self._room = threading.Semaphore(_MOST_CALLERS)

    def serve(self, listener: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while self._room.acquire():
            try:
                caller = listener.accept()[0]
            except OSError:
                self._room.release()
                time.sleep(0.1)
                continue
            threading.Thread(target=self._attend, args=(caller,), daemon=True).start()

    def _attend(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError), caller, contextlib.closing(Line(caller)) as line:
            line.send(Greeting(challenge := os.urandom(16).hex()))
            theirs = line.receive(Greeting)
            if protocol.proves(theirs.proof, self._token, "reader", challenge):
                line.send(Greeting("", protocol.proof(self._token, "files", theirs.challenge)))
                while True:
                    self._answer(line, line.receive(Inquiry))
        self._room.release()

    def _answer(self, line: Line, inquiry: Inquiry) -> None:
        listing = self._listing(inquiry)
        line.send(listing)
        while (name := line.receive(Wanted).name) in listing.files:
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
