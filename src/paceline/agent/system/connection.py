"""Messages between our processes: one JSON object a line, limited in length, never a pickle."""

from __future__ import annotations

import contextlib
import json
import socket
from typing import Callable, Generic, TypeVar

from ..formats.codec import Message, encode
from .loop import EventLoop

MESSAGE_LIMIT = 1 << 20
CLOSED = "closed the connection"

Received = TypeVar("Received")


class Connection(Generic[Received]):
    """A socket on the loop. `on_close` gets the reason, unless we closed it ourselves."""

    def __init__(
        self,
        loop: EventLoop,
        sock: socket.socket,
        parse: Callable[[object], Received],
        on_message: Callable[[Received], None],
        on_close: Callable[[str], None],
        limit: int = MESSAGE_LIMIT,
    ) -> None:
        self.socket = sock
        self.parse = parse
        self.on_message = on_message
        self.on_close = on_close
        self.limit = limit
        self.closed = False
        self._loop = loop
        self._received = b""
        self._unsent = bytearray()
        sock.setblocking(False)
        with contextlib.suppress(OSError):  # not TCP, or reset already
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop.on_readable(sock.fileno(), self._read)

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        if not self.closed:
            self._unsent += data
            self._flush()

    def drain(self) -> None:
        """Deliver what has already arrived."""
        while not self.closed and self._read():
            pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.on_readable(self.socket.fileno(), None)
            self._loop.on_writable(self.socket.fileno(), None)
            self.socket.close()

    def _read(self) -> bool:
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._fail(CLOSED)
            return False
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            message = self._decode(line)
            if message is None:
                self._fail("sent something that is not a Paceline message")
            if self.closed or message is None:
                return False
            self.on_message(message)
        if len(self._received) > self.limit:
            self._fail(f"sent a message of more than {self.limit} bytes")
        return True

    def _decode(self, line: bytes) -> Received | None:
        try:
            return self.parse(json.loads(line)) if len(line) <= self.limit else None
        except (ValueError, RecursionError):
            return None

    def _flush(self) -> None:
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the reading side reports the loss, after the last messages
        self._loop.on_writable(self.socket.fileno(), self._flush if self._unsent else None)

    def _fail(self, reason: str) -> None:
        if not self.closed:
            self.close()
            self.on_close(reason)
