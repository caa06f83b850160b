"""Asks other nodes who coordinates, again and again, and keeps their latest answers."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterable
from typing import Callable

from ..formats import protocol
from ..formats.electors import Address, Standing
from ..system.connection import Connection
from ..system.loop import EventLoop
from .credentials import Credentials
from .dialling import Dialled, dial

_TIMEOUT = 1.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 0.3
_SHELF_LIFE = 2 * _TIMEOUT + _LONGEST_PAUSE


class Inquiries:
    def __init__(
        self,
        loop: EventLoop,
        job: str,
        credentials: Credentials,
        own_standing: Callable[[], Standing],
        on_result: Callable[[Address, Standing | None, bool], None],
    ) -> None:
        """`on_result` also gets whether the connection was refused."""
        self._loop = loop
        self._job = job
        self._credentials = credentials
        self._own_standing = own_standing
        self._on_result = on_result
        self._answers: dict[Address, tuple[float, Standing | None]] = {}
        self._wanted: set[Address] = set()
        self._under_way: set[Address] = set()
        self._since = 0.0

    @property
    def answers(self) -> dict[Address, Standing | None]:
        oldest = time.monotonic() - _SHELF_LIFE
        self._answers = {where: x for where, x in self._answers.items() if x[0] > oldest}
        return {address: standing for address, (_, standing) in self._answers.items()}

    def keep_asking(self, addresses: Iterable[Address]) -> None:
        """These, and no others."""
        wanted = set(addresses)
        if wanted - self._wanted:
            self._since = time.monotonic()
        self._wanted = wanted
        for address in wanted - self._under_way:
            self._under_way.add(address)
            self._ask(address)

    def forget(self) -> None:
        self._answers.clear()

    def note(self, address: Address, standing: Standing | None, refused: bool = False) -> None:
        self._answers[address] = (time.monotonic(), standing)
        self._on_result(address, standing, refused)

    def _ask(self, address: Address) -> None:
        def dialled(sock: Dialled) -> None:
            if isinstance(sock, OSError):
                self._done(address, None, refused=isinstance(sock, ConnectionRefusedError))
            else:
                self._exchange(address, sock)

        if address in self._wanted:
            dial(self._loop, address, _TIMEOUT, dialled)
        else:
            self._under_way.discard(address)

    def _exchange(self, address: Address, sock: socket.socket) -> None:
        challenge = os.urandom(16).hex()

        def end(standing: Standing | None) -> None:
            timer.cancel()
            connection.close()
            self._done(address, standing)

        def receive(message: protocol.FromCoordinator) -> None:
            if isinstance(message, protocol.Challenge):
                proofs = self._credentials.offer("inquirer", message.challenge)
                standing = self._own_standing()
                connection.send(protocol.Inquiry(self._job, standing, proofs, challenge))
            elif isinstance(message, protocol.Answer):
                key = self._credentials.match([message.proof], "answer", challenge)
                end(message.standing if key and key.is_full else None)
            else:
                end(None)

        parse = protocol.parse_from_coordinator
        connection = Connection(self._loop, sock, parse, receive, lambda _: end(None))
        timer = self._loop.after(_TIMEOUT, lambda: end(None))

    def _done(self, address: Address, standing: Standing | None, refused: bool = False) -> None:
        pause = min(_SHORTEST_PAUSE + (time.monotonic() - self._since) / 10, _LONGEST_PAUSE)
        self._loop.after(pause, lambda: self._ask(address))
        self.note(address, standing, refused)
