"""One node's life: set up, warm up, and run workers as the coordinator says."""

from __future__ import annotations

import ipaddress
import time
from enum import Enum, auto
from typing import Any, Callable, NamedTuple, Union

from .context import AgentContext
from .formats import protocol
from .formats.protocol import JobCounters, NodeBroken, StopJob, Verdict
from .formats.records import Event
from .formats.reports import TERMINATED, Kind, StopMode
from .frameworks import Framework, Service, ServiceCallbacks
from .logs.masking import SecretMask
from .system import network
from .system.states import StateMachine
from .transport.client import Client
from .warm.manager import WarmStartManager
from .workers import setup_command
from .workers.worker_group import WorkerGroup
from .workers.worker_spec import WorkerSpecs

_SHARED_EVENTS = ("attempt", "failure", "note", "slow", "stacks")
_SHOWN = ("message", "traceback", "stack", "brief", "place", "what")
_SHUTDOWN_TIME = 2.0


class Left(NamedTuple):
    """How this node ended, where that is not the job's verdict."""

    state: str
    exit_code: int
    reason: str


Ending = Union[Verdict, Left]


class NodeState(Enum):
    PREPARING = auto()
    """It runs `--setup`, and builds its first template."""
    BROKEN = auto()
    HELD = auto()
    """It waits for its turn in a measurement."""
    READY = auto()
    RUNNING = auto()
    """It has workers, which may be on their way out."""
    ENDING = auto()
    """It ends as soon as its workers have."""
    ENDED = auto()


_TRANSITIONS = {
    NodeState.PREPARING: {NodeState.BROKEN, NodeState.HELD, NodeState.READY, NodeState.ENDED},
    NodeState.BROKEN: {NodeState.ENDED},
    NodeState.HELD: {NodeState.READY, NodeState.ENDED},
    NodeState.READY: {NodeState.RUNNING, NodeState.ENDED},
    NodeState.RUNNING: {NodeState.READY, NodeState.ENDING},
    NodeState.ENDING: {NodeState.ENDED},
    NodeState.ENDED: set(),
}


class Node:
    def __init__(
        self,
        context: AgentContext,
        framework: Framework,
        id: str,
        coordinator: tuple[str, int],
        token: str | None,
        serving: Callable[[], bool] | None,
    ) -> None:
        """`serving`, on the coordinator's node: whether other nodes are still connected."""
        self.ending: Ending | None = None
        self.last_failure: Event | None = None
        self.has_time_to_save = True
        """Not after `stop --now`, nor once its launcher has been killed."""
        self.on_start: Callable[[], None] = lambda: None
        self._state = StateMachine(NodeState.PREPARING, _TRANSITIONS)
        self._context = context
        self._framework = framework
        self._id = id
        self._serving = serving
        self._specs = WorkerSpecs(context, framework)
        self._warm_start = WarmStartManager(context, self._specs.varying())
        self._group: WorkerGroup | None = None
        self._trusted = token is not None
        self._service: Service | None = None
        """Of the last attempt, which other nodes may still be in."""
        self._next_service: Service | None = None
        self._broken: NodeBroken | None = None
        self._stopping: StopJob | None = None
        self._leaving: Left | None = None
        self._coordinator = ""
        self._counters, self._counted_at = JobCounters(), 0.0
        self._round = 0
        config = context.config
        timeouts = (float("inf") if serving else config.node_timeout, config.join_timeout)
        self._client = Client(context.loop, coordinator, token, timeouts, self)
        if config.setup:
            setup_command.run(context, config.setup, self._prepare)
        else:
            self._prepare(None)

    def stop(self, reason: str, at_once: bool = False) -> None:
        """End the whole job."""
        self._stopping = StopJob(reason, at_once)
        self.has_time_to_save = self.has_time_to_save and not at_once
        self._tell(self._stopping)
        if not (self._client.connected or self._serving):
            mode = StopMode.KILL if at_once else StopMode.SHORT_GRACE
            self._end(Left("stopped", TERMINATED, reason), mode)

    def leave(self, preempted: bool, reason: str = "the job was scaled down") -> None:
        """End this node's part in it."""
        reason = "this node got SIGTERM" if preempted else reason
        self._leaving = Left("stopped", TERMINATED, reason)
        self._tell(protocol.Leave(preempted))
        if not self._client.connected:
            self._end(self._leaving)

    def abandon(self, reason: str, whole_job: bool) -> None:
        """Whoever started us is gone, so there is no long grace."""
        if self._context.config.independent or not whole_job:  # to the job, a machine has died
            self.has_time_to_save = False
            self._end(Left("failed", 1, reason), StopMode.KILL)
        else:
            self.stop(reason)
            self._context.loop.after(_SHUTDOWN_TIME, lambda: self.stop(reason, at_once=True))

    def release(self) -> None:
        if self._state.is_in(NodeState.HELD):
            self._become_ready()

    def ask_for_stacks(self) -> None:
        self._tell(protocol.ShowStacks())

    def pass_on(self, number: int) -> None:
        if self._group:
            self._group.pass_on(number)

    def counters(self) -> JobCounters:
        since = time.monotonic() - self._counted_at if self._counters.coordinator else 0
        return self._counters._replace(elapsed=self._counters.elapsed + since)

    def resume(self, counters: JobCounters) -> None:
        """Go on from what an earlier agent of this job knew."""
        self._counters, self._counted_at = counters, time.monotonic()

    def alone_for(self) -> float:
        """Since a coordinator that it once had was last heard."""
        return self._client.silence() if self._coordinator and not self._client.connected else 0.0

    def hello(self) -> protocol.Hello:
        config = self._context.config
        return protocol.Hello(
            job=config.job,
            framework=config.framework,
            id=self._id,
            name=config.name,
            nodes=f"{config.min_nodes}:{config.max_nodes}",
            procs=self._context.procs,
            node_rank=config.node_rank,
            counters=self.counters(),
        )

    def on_connected(self, coordinator: str) -> None:
        self._coordinator = coordinator
        if unsent := self._stopping or self._broken:
            self._tell(unsent)
        if self._state.is_in(NodeState.READY):
            self._offer()

    def on_command(self, command: protocol.Command) -> None:
        if isinstance(command, protocol.Announcement):
            self._log_announcement(command.event)
        elif isinstance(command, protocol.Start) and self._state.is_in(NodeState.READY):
            self._start(command)
        elif isinstance(command, protocol.Halt) and self._group:
            self.has_time_to_save = self.has_time_to_save and command.mode is not StopMode.KILL
            self._group.halt(command.mode)
        elif isinstance(command, protocol.AllDone) and self._group:
            self._group.release_the_store()
        elif isinstance(command, protocol.InRound) and command.round == self._round:
            if isinstance(command.news, protocol.RunShell) and self._trusted and self._service:
                self._service.run_shell(command.news.command)
        elif isinstance(command, protocol.CollectStacks) and self._group:
            self._group.collect_stacks(command.request)
        elif isinstance(command, Verdict):
            self._end(command)
        elif isinstance(command, protocol.Dismissed) and self._leaving:
            self._end(self._leaving)
        elif isinstance(command, protocol.Refused):
            self._end(Left("failed", 2, f"the coordinator refused this node: {command.reason}"))

    def on_disconnected(self, reason: str) -> None:
        if self.ending:
            return
        self._round = 0  # what our workers still report is of no attempt that will count
        if self._stopping:
            self.stop(self._stopping.reason, self._stopping.at_once)
        elif self._leaving:
            self._end(self._leaving)
        else:
            self._explain_the_loss(reason)
            if self._group:
                self._group.halt(StopMode.SHORT_GRACE)

    def on_unreachable(self, problem: str, final: bool) -> None:
        if self.ending:
            return
        if not final:
            self._context.log.note(f"waiting for {problem}", awaited=problem)
            return
        timeout = self._context.config.join_timeout
        message = f"after --join-timeout ({timeout:g}s), there is still no sign of {problem}"
        self._report_the_first_node(message, provisional=False)
        self._end(Left("failed", 1, ""), StopMode.KILL)

    def _explain_the_loss(self, reason: str) -> None:
        log, frozen = self._context.log, self._context.loop.recent_freeze()
        if frozen > self._context.config.node_timeout / 2:
            log.warn(f"this node was frozen for {frozen:.0f}s; dialling the coordinator again")
            return
        log.warn(f"lost the coordinator, which {reason}; dialling it again")
        if self._group and self._group.undisturbed:
            self._report_the_first_node(f"node 0 was lost: it {reason}", provisional=True)

    def _log_announcement(self, event: Event) -> None:
        if event.get("type") in _SHARED_EVENTS:
            self._context.log.write_event(event)
        if event.get("type") == "failure":
            self.last_failure = event

    def _report_the_first_node(self, message: str, provisional: bool) -> None:
        """`provisional`: if that node is alive, the cause that it gives stands instead."""
        occasion = self._coordinator if provisional else "for-good"
        attempt = max(self._counters.attempt, 0)
        cause = {"kind": Kind.NODE_LOST.value, "rank": None, "node": 0, "message": message}
        self.last_failure = {**cause, "attempt": attempt, "traceback": "", "others": ""}
        key = f"{occasion}.lost.{attempt}"
        self._context.log.event("failure", key=key, provisional=provisional, **self.last_failure)

    def _prepare(self, broken: NodeBroken | None) -> None:
        if not self._state.is_in(NodeState.PREPARING):
            return
        if broken:
            self._state.go_to(NodeState.BROKEN)
            self._broken = broken
            self._tell(broken)
        else:
            self._warm_start.prepare(self._on_prepared)

    def _on_prepared(self) -> None:
        if self._context.config.held:
            self._state.go_to(NodeState.HELD)
            self._context.log.event("held")
        else:
            self._become_ready()

    def _become_ready(self) -> None:
        self._state.go_to(NodeState.READY)
        callbacks = ServiceCallbacks(self._tell, self._abort)
        is_first = self._serving is not None
        self._next_service = self._framework.service(self._context, callbacks, is_first)
        self._offer()

    def _offer(self) -> None:
        assert self._next_service
        ports = self._next_service.ports
        self._tell(protocol.Ready(network.free_port(ports), ports))

    def _abort(self, local_rank: int, code: int) -> None:
        if self._group:
            self._group.abort(local_rank, code)

    def _tell(self, news: protocol.NodeNews) -> None:
        # Masked here, since other nodes log it and may not know our secrets.
        self._client.send(protocol.InRound(self._round, _masked(news, self._context.log.mask)))

    def _start(self, start: protocol.Start) -> None:
        membership = start.membership
        try:
            for address in (membership.address, *(peer.address for peer in membership.peers)):
                ipaddress.ip_address(address)
        except ValueError:
            self._end(Left("failed", 1, "the coordinator named no valid address"))
            return
        self._state.go_to(NodeState.RUNNING)
        self._round = start.round
        self.resume(
            JobCounters(
                coordinator=self._coordinator,
                attempt=membership.attempt,
                round=start.round,
                restarts=membership.restarts,
                elapsed=start.elapsed,
            )
        )
        self.on_start()
        own = self._client.own_address
        interface = network.interface_of(membership.address if network.is_loopback(own) else own)
        if self._service:
            self._service.close()
        self._service, self._next_service = self._next_service, None
        assert self._service
        self._group = WorkerGroup(
            self._context, membership, self._warm_start, self._service, self._tell, self._on_gone
        )
        specs = self._specs.for_attempt(membership, interface)
        self._group.start(specs, self._specs.rank_info(membership, interface))

    def _on_gone(self) -> None:
        self._group = None
        self._warm_start.attempt_over()
        if self._state.is_in(NodeState.ENDING):
            self._shut_down()
        else:
            self._become_ready()

    def _end(self, ending: Ending, mode: StopMode = StopMode.SHORT_GRACE) -> None:
        self.ending = self.ending or ending
        if self._state.is_in(NodeState.RUNNING):
            self._state.go_to(NodeState.ENDING)
        if self._group:
            self._group.halt(mode)
        elif not self._state.is_in(NodeState.ENDED):
            self._shut_down()

    def _shut_down(self) -> None:
        self._state.go_to(NodeState.ENDED)
        self._warm_start.close()
        for service in filter(None, (self._service, self._next_service)):
            service.close()
        self._service = self._next_service = None
        self._exit_after_the_others(time.monotonic() + _SHUTDOWN_TIME)

    def _exit_after_the_others(self, deadline: float) -> None:
        """Closing on unread data resets a connection, which could cost others the verdict."""
        others_listen = isinstance(self.ending, Verdict) and self._serving and self._serving()
        if others_listen and time.monotonic() < deadline:
            self._context.loop.after(0.01, lambda: self._exit_after_the_others(deadline))
        else:
            self._context.loop.stop()


def _masked(value: Any, mask: SecretMask) -> Any:
    """Only what other nodes will show. A command for them to run must arrive as it is."""
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    if not isinstance(value, tuple):
        return value
    fields = zip(value._fields, value)  # type: ignore[attr-defined]
    return type(value)(
        *(mask.text(x) if name in _SHOWN else _masked(x, mask) for name, x in fields)
    )
