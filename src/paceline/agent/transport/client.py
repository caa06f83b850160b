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
from ..system.connection import Connection
from ..system.loop import Loop

_CONNECT_TIMEOUT = 3.0
_LONGEST_PAUSE = 0.25
_UNPROVEN = "could not prove PACELINE_TOKEN"
_FIRST_REMINDER, _LONGEST_REMINDER = 3.0, 60.0


class ClientListener(Protocol):
    def hello(self) -> protocol.Hello: ...

    def on_connected(self, coordinator: str) -> None: ...

    def on_command(self, command: protocol.Command) -> None: ...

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
        """`timeouts`: for silence once connected, and for getting connected."""
        self.connected = False
        self.own_address = ""
        self._loop = loop
        self._host, self._port = address
        self._token = token
        self._silence, self._patience = timeouts
        self._listener = listener
        self._connection: Connection[protocol.FromCoordinator] | None = None
        self._challenge = ""
        self._heard = self._since = self._last_connected = time.monotonic()
        self._reminder = _FIRST_REMINDER
        self._problem = "no answer"
        self._dial(0)
        self._beat()

    def send(self, message: protocol.FromNode) -> None:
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
        self._connection = Connection(
            self._loop, sock, protocol.parse_from_coordinator, self._receive, self._lose
        )

    def _redial(self) -> None:
        self._dial(min(0.01 + (time.monotonic() - self._since) / 10, _LONGEST_PAUSE))

    def _receive(self, message: protocol.FromCoordinator) -> None:
        self._heard = time.monotonic()
        if self.connected:
            self._last_connected = self._heard
        if isinstance(message, protocol.Challenge):
            self._introduce(message.challenge)
        elif isinstance(message, protocol.Welcome):
            self._on_welcome(message)
        elif not (self.connected or isinstance(message, protocol.Refused)):
            self._lose(_UNPROVEN)
        elif not isinstance(message, protocol.Heartbeat):
            self._listener.on_command(message)

    def _introduce(self, challenge: str) -> None:
        assert self._connection
        self._challenge = os.urandom(16).hex()
        proof = protocol.proof(self._token, "node", challenge)
        hello = self._listener.hello()
        self._connection.send(hello._replace(proof=proof, challenge=self._challenge))

    def _on_welcome(self, welcome: protocol.Welcome) -> None:
        if protocol.proves(welcome.proof, self._token, "coordinator", self._challenge):
            self.connected = True
            self._listener.on_connected(welcome.coordinator)
        else:
            self._lose(_UNPROVEN)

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
        self.send(protocol.Heartbeat())
        waited = time.monotonic() - self._since
        if not self.connected and waited >= min(self._reminder, self._patience):
            self._reminder = waited + min(self._reminder * 2, _LONGEST_REMINDER)
            where = f"the coordinator at {network.endpoint(self._host, self._port)}"
            self._listener.on_unreachable(f"{where} ({self._problem})", waited >= self._patience)
        self._loop.after(min(1.0, self._silence / 4), self._beat)
