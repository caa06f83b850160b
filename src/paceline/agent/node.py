"""One node's life: set up, warm up, and run workers as the coordinator says."""

from __future__ import annotations

import ipaddress
import time
from typing import Callable

from .context import AgentContext
from .decisions.blame import TERMINATED
from .decisions.coordinator import KILL, MANNERS, SHORT_GRACE, JobCounters
from .frameworks import Membership, Peer, Service, ServiceCallbacks
from .system import network
from .system.connection import Message
from .system.oom import OomCounter
from .transport.client import Client
from .warm.manager import WarmStartManager
from .workers import setup_command, worker_spec
from .workers.worker_group import WorkerGroup

_SHARED_EVENTS = ("attempt", "failure", "note", "slow", "stacks")
_SHUTDOWN_TIME = 2.0


def _left(state: str, exit_code: int, reason: str) -> Message:
    """How this node ended, where that is not the job's verdict."""
    return {"type": "left", "state": state, "exit_code": exit_code, "reason": reason}


class Node:
    def __init__(
        self,
        context: AgentContext,
        id: str,
        coordinator: tuple[str, int],
        token: str | None,
        serving: Callable[[], bool] | None,
    ) -> None:
        """`serving`, on the coordinator's node: whether other nodes are still connected."""
        self.ending: Message | None = None
        self.last_failure: Message | None = None
        self.on_start: Callable[[], None] = lambda: None
        self._context = context
        self._id = id
        self._serving = serving
        self._warm_start = WarmStartManager(context, worker_spec.varying(context))
        self._oom = OomCounter()
        self._group: WorkerGroup | None = None
        self._trusted = token is not None
        self._service: Service | None = None
        """Of the last attempt, which other nodes may still be in."""
        self._offered: Service | None = None
        self._prepared = False
        self._held = context.config.held
        self._broken: Message | None = None
        self._stopping: Message | None = None
        self._leaving: Message | None = None
        self._coordinator = ""
        self._past, self._past_at = JobCounters(), 0.0
        self._round = 0
        config = context.config
        silence = float("inf") if serving else config.node_timeout
        self._client = Client(
            context.loop, coordinator, token, (silence, config.join_timeout), self
        )
        if config.setup:
            setup_command.run(context, config.setup, self._prepare)
        else:
            self._prepare(None)

    def stop(self, reason: str, at_once: bool = False) -> None:
        """End the whole job."""
        self._stopping = {"type": "stop", "reason": reason, "at_once": at_once}
        self._tell(self._stopping)
        if not (self._client.connected or self._serving):
            self._end(_left("stopped", TERMINATED, reason), KILL if at_once else SHORT_GRACE)

    def leave(self, preempted: bool, reason: str = "the job was scaled down") -> None:
        """End this node's part in it."""
        reason = "this node got SIGTERM" if preempted else reason
        self._leaving = _left("stopped", TERMINATED, reason)
        self._tell({"type": "leave", "preempted": preempted})
        if not self._client.connected:
            self._end(self._leaving)

    def abandon(self, reason: str, whole_job: bool) -> None:
        """Whoever started us is gone, so there is no long grace."""
        if self._context.config.independent or not whole_job:  # to the job, a machine has died
            self._end(_left("failed", 1, reason), KILL)
        else:
            self.stop(reason)
            self._context.loop.after(_SHUTDOWN_TIME, lambda: self.stop(reason, at_once=True))

    def release(self) -> None:
        if self._held:
            self._held = False
            self._offer()

    def ask_for_stacks(self) -> None:
        self._tell({"type": "stacks"})

    def pass_on(self, number: int) -> None:
        if self._group:
            self._group.pass_on(number)

    def past(self) -> JobCounters:
        since = time.monotonic() - self._past_at if self._past.coordinator else 0
        return self._past._replace(elapsed=self._past.elapsed + since)

    def resume(self, past: JobCounters) -> None:
        """Go on from what an earlier agent of this job knew."""
        self._past, self._past_at = past, time.monotonic()

    def alone_for(self) -> float:
        """Since a coordinator that it once had was last heard."""
        return self._client.silence() if self._coordinator and not self._client.connected else 0.0

    def hello(self) -> Message:
        config = self._context.config
        return {
            "job": config.job,
            "framework": config.framework,
            "id": self._id,
            "name": config.name,
            "nodes": f"{config.min_nodes}:{config.max_nodes}",
            "procs": self._context.procs,
            "node_rank": config.node_rank,
            "past": self.past()._asdict(),
        }

    def on_connected(self, coordinator: str) -> None:
        self._coordinator = coordinator
        if unsent := self._stopping or self._broken:
            self._tell(unsent)
        self._offer()

    def on_message(self, message: Message) -> None:
        kind = message["type"]
        if kind == "event" and message["event"].get("type") in _SHARED_EVENTS:
            self._context.log.write_event(message["event"])
            if message["event"]["type"] == "failure":
                self.last_failure = message["event"]
        elif kind == "start" and not (self._group or self.ending):
            self._start(message)
        elif kind == "halt" and self._group and message["manner"] in MANNERS:
            self._group.halt(message["manner"])
        elif kind == "shell" and self._trusted and self._service:
            if message["round"] == self._round:
                self._service.hear(message)
        elif kind == "inquire" and self._group:
            self._group.collect_stacks(message["inquiry"])
        elif kind == "verdict":
            self._end(message)
        elif kind == "dismissed" and self._leaving:
            self._end(self._leaving)
        elif kind == "refused":
            self._end(_left("failed", 2, f"the coordinator refused this node: {message['reason']}"))

    def on_disconnected(self, reason: str) -> None:
        if self.ending:
            return
        self._round = 0  # what our workers still report is of no attempt that will count
        if self._stopping:
            self.stop(self._stopping["reason"], self._stopping["at_once"])
        elif self._leaving:
            self._end(self._leaving)
        else:
            self._context.log.warn(f"lost the coordinator, which {reason}; dialling it again")
            if self._group and self._group.undisturbed:
                self._report_the_first_node(f"node 0 was lost: it {reason}", self._coordinator)
            if self._group:
                self._group.halt(SHORT_GRACE)

    def on_unreachable(self, problem: str, final: bool) -> None:
        if self.ending:
            return
        if not final:
            self._context.log.note(f"waiting for {problem}")
            return
        timeout = self._context.config.join_timeout
        message = f"after --join-timeout ({timeout:g}s), there is still no sign of {problem}"
        self._report_the_first_node(message, "for-good")
        self._end(_left("failed", 1, ""), KILL)

    def _report_the_first_node(self, message: str, occasion: str) -> None:
        attempt = max(self._past.attempt, 0)
        cause = {"kind": "node-lost", "rank": None, "node": 0, "message": message}
        self.last_failure = {**cause, "attempt": attempt, "traceback": "", "others": ""}
        self._context.log.event("failure", key=f"{occasion}.lost.{attempt}", **self.last_failure)

    def _prepare(self, broken: Message | None) -> None:
        self._broken = broken
        if broken:
            self._tell(broken)
        elif not self.ending:
            self._warm_start.prepare(self._on_prepared)

    def _on_prepared(self) -> None:
        self._prepared = True
        if self._held:
            self._context.log.event("held")
        self._offer()

    def _offer(self) -> None:
        if self._prepared and not (self._held or self._group):
            callbacks, first = (
                ServiceCallbacks(self._tell, self._fail, self._abort),
                self._serving is not None,
            )
            self._offered = self._offered or self._context.framework.service(
                self._context, callbacks, first
            )
            ports = self._offered.ports
            self._tell({"type": "ready", "port": network.free_port(ports), "ports": ports})

    def _abort(self, local_rank: int, code: int) -> None:
        if self._group:
            self._group.abort(local_rank, code)

    def _fail(self, problem: str, output: str) -> None:
        self._tell({"type": "broken", "message": problem, "traceback": output, "exit_code": 1})

    def _tell(self, message: Message) -> None:
        # Masked here, since other nodes log it and may not know our secrets.
        self._client.send({**self._context.log.mask.message(message), "round": self._round})

    def _start(self, message: Message) -> None:
        fields = {**message, "peers": [Peer(**peer) for peer in message["peers"]]}
        membership = Membership(*(fields[name] for name in Membership._fields))
        if self._offered is None:
            return
        try:
            for address in (membership.address, *(peer.address for peer in membership.peers)):
                ipaddress.ip_address(address)
        except ValueError:
            self._end(_left("failed", 1, "the coordinator named no valid address"))
            return
        self._round, self._past_at = message["round"], time.monotonic()
        counters = (membership.attempt, self._round, membership.restarts, message["elapsed"])
        self._past = JobCounters(self._coordinator, *counters)
        self.on_start()
        own = self._client.own_address
        interface = network.interface_of(membership.address if network.is_loopback(own) else own)
        if self._service:
            self._service.close()
        self._service, self._offered = self._offered, None
        parts = (self._warm_start, self._service, self._oom)
        self._group = WorkerGroup(self._context, *parts, self._tell, self._on_gone)
        self._group.start(membership, interface)

    def _on_gone(self) -> None:
        self._group = None
        self._warm_start.attempt_over()
        if self.ending:
            self._shut_down(time.monotonic() + _SHUTDOWN_TIME)
        else:
            self._offer()

    def _end(self, ending: Message, stop_mode: str = SHORT_GRACE) -> None:
        self.ending = self.ending or ending
        if self._group:
            self._group.halt(stop_mode)
        else:
            self._shut_down(time.monotonic() + _SHUTDOWN_TIME)

    def _shut_down(self, deadline: float) -> None:
        """Closing on unread data resets a connection, which could cost others the verdict."""
        self._warm_start.close()
        for service in filter(None, (self._service, self._offered)):
            service.close()
        self._service = self._offered = None
        has_verdict = self.ending and self.ending["type"] == "verdict"
        if has_verdict and self._serving and self._serving() and time.monotonic() < deadline:
            self._context.loop.after(0.01, lambda: self._shut_down(deadline))
        else:
            self._context.loop.stop()
