"""A node's line to the coordinator: dials until it is let in, and again whenever it is lost."""

from __future__ import annotations

import errno
import os
import socket
import threading
import time
from typing import Callable, Protocol

from ..formats import protocol
from ..system import network
from ..system.connection import Connection, Message
from ..system.loop import Loop

_CONNECT_TIMEOUT = 3.0
_LONGEST_PAUSE = 0.25
_FIRST_REMINDER, _LONGEST_REMINDER = 3.0, 60.0


class ClientListener(Protocol):
    def hello(self) -> Message: ...

    def on_connected(self, coordinator: str) -> None: ...

    def on_message(self, message: Message) -> None: ...

    def on_disconnected(self, reason: str) -> None: ...

    def on_unreachable(self, problem: str, final: bool) -> None: ...


class Client:
    def __init__(
        self,
        loop: Loop,
        address: tuple[str, int],
        token: str | None,
        timeouts: tuple[float, float],
        listener: ClientListener,
    ) -> None:
        """`timeouts`: for silence once linked, and for getting linked."""
        self.connected = False
        self.own_address = ""
        self._loop = loop
        self._host, self._port = address
        self._token = token
        self._silence, self._patience = timeouts
        self._listener = listener
        self._connection: Connection | None = None
        self._challenge = ""
        self._heard = self._since = self._last_connected = time.monotonic()
        self._reminder = _FIRST_REMINDER
        self._problem = "no answer"
        self._dial(0)
        self._beat()

    def send(self, message: Message) -> None:
        if self.connected and self._connection:
            self._connection.send(message)

    def silence(self) -> float:
        return time.monotonic() - self._last_connected

    def _dial(self, pause: float) -> None:
        self._loop.after(pause, lambda: self._in_a_thread(self._connect, self._on_dialled))

    def _in_a_thread(
        self,
        work: Callable[[], socket.socket | None],
        then: Callable[[socket.socket | None], None],
    ) -> None:
        """A name server or a black hole can take seconds, and the workers need us meanwhile."""
        read_end, write_end = os.pipe()
        result: list[socket.socket | None] = []

        def run() -> None:
            try:
                result.append(work())
            finally:
                os.close(write_end)

        def done() -> None:
            self._loop.on_readable(read_end, None)
            os.close(read_end)
            then(result[0] if result else None)

        self._loop.on_readable(read_end, done)
        threading.Thread(target=run, daemon=True).start()

    def _connect(self) -> socket.socket | None:
        try:
            sock = socket.create_connection((self._host, self._port), _CONNECT_TIMEOUT)
            if sock.getsockname() != sock.getpeername():  # a free local port can answer itself
                return sock
            sock.close()
            self._problem = os.strerror(errno.ECONNREFUSED)
        except (OSError, UnicodeError) as error:
            self._problem = getattr(error, "strerror", None) or str(error)
        return None

    def _on_dialled(self, sock: socket.socket | None) -> None:
        if sock is None:
            self._redial()
            return
        self.own_address = network.plain(sock.getsockname()[0])
        self._heard = time.monotonic()
        self._connection = Connection(self._loop, sock, self._receive, self._lose)

    def _redial(self) -> None:
        self._dial(min(0.01 + (time.monotonic() - self._since) / 10, _LONGEST_PAUSE))

    def _receive(self, message: Message) -> None:
        assert self._connection
        self._heard, kind = time.monotonic(), message["type"]
        if not protocol.is_valid(message, protocol.FROM_COORDINATOR):
            self._lose("sent a malformed message")
        elif self.connected or kind == "refused":
            self._last_connected = self._heard
            self._listener.on_message(message)
        elif kind == "challenge":
            self._challenge = os.urandom(16).hex()
            proof = protocol.proof(self._token, "node", message["challenge"])
            opening = {"version": protocol.VERSION, "proof": proof, "challenge": self._challenge}
            self._connection.send({"type": "hello", **opening, **self._listener.hello()})
        elif kind == "welcome" and protocol.proves(
            message["proof"], self._token, "coordinator", self._challenge
        ):
            self.connected = True
            self._listener.on_connected(message["coordinator"])
        else:
            self._lose("could not prove PACELINE_TOKEN")

    def _lose(self, reason: str) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._problem = None, f"it {reason}"
        if self.connected:
            self.connected = False
            self._since, self._reminder = time.monotonic(), _FIRST_REMINDER
            self._listener.on_disconnected(reason)
        self._redial()

    def _beat(self) -> None:
        now = time.monotonic()
        if self._connection and now - self._heard > self._silence:
            self._connection.drain()  # we may have been the one who slept
        if self._connection and now - self._heard > self._silence:
            self._lose(f"was silent for {self._silence:g}s")
        self.send({"type": "beat", "round": 0})
        waited = time.monotonic() - self._since
        if not self.connected and waited >= min(self._reminder, self._patience):
            self._reminder = waited + min(self._reminder * 2, _LONGEST_REMINDER)
            where = f"the coordinator at {network.endpoint(self._host, self._port)}"
            self._listener.on_unreachable(f"{where} ({self._problem})", waited >= self._patience)
        self._loop.after(min(1.0, self._silence / 4), self._beat)
