"""A worker's line to its agent."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from typing import Any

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

    def send(self, type: str, **fields: Any) -> None:
        data = json.dumps({"type": type, **fields}).encode() + b"\n"
        with contextlib.suppress(OSError):
            # A script may close every descriptor, and open a file of its own under this number.
            while data and os.fstat(self.fd).st_ino == self._inode:
                data = data[os.write(self.fd, data) :]

    def receive(self) -> dict[str, Any]:
        """Wait for the agent's next message. With no agent, there is nothing left to do."""
        while b"\n" not in self._received:
            try:
                data = os.read(self.fd, 1 << 16)
            except OSError:
                data = b""
            if not data:
                os._exit(1)
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        return message
