"""One node's life: set up, warm up, and run workers as the coordinator says."""

from __future__ import annotations

import contextlib
import os
import socket

from . import network, setup_command
from .coordinator import AT_ONCE, PROMPTLY
from .frameworks import Membership, torch
from .group import Group
from .host import Host
from .oom import OomCounter
from .server import proof
from .warm.warmer import Warmer
from .wire import Connection, Message


class Node:
    def __init__(self, host: Host, coordinator: tuple[str, int], token: str) -> None:
        self.verdict: Message | None = None
        self._host = host
        self._token = token
        self._warmer = Warmer(host, torch.varying(host.env))
        self._oom = OomCounter()
        self._group: Group | None = None
        self._round = 0
        self._welcome = False
        self._unsent: list[Message] = []
        self._link = Connection(
            host.loop, socket.create_connection(coordinator), self._receive, self._on_lost
        )
        if host.orders.setup:
            setup_command.run(host, host.orders.setup, self._prepare)
        else:
            self._prepare(None)

    def stop(self, reason: str, at_once: bool = False) -> None:
        self._tell({"type": "stop", "reason": reason, "at_once": at_once})

    def abandon(self, reason: str) -> None:
        """Stop with no long grace: whoever started us is gone."""
        self.stop(reason)
        self._host.loop.after(2.0, lambda: self.stop(reason, at_once=True))

    def pass_on(self, number: int) -> None:
        if self._group:
            self._group.pass_on(number)

    def _prepare(self, broken: Message | None) -> None:
        if broken:
            self._tell(broken)
        else:
            self._warmer.prepare(self._offer)

    def _offer(self) -> None:
        self._tell({"type": "ready", "port": network.free_port()})

    def _tell(self, message: Message) -> None:
        message = {**message, "round": self._round}
        if self._welcome:
            self._link.send(message)
        else:
            self._unsent.append(message)

    def _receive(self, message: Message) -> None:
        kind = message["type"]
        if kind == "challenge":
            hello = {"type": "hello", "id": os.urandom(8).hex(), "procs": self._host.procs}
            self._link.send({**hello, "proof": proof(self._token, message["challenge"])})
        elif kind == "welcome":
            self._welcome = True
            while self._unsent:
                self._link.send(self._unsent.pop(0))
        elif kind == "event":
            self._host.log.event(**message["event"])
        elif kind == "start":
            self._round = message["round"]
            self._start(Membership(*(message[name] for name in Membership._fields)))
        elif kind == "halt" and self._group:
            self._group.halt(message["manner"])
        elif kind == "verdict":
            self.verdict = message
            if self._group:
                self._group.halt(PROMPTLY)
            else:
                self._leave()

    def _on_lost(self, reason: str) -> None:
        self.verdict = self.verdict or {
            "type": "verdict",
            "state": "failed",
            "exit_code": 1,
            "reason": f"the coordinator {reason}",
        }
        if self._group:
            self._group.halt(AT_ONCE)
        else:
            self._leave()

    def _start(self, membership: Membership) -> None:
        host = self._host
        interfaces = torch.interface_variables(network.loopback_interface(), host.env)
        folder = f"{host.orders.log}.errors"
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
        variables = []
        for local_rank in range(host.procs):
            error_file = os.path.join(folder, f"attempt_{membership.attempt}.{local_rank}.json")
            own = torch.worker_variables(membership, local_rank, error_file)
            variables.append({**own, **interfaces})
        self._group = Group(host, self._warmer, self._oom, self._tell, self._on_gone)
        self._group.start(membership.attempt, membership.first_rank, variables)

    def _on_gone(self) -> None:
        self._group = None
        self._warmer.attempt_over()
        if self.verdict:
            self._leave()
        else:
            self._offer()

    def _leave(self) -> None:
        self._warmer.close()
        self._host.loop.stop()
