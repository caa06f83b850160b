"""A worker's line to its agent."""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import json
import os
from select import POLLIN, poll
from typing import Any, Callable, TypeVar

from ..formats.codec import Message, encode

Received = TypeVar("Received")

_OUT_OF_THE_WAY = 100


def move_away(fd: int) -> int:
    """Leave the low numbers to the script, and keep the descriptor from programs that it runs."""
    try:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _OUT_OF_THE_WAY)
    except OSError:
        os.set_inheritable(fd, False)
        return fd
    os.close(fd)
    return moved


class Channel:
    def __init__(self, fd: int) -> None:
        self.fd = move_away(fd)
        self._inode = os.fstat(self.fd).st_ino
        self._received = b""
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock: Any = _thread.RLock()  # re-entrant, since a signal handler may send too
        self._put_off: dict[int, Callable[[], object]] = {}

    def send(self, message: Message) -> None:
        data = encode(message)
        with contextlib.suppress(OSError), self._lock:
            while data and self.is_open():
                data = data[os.write(self.fd, data) :]
        if action := self._put_off.pop(_thread.get_ident(), None):
            self.between_messages(action)

    def between_messages(self, action: Callable[[], object]) -> None:
        """Run a signal's handler. Inside `send` it would silence the other threads while it ran."""
        if self._lock._is_owned():
            self._put_off[_thread.get_ident()] = action
        else:
            action()

    def receive(self, parse: Callable[[object], Received]) -> Received:
        """Wait for the agent's next message. With no agent, there is nothing left to do."""
        message = self.listen(parse)
        if message is None:
            os._exit(1)
        return message

    def listen(self, parse: Callable[[object], Received]) -> Received | None:
        while b"\n" not in self._received:
            try:
                data = os.read(self.fd, 1 << 16) if self.is_open() else b""
            except OSError:
                data = b""
            if not data:
                return None
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return parse(json.loads(line))

    def has_word(self, seconds: float) -> bool:
        """Wait that long at most for something to read."""
        poller = poll()
        poller.register(self.fd, POLLIN)
        return b"\n" in self._received or bool(poller.poll(seconds * 1000))

    def is_open(self) -> bool:
        """A script may close every descriptor, and open a file of its own under this number."""
        try:
            return os.fstat(self.fd).st_ino == self._inode
        except OSError:
            return False
