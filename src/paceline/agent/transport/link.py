"""A node's place in the job: whom it follows, or that it coordinates, and how that changes."""

from __future__ import annotations

import socket
import time
from collections.abc import Collection
from typing import Callable, NamedTuple, Protocol

from ..decisions import quorum
from ..decisions.rules import Rules
from ..decisions.succession import Join, Lead, Succession
from ..formats import protocol
from ..formats.electors import Address, Role, Standing
from ..system import network
from ..system.loop import EventLoop
from . import pulse
from .client import Client
from .inquiries import Inquiries
from .server import AdmissionPolicy, Server, ServerCallbacks

_LOOK_AGAIN = 0.25
_TIME_TO_DIE = 5.0


class LinkListener(Protocol):
    def hello(self) -> protocol.Hello: ...

    def on_connected(self, coordinator: str) -> None: ...

    def on_command(self, command: protocol.Instruction) -> None: ...

    def on_disconnected(self, reason: str) -> None: ...

    def on_unreachable(self, problem: str, final: bool) -> None: ...

    def on_new_role(self, text: str) -> None: ...


class LinkConfig(NamedTuple):
    home: Address
    """Where the job's first coordinator is."""
    rules: Rules
    admission: AdmissionPolicy
    listener: socket.socket | None
    """None if this node can never coordinate."""
    is_first: bool
    others: list[Address]
    """Where nodes of this job may be running already, for a first node that is a replacement."""
    warn: Callable[[str], None]
    find_checkpoint: Callable[[], str | None]
    claimants: Callable[[], Collection[str]]


class Link:
    def __init__(self, loop: EventLoop, config: LinkConfig, node: LinkListener) -> None:
        admission, rules = config.admission, config.rules
        self._loop = loop
        self._config = config
        self._node = node
        self._id = admission.own_id
        self._is_closed = self._is_out = False
        self._may_have_died: dict[str, float] = {}
        """Until when a refused connection proves that each has. It may also be a firewall's."""
        self._succession = Succession(self._id, admission.node_timeout)
        self._inquiries = Inquiries(
            loop, admission.job, admission.credentials, self._standing, self._on_answer
        )
        self.client = Client(
            loop, admission.credentials, admission.node_timeout, rules.join_timeout, self
        )
        self._pulse_port = pulse.serve(config.home.host) if rules.max_nodes > 1 else 0
        self.server, self._own = None, Address("", 0)
        if config.listener:
            host, port = config.listener.getsockname()[:2]
            self._own = Address(host if network.is_loopback(host) else "127.0.0.1", port)
            callbacks = ServerCallbacks(
                config.warn,
                config.find_checkpoint,
                self._standing,
                self._inquiries.note,
                self._on_closed,
                config.claimants,
            )
            self.server = Server(
                loop, config.listener, rules, admission, callbacks, self._pulse_port
            )
        if config.is_first:
            self._lead()
        else:
            self.client.connect_to(config.home)
        if rules.allows_takeover and rules.max_nodes > 1:
            self._look_again()

    @property
    def leads(self) -> bool:
        return self.server is not None and self.server.core is not None

    @property
    def speaks_for_the_job(self) -> bool:
        """A coordinator that is cut off may have a successor."""
        return bool(self.server and self.server.core and self.server.core.has_quorum)

    def stay_out(self) -> None:
        """This node has been dropped, and only waits to hear how the job ends."""
        self._is_out = True
        self._succession.dead.add(self._id)
        if self.server and self.leads:
            self.server.step_down()

    def stop_seeking(self) -> None:
        """This node is on its way out, so it neither takes over nor supports one that would."""
        self._is_closed = self._is_out = True
        self._inquiries.keep_asking(())

    def hello(self) -> protocol.Hello:
        return self._node.hello()._replace(port=self._own.port, pulse_port=self._pulse_port)

    def on_connected(self, coordinator: str) -> None:
        self._succession.heard(time.monotonic(), coordinator)
        self._inquiries.forget()
        if not self._is_out:
            self._accept(0)
        self._node.on_connected(coordinator)

    def on_heard(self) -> None:
        self._succession.heard(time.monotonic(), self._succession.coordinator)

    def on_command(self, command: protocol.Instruction) -> None:
        if isinstance(command, (protocol.Propose, protocol.Agreed)):
            self._succession.learn(command.views)
        if isinstance(command, protocol.Propose) and not self._is_out:
            self._accept(command.serial)
        elif isinstance(command, protocol.Resigned):
            self._succession.dead.add(self._succession.coordinator)
        self._node.on_command(command)

    def on_disconnected(self, reason: str, was_closed: bool) -> None:
        succession = self._succession
        # After a sleep of our own, it may have gone on without us long before it ended.
        if was_closed and self._loop.recent_freeze() < quorum.LEASE:
            self._on_closed(succession.coordinator)
        if succession.coordinator in (*succession.dead, self._id):
            self._on_the_coordinators_end(succession.coordinator in succession.dead)
        self._node.on_disconnected(reason)
        self._loop.after(0, self._look)

    def on_not_coordinating(self, leader: Address | None) -> None:
        if self._id_at(self.client.target) == self._succession.coordinator:
            self._succession.release(is_dead=False)
        if leader and not self.leads and not self._succession.is_bound(time.monotonic()):
            self.client.connect_to(leader)

    def on_frozen(self) -> None:
        self._succession.release(is_dead=False)
        self._look()

    def on_unreachable(self, problem: str, final: bool) -> None:
        electors = quorum.electors(self._succession.views)
        if any(elector.id == self._id for elector in electors):
            problem += ", or of enough other nodes to go on without it" if final else ""
        self._node.on_unreachable(problem, final)

    def _accept(self, serial: int) -> None:
        known = self._succession
        self.client.send(
            protocol.InRound(0, protocol.Accept(serial, known.views, sorted(known.dead)))
        )

    def _standing(self) -> Standing:
        core = self.server.core if self.server else None
        if core and not core.has_resigned:
            agreed = core.quorum.views.agreed
            return Standing(self._id, self._own.port, Role.LEADS, agreed, core.has_quorum)
        standing = Standing(self._id, self._own.port, Role.FOLLOWS, self._succession.views.agreed)
        if self.client.connected and not core:
            return standing._replace(leader=self.client.target)
        is_free = not (core or self._is_out or self._succession.is_bound(time.monotonic()))
        return standing._replace(role=Role.SEEKS) if is_free else standing

    def _on_closed(self, id: str) -> None:
        self._may_have_died[id] = time.monotonic() + _TIME_TO_DIE
        self._loop.after(0, self._look)

    def _on_the_coordinators_end(self, is_dead: bool) -> None:
        self._succession.release(is_dead)
        for elector in quorum.electors(self._succession.views) if is_dead else ():
            self._may_have_died[elector.id] = time.monotonic() + _TIME_TO_DIE

    def _id_at(self, address: Address) -> str | None:
        if (
            address == self.client.target
            and not self.leads
            and self._succession.is_bound(time.monotonic())
        ):
            return self._succession.coordinator
        electors = quorum.electors(self._succession.views)
        return next((elector.id for elector in electors if elector.address == address), None)

    def _on_answer(self, address: Address, standing: Standing | None, refused: bool) -> None:
        now, id = time.monotonic(), self._id_at(address)
        has_another_agent = standing is not None and standing.id != id
        if id and (has_another_agent or (refused and now < self._may_have_died.get(id, 0))):
            self._on_dead(id)
        self._look()

    def _on_dead(self, id: str) -> None:
        if id in self._succession.dead or id == self._id:
            return
        self._succession.dead.add(id)
        if self.server and self.leads:
            self.server.is_dead(id)
        elif id == self._succession.coordinator:
            self._on_the_coordinators_end(is_dead=True)

    def _look_again(self) -> None:
        self._look()
        self._loop.after(_LOOK_AGAIN, self._look_again)

    def _look(self) -> None:
        config, succession, now = self._config, self._succession, time.monotonic()
        if self._is_closed or not config.rules.allows_takeover:
            return
        self._may_have_died = {id: end for id, end in self._may_have_died.items() if end > now}
        others = [x for x in quorum.electors(succession.views) if x.id != self._id]
        addresses = [x.address for x in others if x.id not in succession.dead]
        # Whoever is started there anew must hear that the job goes on.
        home = [] if config.is_first else [config.home]
        own = self._standing()
        if own.role is Role.LEADS:
            move = succession.of_a_coordinator(own, self._inquiries.answers)
            if own.has_quorum:
                addresses = [x.address for x in others if x.id in self._may_have_died]
            self._inquiries.keep_asking([*addresses, *home, *([] if own.agreed else config.others)])
        elif self.client.connected or self.leads or not succession.views.views:
            move = None
            self._inquiries.keep_asking(())
        else:
            move = succession.of_a_seeker(now, self._inquiries.answers)
            self._inquiries.keep_asking([*addresses, *home, *self._while_bound(now)])
        if isinstance(move, Join):
            self._follow(move.address)
        elif isinstance(move, Lead) and self.server:
            self._lead()
            self._node.on_new_role(f"takes over as the coordinator, on port {self._own.port}")

    def _while_bound(self, now: float) -> list[Address]:
        return [self.client.target] if self._succession.is_bound(now) else []

    def _lead(self) -> None:
        assert self.server
        self.server.lead(self._succession.views, self._succession.dead)
        self.client.connect_to(self._own, is_own=True)

    def _follow(self, address: Address) -> None:
        has_led = self.leads
        if self.server and has_led:
            self.server.step_down()
        self.client.connect_to(address)
        if has_led:
            self._node.on_new_role(f"joins the coordinator at {network.endpoint(*address)}")
