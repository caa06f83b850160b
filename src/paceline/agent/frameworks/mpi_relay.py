"""Stands between an MPICH rank and its launcher, so that the agent alone ends ranks.

`MPI_Abort` only asks the launcher, and waits to be killed. And a launcher that saw the line close
would cut off every other rank, whose errors would hide the cause.
"""

from __future__ import annotations

import os
import re
import socket
from typing import Callable

from ..system.loop import EventLoop

_ABORT = re.compile(rb"cmd=abort\b(?:.*exitcode=(-?\d{1,10}))?")


class Relay:
    """Both sides ask and answer in turn, so a write never waits for long."""

    def __init__(self, loop: EventLoop, launcher: int, on_abort: Callable[[int], None]) -> None:
        self._loop = loop
        self._on_abort = on_abort
        self._launcher = socket.socket(fileno=launcher)
        self._rank, self._theirs = socket.socketpair()
        for source, target in ((self._rank, self._launcher), (self._launcher, self._rank)):
            self._connect(source, target)

    def hand_out(self) -> int:
        return os.dup(self._theirs.fileno())

    def close(self) -> None:
        for sock in (self._launcher, self._rank, self._theirs):
            self._loop.on_readable(sock.fileno(), None)
            sock.close()

    def _connect(self, source: socket.socket, target: socket.socket) -> None:
        def carry() -> None:
            try:
                data = source.recv(1 << 16)
                if source is self._rank and (abort := _ABORT.search(data)):
                    self._on_abort(int(abort[1] or 1) & 0xFF or 1)
                else:
                    target.sendall(data)
            except OSError:
                data = b""
            if not data:
                self._loop.on_readable(source.fileno(), None)

        source.settimeout(10)
        self._loop.on_readable(source.fileno(), carry)
