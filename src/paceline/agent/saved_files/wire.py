"""What a node and the first node say to each other, a line of JSON at a time."""

import json
import socket
from typing import NamedTuple, Optional, TypeVar

from ..formats import codec
from .folder import Stamp

T = TypeVar("T")

TIMEOUT = 30.0
_TIME_TO_LIST = 600.0
_LONGEST_LINE, _LONGEST_GREETING = 1 << 30, 1 << 10


class Greeting(NamedTuple):
    """The first node's, and then the caller's. Each proves that it has the job's token."""

    challenge: str
    proof: Optional[str] = None


class Inquiry(NamedTuple):
    folder: int
    id: str
    attempt: Optional[int]
    """What has been written since it began is left for later. None: nothing is."""
    source: str = ""
    copies: list[str] = []  # noqa: RUF012
    """Those that the caller has from `source`. They follow it, even if it is the user's by now."""


class Listing(NamedTuple):
    id: str
    files: dict[str, Stamp]
    too_new: list[str]
    problem: str = ""


class Wanted(NamedTuple):
    """Of the folder that was last listed. An empty name ends that folder."""

    name: str


class Header(NamedTuple):
    """Before a file's bytes. After them comes another, which is the same if the file still is."""

    stamp: Optional[Stamp]
    """None if it is gone."""
    mode: int = 0


class Line:
    """Its methods raise OSError."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(TIMEOUT)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.incoming = connected.makefile("rb")

    def send(self, message: codec.Message) -> None:
        self.socket.sendall(codec.encode(message))

    def receive(self, kind: type[T]) -> T:
        limit = _LONGEST_GREETING if kind is Greeting else _LONGEST_LINE
        # Each side walks its whole folder before it says one of these.
        self.socket.settimeout(_TIME_TO_LIST if kind in (Inquiry, Listing, Wanted) else TIMEOUT)
        try:
            message: T = codec.parser(kind)(json.loads(self.incoming.readline(limit)))
        except (ValueError, RecursionError):
            raise ConnectionError("the connection was closed") from None
        return message

    def close(self) -> None:
        self.incoming.close()
        self.socket.close()
