"""The coordinator's sockets: admits the job's nodes, turns all else away, and notices silence."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from typing import Any, Callable, NamedTuple

from ..decisions.coordinator import Coordinator, Rules
from ..decisions.roster import Member
from ..formats import codec, protocol
from ..system import connection, network
from ..system.connection import Connection
from ..system.loop import Loop, Timer

_HANDSHAKE_LIMIT = 4096
_HANDSHAKE_TIMEOUT = 10.0
_MOST_UNAUTHENTICATED = 2048
_MOST_COMPLAINTS = 50
_MOST_PROCS = 1024


class AdmissionPolicy(NamedTuple):
    """Who may come in."""

    job: str
    token: str | None
    own_id: str
    """Of the node that runs this coordinator."""
    node_timeout: float
    framework: str


def _wrong_version(version: object) -> str | None:
    if type(version) is not int or version == protocol.VERSION:
        return None
    return (
        f"it speaks protocol {version} and the coordinator {protocol.VERSION}. "
        "Use one version of Paceline on all nodes"
    )


class Server:
    def __init__(
        self,
        loop: Loop,
        listener: socket.socket,
        rules: Rules,
        admission: AdmissionPolicy,
        warn: Callable[[str], None],
        find_checkpoint: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`find_checkpoint` is asked once for each attempt, so that all nodes get the same."""
        self._find_checkpoint = find_checkpoint
        self._loop = loop
        self._listener = listener
        self._rules = rules
        self._admission = admission
        self._warn = warn
        self._core = Coordinator(admission.own_id, rules, time.monotonic())
        self._peers: dict[str, Connection[protocol.FromNode]] = {}
        self._heard: dict[str, float] = {}
        self._unauthenticated: dict[Connection[Any], tuple[float, str]] = {}
        self._complaints: set[tuple[str, str]] = set()
        self._timer, self._due = Timer(), 0.0
        listener.setblocking(False)
        self._sweep()
        self._deliver()

    @property
    def others_connected(self) -> bool:
        return any(id != self._admission.own_id for id in self._peers)

    def _accept(self) -> None:
        for _ in range(64):
            try:
                sock, address = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # out of descriptors, most likely; the next sweep tries again
                self._loop.on_readable(self._listener.fileno(), None)
                return
            self._challenge(sock, network.plain(address[0]))

    def _challenge(self, sock: socket.socket, origin: str) -> None:
        challenge = os.urandom(16).hex()
        peer: Connection[Any] = Connection(
            self._loop,
            sock,
            lambda data: data,  # `_admit` must read the version of a hello that it cannot parse
            lambda hello: self._admit(peer, challenge, hello),
            lambda reason: self._reject(peer, f"it {reason}"),
            limit=_HANDSHAKE_LIMIT,
        )
        self._unauthenticated[peer] = (time.monotonic(), origin)
        peer.send(protocol.Challenge(challenge))
        # Idle connections must not use up the descriptors that the next workers need.
        if len(self._unauthenticated) > min(_MOST_UNAUTHENTICATED, 64 + 2 * self._rules.max_nodes):
            self._reject(next(iter(self._unauthenticated)), "it said nothing")

    def _reason_to_reject(self, challenge: str, hello: protocol.Hello) -> str | None:
        admission, rules = self._admission, self._rules
        if not protocol.proves(hello.proof, admission.token, "node", challenge):
            return "its token is not the coordinator's. Set one PACELINE_TOKEN on all nodes"
        if hello.job != admission.job:
            return f"it is of job {hello.job!r}, not {admission.job!r}. Give each job its own port"
        nodes = f"{rules.min_nodes}:{rules.max_nodes}"
        if hello.nodes != nodes:
            return (
                f"{hello.name} was started with --nodes {hello.nodes} and the coordinator "
                f"with {nodes}. Give all nodes the same range"
            )
        if hello.framework != admission.framework:
            return (
                f"{hello.name} runs {hello.framework!r} and the coordinator "
                f"{admission.framework!r}. Give all nodes the same --framework"
            )
        if not 1 <= hello.procs <= _MOST_PROCS:
            return f"it offers {hello.procs} workers"
        holder = self._core.roster.holder(hello.node_rank)
        if holder and holder.first and holder.id != hello.id:
            return f"node rank {hello.node_rank} is the coordinator's. Give each node its own"
        return None

    def _admit(self, peer: Connection[Any], challenge: str, data: object) -> None:
        try:
            hello = protocol.parse_hello(data)
        except codec.MalformedError:
            version = data.get("version") if isinstance(data, dict) else None
            self._refuse(peer, _wrong_version(version) or "it is no Paceline agent")
            return
        if reason := _wrong_version(hello.version) or self._reason_to_reject(challenge, hello):
            self._refuse(peer, reason)
            return
        del self._unauthenticated[peer]
        id, now = hello.id, time.monotonic()
        self._drop(id, "lost its connection")  # it may be back before we have missed it
        self._peers[id], self._heard[id] = peer, now
        peer.limit = connection.MESSAGE_LIMIT
        peer.parse = protocol.parse_from_node
        peer.on_message = lambda message: self._receive(id, message)
        peer.on_close = lambda reason: self._drop(id, f"was lost: it {reason}")
        proof = protocol.proof(self._admission.token, "coordinator", hello.challenge)
        peer.send(protocol.Welcome(self._admission.own_id, proof))
        via = network.plain(peer.socket.getsockname()[0])
        first = id == self._admission.own_id
        member = Member(id, hello.name[:100], hello.procs, hello.node_rank, via, first)
        with contextlib.suppress(OSError):  # gone again already
            member.address = network.plain(peer.socket.getpeername()[0])
        self._core.join(now, member, hello.counters)
        self._deliver()

    def _refuse(self, peer: Connection[Any], reason: str) -> None:
        peer.send(protocol.Refused(reason))
        self._reject(peer, reason)

    def _reject(self, peer: Connection[Any], reason: str) -> None:
        peer.close()
        complaint = (self._unauthenticated.pop(peer)[1], reason)
        # A health probe comes every few seconds, and is worth one line.
        if complaint not in self._complaints and len(self._complaints) < _MOST_COMPLAINTS:
            self._complaints.add(complaint)
            self._warn(f"turned away a connection from {complaint[0]}: {reason}")

    def _receive(self, id: str, message: protocol.FromNode) -> None:
        self._heard[id] = now = time.monotonic()
        if isinstance(message, protocol.Heartbeat):
            self._peers[id].send(message)
        else:
            self._core.receive(now, id, message)
            self._deliver()

    def _drop(self, id: str, how: str) -> None:
        if id in self._peers:
            self._peers.pop(id).close()
            del self._heard[id]
            frozen = self._loop.recent_freeze()
            own_freeze = frozen if frozen > self._admission.node_timeout / 2 else 0.0
            self._core.lose(time.monotonic(), id, how, own_freeze)
            self._deliver()

    def _sweep(self) -> None:
        now, timeout = time.monotonic(), self._admission.node_timeout
        self._loop.on_readable(self._listener.fileno(), self._accept)
        for id, heard in list(self._heard.items()):
            if now - heard > timeout and id != self._admission.own_id:
                self._peers[id].drain()  # we may have been the one who slept
                if self._heard.get(id) == heard:
                    self._drop(id, f"was lost: it was silent for {timeout:g}s")
        for peer, (since, _) in list(self._unauthenticated.items()):
            if now - since > _HANDSHAKE_TIMEOUT:
                self._reject(peer, "it said nothing")
        self._loop.after(min(1.0, timeout / 4), self._sweep)

    def _tick(self) -> None:
        self._core.tick(time.monotonic())
        self._deliver()

    def _deliver(self) -> None:
        outbox, self._core.outbox = self._core.outbox, []
        is_a_start = any(isinstance(send.message, protocol.Start) for send in outbox)
        checkpoint = self._find_checkpoint() if is_a_start else None
        for to, message in outbox:
            if checkpoint and isinstance(message, protocol.Start):
                message = message._replace(
                    membership=message.membership._replace(checkpoint=checkpoint)
                )
            data = codec.encode(message)
            for id in self._peers if to is None else self._peers.keys() & {to}:
                self._peers[id].send_encoded(data)
        due = self._core.deadline
        # A timer that fires early is harmless, and spares a new one for every message.
        if due is not None and (not self._timer.pending or due < self._due):
            self._timer.cancel()
            self._timer, self._due = self._loop.after(due - time.monotonic(), self._tick), due
