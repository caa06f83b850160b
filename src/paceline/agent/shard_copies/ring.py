"""One node's place in the ring: it sends what its ranks have chosen, and sets the pace."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import Counter
from typing import Callable, NamedTuple

from ..context import AgentContext
from ..formats.electors import Address
from ..formats.protocol import Membership
from ..formats.snapshot_header import SnapshotId
from ..formats.worker_messages import CopySnapshot
from ..state.store import copies
from ..system import line, network
from . import sending
from .receiving import Receiver
from .wire import SERVICE

_SHARE = 0.1
"""Of the time, in which a node may be sending."""
_PATIENCE, _PAUSE = 10.0, 0.5
"""If the next node has died, the attempt ends first, and the last copied snapshot is still held."""
_REST_AFTER_A_FAILURE = 60.0


class _Attempt(NamedTuple):
    name: str
    next_node: Address
    heard: Counter[CopySnapshot]


class Ring:
    def __init__(self, context: AgentContext, secret: Callable[[], str]) -> None:
        self.port = 0
        self._context, self._keeper = context, context.snapshots
        self._secret = secret
        self._receiver = Receiver(self._keeper.fd, context.procs)
        self._attempt: _Attempt | None = None
        self._members = ""
        self._connection: socket.socket | None = None
        self._keeper.on_copy = self._hear
        with contextlib.suppress(OSError):  # the node before this one will warn of it
            listener = network.listen(context.config.host, 0)
            self.port = listener.getsockname()[1]
            arguments = (listener, secret, SERVICE, self._receiver.attend)
            threading.Thread(target=line.serve, args=arguments, daemon=True).start()

    def begin(self, round: int, membership: Membership) -> None:
        if self._members not in ("", membership.members):
            self._keeper.has_lost_a_node = True
        self._members = membership.members
        copies.reset(self._keeper.fd, has_a_next_node=membership.next_node is not None)
        if membership.next_node:
            name = f"{membership.members} {round}"
            self._attempt = _Attempt(name, membership.next_node, Counter())
            self._receiver.serve_only(name)

    def end(self) -> None:
        self._attempt = None
        self._receiver.serve_only("")
        line.cut(self._connection)

    def _hear(self, asked: CopySnapshot) -> None:
        """Every worker says the same, once its header is final."""
        if (attempt := self._attempt) is None:
            return
        attempt.heard[asked] += 1
        if attempt.heard[asked] < self._context.procs:
            return
        del attempt.heard[asked]
        snapshot = SnapshotId(asked.step, asked.writer)

        def done(result: float | str | None) -> None:
            if self._attempt is not attempt:
                return
            if isinstance(result, float):
                self._keeper.has_lost_a_node = False
                copies.end_sending(self._keeper.fd, snapshot, True, result / _SHARE - result)
                return
            copies.end_sending(self._keeper.fd, snapshot, False, _REST_AFTER_A_FAILURE)
            if result:
                self._context.log.warn_once(
                    f"{self._context.config.name} cannot copy its shards to the next node, since "
                    f"{result}. If a node is lost, training goes on from what is on disk"
                )

        self._context.loop.in_a_thread(lambda: self._send(attempt, asked.training, snapshot), done)

    def _send(self, attempt: _Attempt, training: str, snapshot: SnapshotId) -> float | str:
        """For how many seconds the network was busy, or else why it failed."""
        held = self._keeper.parts(training)
        parts = [part for part in held if part.header.id == snapshot]
        deadline = None
        while len(parts) == self._context.procs and self._attempt is attempt:
            try:
                connection = socket.create_connection(attempt.next_node, line.TIMEOUT)
                with connection, contextlib.closing(line.Line(connection)) as called:
                    self._connection = connection
                    called.greet(self._secret(), SERVICE)
                    return sending.send(called, attempt.name, parts, held)
            except sending.RefusedError as error:
                return str(error)
            except OSError as error:
                deadline = deadline or time.monotonic() + _PATIENCE
                if time.monotonic() >= deadline:
                    where = network.endpoint(*attempt.next_node)
                    return f"the call to {where} failed: {error.strerror or error}"
                time.sleep(_PAUSE)
        return ""
