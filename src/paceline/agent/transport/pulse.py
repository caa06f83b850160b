"""Tells an agent that is frozen from one that is only slow, or out of reach.

A thread answers at a port of its own, also while the loop is stuck on a disk. If the kernel takes
the connection and that thread says nothing, the whole process has stopped running.
"""

from __future__ import annotations

import contextlib
import signal
import socket
import threading
import time
from typing import Callable

from ..formats.electors import Address
from ..system import network
from ..system.loop import EventLoop
from .dialling import Dialled, dial

_SHARE = 0.15  # of --node-timeout, both for the silence and for the wait for a pulse
_SHORTEST = 3.0


def serve(host: str) -> int:
    """Return the port."""
    listener = network.listen(host, 0)

    def answer() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            try:
                caller = listener.accept()[0]
            except OSError:
                time.sleep(0.1)
                continue
            with caller, contextlib.suppress(OSError):
                caller.send(b".")

    threading.Thread(target=answer, daemon=True).start()
    return int(listener.getsockname()[1])


def patience(node_timeout: float) -> float:
    """The silence after which a pulse is taken, and the time that it is given."""
    return max(node_timeout * _SHARE, _SHORTEST)


def take(loop: EventLoop, address: Address, seconds: float, then: Callable[[bool], None]) -> None:
    """Call back with whether that agent is frozen."""

    def dialled(sock: Dialled) -> None:
        if isinstance(sock, OSError):
            then(False)
        else:
            loop.after(seconds, lambda: listen(sock))

    def listen(sock: socket.socket) -> None:
        with sock:
            sock.setblocking(False)
            is_silent = False
            try:
                sock.recv(1)
            except BlockingIOError:
                is_silent = True
            except OSError:
                pass
        # If we have not run either, the whole machine has paused, and it has had no chance.
        then(is_silent and not loop.recent_freeze())

    dial(loop, address, seconds, dialled)
