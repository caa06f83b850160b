"""Opens a connection without holding up the loop."""

from __future__ import annotations

import errno
import os
import socket
from typing import Callable, Union

from ..formats.electors import Address
from ..system.loop import EventLoop

Dialled = Union[socket.socket, OSError]


def dial(
    loop: EventLoop, address: Address, timeout: float, then: Callable[[Dialled], None]
) -> None:
    """In a thread: a name server or a black hole can take seconds, and the workers need us."""
    loop.in_a_thread(lambda: _connect(address, timeout), lambda x: then(x or OSError("no answer")))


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
