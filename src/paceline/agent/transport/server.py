"""A node's port. While it coordinates, this admits the job's nodes and notices their silence."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Collection, Iterable
from typing import Any, Callable, NamedTuple

from ..decisions.coordinator import Coordinator
from ..decisions.quorum import LEASE
from ..decisions.roster import Member
from ..decisions.rules import Rules
from ..formats import codec, protocol
from ..formats.electors import Address, Role, Standing, Views
from ..system import connection, network
from ..system.connection import Connection
from ..system.loop import EventLoop, Timer
from . import pulse
from .credentials import Credentials, Key

_HANDSHAKE_LIMIT = 4096
_HANDSHAKE_TIMEOUT = 10.0
_MOST_UNAUTHENTICATED = 2048
_MOST_COMPLAINTS = 50
_MOST_PROCS = 1024
_MOST_PULSES_AT_ONCE = 8
_REMEDY = (
    "Give each job its own port. If it does belong to this job, set one PACELINE_TOKEN on all "
    "nodes, which admits it"
)
_HUNG_UP = f"it {connection.CLOSED}"


class AdmissionPolicy(NamedTuple):
    """Who may come in."""

    job: str
    credentials: Credentials
    own_id: str
    """Of the node that runs this coordinator."""
    node_timeout: float
    framework: str
    expects_probes: bool = False
    """A node that joins may first try which address leads here."""


class ServerCallbacks(NamedTuple):
    warn: Callable[[str], None]
    find_checkpoint: Callable[[], str | None] = lambda: None
    """It is asked once for each attempt, so that all nodes get the same."""
    standing: Callable[[], Standing] = lambda: Standing("", 0, Role.LEADS)
    on_inquiry: Callable[[Address, Standing], None] = lambda *_: None
    on_closed: Callable[[str], None] = lambda _: None
    """That node has hung up, or has died."""
    claimants: Callable[[], Collection[str]] = lambda: ()
    """The job's agents that hold its output folder."""


class _Candidate(NamedTuple):
    """A node that has proven itself."""

    peer: Connection[Any]
    hello: protocol.Hello
    key: Key
    since: float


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
        loop: EventLoop,
        listener: socket.socket,
        rules: Rules,
        admission: AdmissionPolicy,
        callbacks: ServerCallbacks,
        pulse_port: int = 0,
    ) -> None:
        self.core: Coordinator | None = None
        self.joined = 0
        """How often a node has been admitted."""
        self._loop = loop
        self._listener = listener
        self._rules = rules
        self._admission = admission
        self._callbacks = callbacks
        self._pulse_port = pulse_port
        self._times_led = 0
        self._peers: dict[str, Connection[protocol.FromNode]] = {}
        self._heard: dict[str, float] = {}
        self._pulses: dict[str, Address] = {}
        """Of the nodes whose pulse is not being taken."""
        self._unauthenticated: dict[Connection[Any], tuple[float, str]] = {}
        self._candidates: dict[Connection[Any], _Candidate] = {}
        """Those that ask for a rank whose holder may be dead."""
        self._complaints: set[tuple[str, str]] = set()
        self._timer, self._due = Timer(), 0.0
        self._sweeper = Timer()
        listener.setblocking(False)
        self._sweep()

    @property
    def others_connected(self) -> bool:
        return any(id != self._admission.own_id for id in self._peers)

    def lead(self, views: Views, dead: Iterable[str]) -> None:
        own_id = self._admission.own_id
        key = f"{own_id}-{self._times_led}" if self._times_led else own_id
        self._times_led += 1
        self.core = Coordinator(own_id, self._rules, time.monotonic(), key)
        self.core.quorum.learn(views, dead)
        self._deliver()

    def step_down(self) -> None:
        self.core = None
        self._timer.cancel()
        for id in list(self._peers):
            self._drop(id, "")

    def close(self) -> None:
        self._sweeper.cancel()
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        self.step_down()

    def is_dead(self, id: str) -> None:
        if self.core and id not in self._peers:
            self.core.is_dead(time.monotonic(), id)
            self._deliver()

    def wait_for(self, agents: dict[str, str]) -> None:
        if self.core:
            self.core.wait_for(time.monotonic(), agents)
            self._deliver()

    def refuse_the_job(self, reason: str) -> None:
        if self.core:
            self.core.refuse_the_job(reason)
            self._deliver()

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

    def _reason_to_reject(self, hello: protocol.Hello) -> str | None:
        admission, rules = self._admission, self._rules
        if hello.job != admission.job:
            return (
                f"it belongs to job {hello.job!r}, not {admission.job!r}. Give each job its own "
                "port"
            )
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
        holder = self.core.roster.holder(hello.node_rank) if self.core else None
        if holder and holder.first and holder.id != hello.id:
            return f"node rank {hello.node_rank} is the coordinator's. Give each node its own"
        return None

    def _admit(self, peer: Connection[Any], challenge: str, data: object) -> None:
        try:
            hello = protocol.parse_greeting(data)
        except codec.MalformedError:
            version = data.get("version") if isinstance(data, dict) else None
            self._refuse(peer, _wrong_version(version) or "it is not a Paceline agent")
            return
        if isinstance(hello, protocol.Inquiry):
            self._answer(peer, challenge, hello)
            return
        if reason := _wrong_version(hello.version):
            self._refuse(peer, reason)
        elif key := self._authenticate(peer, challenge, hello):
            peer.on_message = lambda _: None
            self._consider(_Candidate(peer, hello, key, time.monotonic()))

    def _authenticate(
        self, peer: Connection[Any], challenge: str, hello: protocol.Hello
    ) -> Key | None:
        credentials = self._admission.credentials
        key = credentials.match(hello.proofs, "node", challenge)
        has_trained = hello.counters.coordinator or (self.core and self.core.has_trained)
        if key and (key.is_full or not has_trained):
            return key
        if hello.has_token or credentials.token is not None:
            reason = "its token is not the coordinator's. Set one PACELINE_TOKEN on all nodes"
            self._refuse(peer, reason)
            return None
        if key:
            reason = f"its arguments differ from those of a job that is already training. {_REMEDY}"
        else:
            reason = f"its script differs from the coordinator's. {_REMEDY}"
        peer.send(protocol.Unrelated(reason))
        self._reject(peer, reason)
        return None

    def _consider(self, candidate: _Candidate) -> None:
        """With no token, a rank is free only once its holder is lost."""
        peer, hello = candidate.peer, candidate.hello
        holder = self.core.roster.holder(hello.node_rank) if self.core else None
        if reason := self._reason_to_reject(hello):
            self._refuse(peer, reason)
        elif not holder or holder.id == hello.id or self._admission.credentials.token is not None:
            self._welcome(peer, hello, candidate.key)
        elif self._heard[holder.id] > candidate.since and not holder.leaving:
            self._refuse(
                peer,
                f"node rank {hello.node_rank} belongs to {holder.name}, which still answers. Give "
                "each node its own rank and each job its own port. To replace a live node, set one "
                "PACELINE_TOKEN on all nodes, which admits this one",
            )
        else:
            self._candidates[peer] = candidate

    def _welcome(self, peer: Connection[Any], hello: protocol.Hello, key: Key) -> None:
        self._candidates.pop(peer, None)
        origin, credentials = self._unauthenticated.pop(peer)[1], self._admission.credentials
        proof = protocol.proof(key.secret, "coordinator", hello.challenge)
        if self.core is None or self.core.has_resigned:
            peer.send(protocol.NotCoordinating(proof, self._callbacks.standing().leader))
            peer.close()
        else:
            own_id, sealed = self._admission.own_id, credentials.seal(key, hello.challenge)
            peer.send(protocol.Welcome(own_id, proof, sealed, credentials.job_id, self._pulse_port))
            self._join(self.core, peer, hello, origin)

    def _answer(self, peer: Connection[Any], challenge: str, inquiry: protocol.Inquiry) -> None:
        key = self._admission.credentials.match(inquiry.proofs, "inquirer", challenge)
        if not (key and key.is_full) or inquiry.job != self._admission.job:
            self._refuse(peer, "it belongs to another job, or lacks this one's token")
            return
        origin = self._unauthenticated.pop(peer)[1]
        proof = protocol.proof(key.secret, "answer", inquiry.challenge)
        peer.send(protocol.Answer(self._callbacks.standing(), proof))
        peer.close()
        self._callbacks.on_inquiry(Address(origin, inquiry.standing.port), inquiry.standing)

    def _join(
        self, core: Coordinator, peer: Connection[Any], hello: protocol.Hello, origin: str
    ) -> None:
        id, now = hello.id, time.monotonic()
        self.joined += 1
        self._drop(id, "lost its connection")  # it may be back before we have missed it
        self._peers[id], self._heard[id] = peer, now
        peer.limit = connection.MESSAGE_LIMIT
        peer.parse = protocol.parse_from_node
        peer.on_message = lambda message: self._receive(id, message)
        peer.on_close = lambda reason: self._on_closed(id, reason)
        via = network.plain(peer.socket.getsockname()[0])
        first = id == self._admission.own_id
        member = Member(id, hello.name[:100], hello.procs, hello.node_rank, via, first)
        member.address, member.own_port = origin, hello.port
        member.machine = hello.machine[:253] or member.name
        if hello.pulse_port and not first:
            self._pulses[id] = Address(origin, hello.pulse_port)
        core.join(now, member, hello.counters)
        self._deliver()

    def _on_closed(self, id: str, reason: str) -> None:
        # After a sleep of our own, it may have followed another coordinator before it ended.
        if self._loop.recent_freeze() < LEASE:
            self._callbacks.on_closed(id)
        self._drop(id, f"was lost: it {reason}")

    def _refuse(self, peer: Connection[Any], reason: str) -> None:
        peer.send(protocol.Refused(reason))
        self._reject(peer, reason)

    def _reject(self, peer: Connection[Any], reason: str) -> None:
        peer.close()
        self._candidates.pop(peer, None)
        complaint = (self._unauthenticated.pop(peer)[1], reason)
        # A health probe comes every few seconds, and is worth one line.
        is_news = complaint not in self._complaints and len(self._complaints) < _MOST_COMPLAINTS
        # Our own nodes hang up too, when they have found another coordinator meanwhile.
        may_be_ours = self.core is None or bool(self.core.quorum.views.views)
        may_be_ours = may_be_ours or self._admission.expects_probes
        if is_news and not (may_be_ours and reason == _HUNG_UP):
            self._complaints.add(complaint)
            self._callbacks.warn(f"turned away a connection from {complaint[0]}: {reason}")

    def _receive(self, id: str, message: protocol.FromNode) -> None:
        self._heard[id] = now = time.monotonic()
        if isinstance(message, protocol.Heartbeat):
            self._peers[id].send(message)
        elif self.core:
            self.core.receive(now, id, message)
            if self.core.replaced and isinstance(message.news, protocol.Accept):
                for dead in self.core.replaced.difference(self._callbacks.claimants()):
                    self.core.is_dead(now, dead)
            self._deliver()

    def _drop(self, id: str, how: str) -> None:
        if id not in self._peers:
            return
        self._peers.pop(id).close()
        del self._heard[id]
        self._pulses.pop(id, None)
        if self.core:
            frozen = self._loop.recent_freeze()
            timeout = self._admission.node_timeout
            is_why = frozen > min(timeout / 2, pulse.patience(timeout))
            self.core.lose(time.monotonic(), id, how, own_freeze=frozen if is_why else 0.0)
            self._deliver()

    def _take_its_pulse(self, id: str, heard: float) -> None:
        address = self._pulses.pop(id)

        def then(is_frozen: bool) -> None:
            if is_frozen and self._heard.get(id) == heard:
                self._drop(id, f"was frozen for {time.monotonic() - heard:.0f}s")
            elif id in self._peers:
                self._pulses[id] = address

        pulse.take(self._loop, address, pulse.patience(self._admission.node_timeout), then)

    def _sweep(self) -> None:
        now, timeout = time.monotonic(), self._admission.node_timeout
        patience, pulses_left = pulse.patience(timeout), _MOST_PULSES_AT_ONCE
        self._loop.on_readable(self._listener.fileno(), self._accept)
        for id, heard in list(self._heard.items()):
            if now - heard <= min(timeout, patience) or id == self._admission.own_id:
                continue
            if id in self._peers:
                self._peers[id].drain()  # we may have been the one who slept
            if self._heard.get(id) == heard and now - heard > timeout:
                self._drop(id, f"was lost: it was silent for {timeout:g}s")
            elif self._heard.get(id) == heard and id in self._pulses and pulses_left:
                pulses_left -= 1
                self._take_its_pulse(id, heard)
        for peer, (since, _) in list(self._unauthenticated.items()):
            if peer in self._candidates:
                self._consider(self._candidates[peer])
            elif now - since > _HANDSHAKE_TIMEOUT:
                self._reject(peer, "it said nothing")
        self._sweeper = self._loop.after(min(0.5, timeout / 4), self._sweep)

    def _tick(self) -> None:
        if self.core:
            self.core.tick(time.monotonic())
            self._deliver()

    def _deliver(self) -> None:
        if self.core is None:
            return
        outbox = self.core.outbox.take()
        is_a_start = any(isinstance(send.message, protocol.Start) for send in outbox)
        checkpoint = self._callbacks.find_checkpoint() if is_a_start else None
        for to, message in outbox:
            if checkpoint and isinstance(message, protocol.Start):
                message = message._replace(
                    membership=message.membership._replace(checkpoint=checkpoint)
                )
            data = codec.encode(message)
            for id in self._peers if to is None else self._peers.keys() & {to}:
                self._peers[id].send_encoded(data)
        due = self.core.deadline
        # A timer that fires early is harmless, and spares a new one for every message.
        if due is not None and (not self._timer.pending or due < self._due):
            self._timer.cancel()
            self._timer, self._due = self._loop.after(due - time.monotonic(), self._tick), due
