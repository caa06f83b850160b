"""Opens a connection without holding up the loop."""

from __future__ import annotations

import errno
import os
import socket
import threading
from typing import Callable, Union

from ..formats.electors import Address
from ..system.loop import Loop

Dialled = Union[socket.socket, OSError]


def dial(loop: Loop, address: Address, timeout: float, then: Callable[[Dialled], None]) -> None:
    """In a thread: a name server or a black hole can take seconds, and the workers need us."""
    read_end, write_end = os.pipe()
    result: list[Dialled] = []

    def run() -> None:
        try:
            result.append(_connect(address, timeout))
        finally:
            os.close(write_end)

    def done() -> None:
        loop.on_readable(read_end, None)
        os.close(read_end)
        then(result[0] if result else OSError("no answer"))

    loop.on_readable(read_end, done)
    threading.Thread(target=run, daemon=True).start()


def _connect(address: Address, timeout: float) -> Dialled:
    try:
        sock = socket.create_connection(address, timeout)
        if sock.getsockname() != sock.getpeername():  # a free local port can answer itself
            return sock
    except OSError as error:
        return error
    except (UnicodeError, OverflowError) as error:
        return OSError(str(error))
    sock.close()
    return ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
