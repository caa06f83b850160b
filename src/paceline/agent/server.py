"""The coordinator's sockets: admits nodes that prove the token, and relays their messages."""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import time

from .coordinator import Coordinator, Member, Rules
from .loop import Loop, Timer
from .wire import Connection, Message

_HANDSHAKE_LIMIT = 4096
_HANDSHAKE_TIMEOUT = 10.0


def proof(token: str, challenge: str) -> str:
    return hmac.new(token.encode(), challenge.encode(), "sha256").hexdigest()


class Server:
    def __init__(self, loop: Loop, rules: Rules, token: str) -> None:
        self._loop = loop
        self._token = token
        self._core = Coordinator(rules, time.monotonic())
        self._peers: dict[str, Connection] = {}
        self._timer = Timer()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()
        loop.on_readable(self._listener.fileno(), self._accept)
        self._deliver()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            sock, address = self._listener.accept()
            challenge = os.urandom(16).hex()
            peer: Connection = Connection(
                self._loop,
                sock,
                lambda hello: self._admit(peer, address[0], challenge, hello, timeout),
                lambda _: None,
                limit=_HANDSHAKE_LIMIT,
            )
            timeout = self._loop.after(_HANDSHAKE_TIMEOUT, peer.close)
            peer.send({"type": "challenge", "challenge": challenge})

    def _admit(
        self, peer: Connection, address: str, challenge: str, hello: Message, timeout: Timer
    ) -> None:
        timeout.cancel()
        offered = str(hello.get("proof")).encode(errors="replace")
        if not hmac.compare_digest(offered, proof(self._token, challenge).encode()):
            peer.close()
            return
        id = hello["id"]
        self._peers[id] = peer
        peer.limit = 1 << 20
        peer.on_message = lambda message: self._receive(id, message)
        self._core.join(Member(id, hello["procs"], address))
        peer.send({"type": "welcome"})
        self._deliver()

    def _receive(self, sender: str, message: Message) -> None:
        self._core.receive(time.monotonic(), sender, message)
        self._deliver()

    def _tick(self) -> None:
        self._core.tick(time.monotonic())
        self._deliver()

    def _deliver(self) -> None:
        outbox, self._core.outbox = self._core.outbox, []
        for to, message in outbox:
            for peer in self._peers.values() if to is None else [self._peers[to]]:
                peer.send(message)
        self._timer.cancel()
        if (deadline := self._core.deadline) is not None:
            self._timer = self._loop.after(deadline - time.monotonic(), self._tick)
