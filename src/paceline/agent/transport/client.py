"""A node's line to the coordinator: dials until it is let in, and again whenever it is lost."""

from __future__ import annotations

import functools
import os
import time
from typing import Protocol

from ..formats import protocol
from ..formats.electors import Address
from ..system import network
from ..system.connection import Connection
from ..system.loop import EventLoop
from . import pulse
from .credentials import Credentials
from .dialling import Dialled, dial

_CONNECT_TIMEOUT = 3.0
_LONGEST_PAUSE = 0.25
_UNPROVEN = "could not prove that it belongs to this job"
_FIRST_REMINDER, _LONGEST_REMINDER = 3.0, 60.0


class ClientListener(Protocol):
    def hello(self) -> protocol.Hello: ...

    def on_connected(self, coordinator: str) -> None: ...

    def on_heard(self) -> None: ...

    def on_command(self, command: protocol.Instruction) -> None: ...

    def on_disconnected(self, reason: str, was_closed: bool) -> None: ...

    def on_not_coordinating(self, leader: Address | None) -> None: ...

    def on_frozen(self) -> None: ...

    def on_unreachable(self, problem: str, final: bool) -> None: ...


class Client:
    def __init__(
        self,
        loop: EventLoop,
        credentials: Credentials,
        node_timeout: float,
        join_timeout: float,
        listener: ClientListener,
    ) -> None:
        self.connected = False
        self.own_address = ""
        self.target = Address("", 0)
        self._loop = loop
        self._credentials = credentials
        self._node_timeout, self._join_timeout = node_timeout, join_timeout
        self._is_own = False
        self._listener = listener
        self._connection: Connection[protocol.FromCoordinator] | None = None
        self._challenge = ""
        self._pulse: Address | None = None
        self._is_taking_a_pulse = False
        self._turn = 0
        """Grows with each new target, so that a slow dial of an earlier one is thrown away."""
        self._heard = self._since = self._last_connected = time.monotonic()
        self._reminder = _FIRST_REMINDER
        self._problem = "no answer"
        loop.after(0, self._beat)

    def connect_to(self, target: Address, is_own: bool = False) -> None:
        """`is_own`: the coordinator is in this very process, so its silence means nothing."""
        if (target, is_own) == (self.target, self._is_own):
            return
        self.target, self._is_own = target, is_own
        self._turn += 1
        self._hang_up("has stepped down", was_closed=False)
        self._dial(self._turn)

    def send(self, message: protocol.FromNode) -> None:
        if self.connected and self._connection:
            self._connection.send(message)

    def close(self) -> None:
        """For good."""
        self._turn += 1
        if self._connection:
            self._connection.close()

    def silence(self) -> float:
        return time.monotonic() - self._last_connected

    def _dial(self, turn: int) -> None:
        if turn == self._turn:
            then = functools.partial(self._on_dialled, turn)
            dial(self._loop, self.target, _CONNECT_TIMEOUT, then)

    def _on_dialled(self, turn: int, sock: Dialled) -> None:
        if isinstance(sock, OSError):
            if turn == self._turn:
                self._problem = sock.strerror or str(sock)
                self._redial()
        elif turn != self._turn:
            sock.close()
        else:
            self.own_address = network.plain(sock.getsockname()[0])
            self._heard = time.monotonic()
            parse, closed = protocol.parse_from_coordinator, self._on_closed
            self._connection = Connection(self._loop, sock, parse, self._receive, closed)

    def _redial(self) -> None:
        pause = min(0.01 + (time.monotonic() - self._since) / 10, _LONGEST_PAUSE)
        self._loop.after(pause, functools.partial(self._dial, self._turn))

    def _receive(self, message: protocol.FromCoordinator) -> None:
        self._heard = time.monotonic()
        if self.connected:
            self._last_connected = self._heard
            self._listener.on_heard()
        if isinstance(message, protocol.Challenge):
            self._introduce(message.challenge)
        elif isinstance(message, (protocol.Welcome, protocol.NotCoordinating)):
            self._on_reply(message)
        elif isinstance(message, protocol.Unrelated):
            self._on_unrelated(message.reason)
        elif isinstance(message, protocol.Answer) or not (
            self.connected or isinstance(message, protocol.Refused)
        ):
            self._lose(_UNPROVEN)
        elif not isinstance(message, protocol.Heartbeat):
            self._listener.on_command(message)

    def _introduce(self, challenge: str) -> None:
        assert self._connection
        self._challenge = os.urandom(16).hex()
        proofs = self._credentials.offer("node", challenge)
        hello = self._listener.hello()._replace(has_token=self._credentials.token is not None)
        self._connection.send(hello._replace(proofs=proofs, challenge=self._challenge))

    def _on_unrelated(self, reason: str) -> None:
        """Another job that has taken the address must not end a node that has trained."""
        if self._listener.hello().counters.coordinator:
            self._lose(f"refused this node: {reason}")
        else:
            self._listener.on_command(protocol.Refused(reason))

    def _on_reply(self, reply: protocol.Welcome | protocol.NotCoordinating) -> None:
        key = self._credentials.match([reply.proof], "coordinator", self._challenge)
        if key is None:
            self._lose(_UNPROVEN)
        elif isinstance(reply, protocol.NotCoordinating):
            self._lose("does not coordinate")
            self._listener.on_not_coordinating(reply.leader)
        else:
            self._credentials.adopt(reply, key, self._challenge)
            self.connected, self._last_connected = True, self._heard
            self._pulse = Address(self.target.host, reply.pulse_port) if reply.pulse_port else None
            self._listener.on_connected(reply.coordinator)

    def _on_closed(self, reason: str) -> None:
        self._lose(reason, was_closed=True)

    def _lose(self, reason: str, was_closed: bool = False) -> None:
        turn = self._turn
        self._hang_up(reason, was_closed)
        if turn == self._turn:
            self._redial()

    def _hang_up(self, reason: str, was_closed: bool) -> None:
        if self._connection:
            self._connection.close()
            self._problem = f"it {reason}"
        self._connection = None
        if self.connected:
            self.connected = False
            self._since, self._reminder = time.monotonic(), _FIRST_REMINDER
            self._listener.on_disconnected(reason, was_closed)

    def _beat(self) -> None:
        if not self._is_own:
            self._mind_the_silence()
        self.send(protocol.Heartbeat())
        waited = time.monotonic() - self._since
        if not self.connected and waited >= min(self._reminder, self._join_timeout):
            self._reminder = waited + min(self._reminder * 2, _LONGEST_REMINDER)
            where = f"the coordinator at {network.endpoint(*self.target)} ({self._problem})"
            self._listener.on_unreachable(where, waited >= self._join_timeout)
        self._loop.after(min(1.0, self._node_timeout / 4), self._beat)

    def _mind_the_silence(self) -> None:
        now, patience = time.monotonic(), pulse.patience(self._node_timeout)
        if self._connection and now - self._heard > min(self._node_timeout, patience):
            self._connection.drain()  # we may have been the one who slept
        if self._connection and now - self._heard > self._node_timeout:
            self._lose(f"was silent for {self._node_timeout:g}s")
        elif self.connected and self._pulse and now - self._heard > patience:
            self._take_its_pulse(self._pulse, patience)

    def _take_its_pulse(self, address: Address, seconds: float) -> None:
        heard = self._heard

        def then(is_frozen: bool) -> None:
            self._is_taking_a_pulse = False
            if is_frozen and self.connected and self._heard == heard:
                self._lose(f"was frozen for {time.monotonic() - heard:.0f}s")
                self._listener.on_frozen()

        if not self._is_taking_a_pulse:
            self._is_taking_a_pulse = True
            pulse.take(self._loop, address, seconds, then)
