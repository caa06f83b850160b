"""One node's life: set up, warm up, and run workers as the coordinator says."""

from __future__ import annotations

import ipaddress
import random
import time
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Union

from .context import AgentContext
from .decisions.quorum import MOST_ELECTORS
from .formats import events, protocol
from .formats.agent_config import MACHINE_VARIABLE
from .formats.commands import PASSED_ON, Command
from .formats.memory import AttemptProgress
from .formats.protocol import JobCounters, NodeBroken, StopJob, Verdict
from .formats.reports import TERMINATED, FailureKind, StopMode
from .frameworks import Framework, Service, ServiceCallbacks
from .logs.masking import SecretMask
from .system import digests, network
from .system.folder_lock import FolderLock
from .system.state_machine import StateMachine
from .transport import pulse
from .transport.link import Link, LinkConfig
from .warm.manager import WarmStartManager
from .workers import node_commands
from .workers.preparation import Preparation
from .workers.restart_clock import RestartClock
from .workers.worker_group import WorkerGroup
from .workers.worker_spec import WorkerSpecs

if TYPE_CHECKING:
    from .notices.outlet import Notices
    from .saved_files.copier import Copier
    from .shard_copies.ring import Ring

_SHOWN = ("message", "traceback", "stack", "brief", "place", "what", "samples")
_SHUTDOWN_TIME, _LONGEST_FAREWELL = 2.0, 5.0
_LOOK_AT_THE_FOLDER = (0.1, 0.3)


class Left(NamedTuple):
    """How this node ended, where that is not the job's verdict."""

    state: str
    exit_code: int
    reason: str


Ending = Union[Verdict, Left]


def as_event(ending: Ending, **what_was_kept: Any) -> events.EndingEvent:
    kind = events.JobEnded if isinstance(ending, Verdict) else events.NodeLeft
    return kind(**ending._asdict(), **what_was_kept)


class NodeState(Enum):
    PREPARING = auto()
    """It runs `--setup` and `--health-check`, and builds its first template."""
    CHECKING = auto()
    """It runs `--health-check` after a failure."""
    BROKEN = auto()
    AWAITING_RELEASE = auto()
    """It waits for its turn in a measurement."""
    READY = auto()
    RUNNING = auto()
    """It has workers, which may be on their way out."""
    ENDING = auto()
    """It ends as soon as its workers have."""
    ENDED = auto()


_TRANSITIONS = {
    NodeState.PREPARING: {
        NodeState.BROKEN,
        NodeState.AWAITING_RELEASE,
        NodeState.READY,
        NodeState.ENDED,
    },
    NodeState.BROKEN: {NodeState.PREPARING, NodeState.ENDED},
    NodeState.AWAITING_RELEASE: {NodeState.READY, NodeState.ENDED},
    NodeState.CHECKING: {NodeState.BROKEN, NodeState.READY, NodeState.ENDED},
    NodeState.READY: {NodeState.RUNNING, NodeState.CHECKING, NodeState.BROKEN, NodeState.ENDED},
    NodeState.RUNNING: {NodeState.READY, NodeState.ENDING},
    NodeState.ENDING: {NodeState.ENDED},
    NodeState.ENDED: set(),
}


class Node:
    def __init__(
        self,
        context: AgentContext,
        framework: Framework,
        link: LinkConfig,
        folder: FolderLock,
        notices: Notices | None,
    ) -> None:
        self.ending: Ending | None = None
        self.ended_as_the_coordinator = False
        self.last_failure: events.Failure | None = None
        self.has_time_to_save = True
        """Not after `stop --now`."""
        self.on_new_counters: Callable[[], None] = lambda: None
        self.on_start: Callable[[int], None] = lambda node_rank: None
        self.dropped: protocol.Dropped | None = None
        self._state = StateMachine(NodeState.PREPARING, _TRANSITIONS)
        self._context = context
        self._framework = framework
        self._id = link.admission.own_id
        self._specs = WorkerSpecs(context, framework)
        self._warm_start = WarmStartManager(context, self._specs.varying())
        self._group: WorkerGroup | None = None
        self._restart_clock = RestartClock(context.log)
        self._credentials = link.admission.credentials
        self._trusted = self._credentials.token is not None
        self._folder = folder
        self._service: Service | None = None
        """Of the last attempt, which other nodes may still be in."""
        self._next_service: Service | None = None
        self._broken: NodeBroken | None = None
        self._stopping: StopJob | None = None
        self._leaving: Left | None = None
        self._coordinator = ""
        self._counters, self._counted_at = JobCounters(), 0.0
        self._round = 0
        self._last_work = AttemptProgress()
        self._preparation = Preparation(
            context,
            self._warm_start,
            is_wanted=lambda: self._state.is_in(NodeState.PREPARING),
            on_broken=self._on_broken,
            on_done=self._on_prepared,
        )
        self._is_abandoned = False
        self._copier = _copier_for(context, self._credentials.token)
        self._ring = _ring_for(context, self._credentials.secret)
        self.link = Link(context.loop, link, self)
        self._notices, self._node_rank = notices, context.config.node_rank
        self._has_given_up_on_the_coordinator = self._has_led_to_the_end = False
        if notices:
            notices.leads = lambda: self.link.leads or self._has_led_to_the_end
            notices.pass_on = lambda text: self._tell(protocol.NodeWarning(text))
        self._is_refused = False
        self._mind_the_folder()
        if not self._is_refused:
            self._preparation.begin()

    @property
    def tells_of_the_ending(self) -> bool:
        """If the first node is lost for good, the second is left to."""
        if self._has_given_up_on_the_coordinator:
            return self._node_rank == 1
        is_the_jobs = isinstance(self.ending, Verdict) or not self._context.config.allows_takeover
        return self._has_led_to_the_end and is_the_jobs

    def obey(self, command: Command) -> None:
        if command.is_a_stop:
            at_once = command is Command.STOP_AT_ONCE
            self.has_time_to_save = self.has_time_to_save and not at_once
            self._stop("asked by the user", at_once)
        elif command is Command.READER_LEFT:
            self._stop("the pipe that took its output was closed", at_once=False)
        elif command in (Command.PREEMPT, Command.LEAVE):
            self.leave(preempted=command is Command.PREEMPT)
        elif command is Command.TIME_IS_UP:
            self.leave(preempted=False, reason="the allocation's time was up")
        elif command is Command.RELEASE and self._state.is_in(NodeState.AWAITING_RELEASE):
            self._become_ready()
        elif command is Command.REVISE:
            self._preparation.want(self._context.script.newest().number)
            self._tell(protocol.Revise(self._preparation.wanted_revision))
        elif command is Command.STACKS:
            self._tell(protocol.ShowStacks())
        elif command.signal in PASSED_ON and self._group:
            self._group.pass_on(command.signal)

    def _stop(self, reason: str, at_once: bool) -> None:
        """End the whole job."""
        self._stopping = StopJob(reason, at_once)
        self._tell(self._stopping)
        if not (self.link.client.connected or self.link.leads):
            mode = StopMode.KILL if at_once else StopMode.SHORT_GRACE
            self._end(Left("stopped", TERMINATED, reason), mode)

    def leave(self, preempted: bool, reason: str = "the job was scaled down") -> None:
        """End this node's part in it."""
        reason = "this node got SIGTERM" if preempted else reason
        self._leaving = Left("stopped", TERMINATED, reason)
        if self._group:
            self._group.has_a_deadline = True
        self._tell(protocol.Leave(preempted))
        if not self.link.client.connected:
            self._end(self._leaving)

    def abandon(self, reason: str, whole_job: bool) -> None:
        """Whoever started us is gone, so the workers get no long grace. Their snapshots stay."""
        self._is_abandoned = True
        if self._context.config.independent or not whole_job:  # to the job, a machine has died
            self._end(Left("failed", 1, reason), StopMode.KILL)
        else:
            self._stop(reason, at_once=False)
            self._context.loop.after(_SHUTDOWN_TIME, lambda: self._stop(reason, at_once=True))

    def counters(self) -> JobCounters:
        since = time.monotonic() - self._counted_at if self._counters.coordinator else 0
        return self._counters._replace(elapsed=self._counters.elapsed + since)

    def resume(self, counters: JobCounters) -> None:
        """Go on from what an earlier agent of this job knew."""
        self._counters, self._counted_at = counters, time.monotonic()

    def alone_for(self) -> float:
        """Since a coordinator that it once had was last heard."""
        client = self.link.client
        return client.silence() if self._coordinator and not client.connected else 0.0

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
            machine=self._context.env.get(MACHINE_VARIABLE, ""),
        )

    def on_connected(self, coordinator: str) -> None:
        self._coordinator = coordinator
        if self._preparation.is_behind:
            self._tell(protocol.Revise(self._preparation.wanted_revision))
        if unsent := self._stopping or self._broken:
            self._tell(unsent)
        if self._last_work != AttemptProgress():
            self._tell(self._last_work)
        if self._state.is_in(NodeState.READY):
            self._offer()

    def on_command(self, command: protocol.Instruction) -> None:
        if isinstance(command, protocol.Announcement):
            self._log_announcement(command.event)
        elif isinstance(command, protocol.Start) and self._state.is_in(NodeState.READY):
            self._start(command)
        elif isinstance(command, protocol.Revise):
            self._on_revise(command.revision)
        elif isinstance(command, protocol.Remember):
            self.resume(command.counters)
            self.on_new_counters()
        elif isinstance(command, protocol.CheckHealth) and self._state.is_in(NodeState.READY):
            self._state.go_to(NodeState.CHECKING)
            node_commands.check_health(self._context, self._after_a_later_check)
        elif isinstance(command, protocol.Dropped):
            self._on_dropped(command)
        elif isinstance(command, protocol.Requeue):
            self._end(Left("stopped", TERMINATED, "too few nodes are left, so the job is requeued"))
        elif isinstance(command, protocol.Halt) and self._group:
            if command.mode is StopMode.KILL and not self._is_abandoned:
                self.has_time_to_save = False
            self._group.halt(command.mode, command.is_the_last)
        elif isinstance(command, protocol.AllDone) and self._group:
            self._group.release_the_store()
        elif isinstance(command, protocol.InRound):
            self._on_passed_on(command)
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
            self._stop(self._stopping.reason, self._stopping.at_once)
        elif self._leaving:
            self._end(self._leaving)
        else:
            self._explain_the_loss(reason)
            self._context.snapshots.has_lost_a_node = True
            if self._ring:
                self._ring.end()
            if self._group:
                self._group.has_a_deadline = True
                self._group.halt(StopMode.SHORT_GRACE)

    def on_new_role(self, text: str) -> None:
        self._context.log.note(f"{self._context.config.name} {text}")
        if self._state.is_in(NodeState.READY):
            self._renew_the_service()

    def on_unreachable(self, problem: str, final: bool) -> None:
        if self.ending or self._yields_the_folder():
            return
        if not final:
            self._context.log.note(f"waiting for {problem}", awaited=problem)
            return
        timeout = self._context.config.join_timeout
        message = f"after --join-timeout ({timeout:g}s), there is still no sign of {problem}"
        self._has_given_up_on_the_coordinator = True
        self._report_the_first_node(message, provisional=False)
        self._end(Left("failed", 1, ""), StopMode.KILL)

    def _on_passed_on(self, message: protocol.InRound) -> None:
        news, is_current = message.news, message.round == self._round
        if isinstance(news, protocol.NodeWarning) and self._notices:
            self._notices.hear(news.text)
        elif isinstance(news, protocol.RunShell) and is_current and self._trusted and self._service:
            self._service.run_shell(news.command)

    def _mind_the_folder(self) -> None:
        """A first node that has only just started knows of the job's other nodes by this alone."""
        server = self.link.server
        if self.ending or not (server and self.link.leads):
            return
        outlook = self._folder.look(self._credentials.job_id, takes=True)
        if outlook.refusal:
            self._is_refused = True
            server.refuse_the_job(outlook.refusal)
            return
        server.wait_for(outlook.awaited)
        if outlook.awaited and not self._round:
            self._context.loop.after(random.uniform(*_LOOK_AT_THE_FOLDER), self._mind_the_folder)

    def _yields_the_folder(self) -> bool:
        if refusal := self._folder.look(self._credentials.job_id, takes=False).refusal:
            self._end(Left("failed", 2, refusal))
        return bool(refusal)

    def _explain_the_loss(self, reason: str) -> None:
        log, frozen = self._context.log, self._context.loop.recent_freeze()
        if self._coordinator == self._id:  # it has stepped down
            return
        timeout = self._context.config.node_timeout
        if frozen > min(timeout / 2, pulse.patience(timeout)):
            log.warn(
                f"this node was frozen for {frozen:.0f}s, and is connecting to the coordinator "
                "again"
            )
            return
        log.warn(
            f"lost the coordinator, which {reason}. This node is looking for it, or for a node "
            "that has taken over"
        )
        counters, last = self._counters, self.last_failure
        has_its_cause = last is not None and last.attempt == counters.attempt
        if counters.coordinator == self._coordinator and not (counters.is_decided or has_its_cause):
            self._report_the_first_node(f"node 0 was lost: it {reason}", provisional=True)

    def _log_announcement(self, event: events.JobEvent) -> None:
        self._context.log.event(event)
        if isinstance(event, events.Failure):
            self.last_failure = event
            if event.kind == FailureKind.NODE_LOST.value:
                self._context.snapshots.has_lost_a_node = True

    def _report_the_first_node(self, message: str, provisional: bool) -> None:
        """`provisional`: if that node is alive, the cause that it gives stands instead."""
        occasion = self._coordinator if provisional else "for-good"
        attempt = max(self._counters.attempt, 0)
        self.last_failure = events.Failure(
            key=f"{occasion}.lost.{attempt}",
            kind=FailureKind.NODE_LOST.value,
            rank=None,
            node=0,
            attempt=attempt,
            message=message,
            provisional=provisional,
        )
        self._context.log.event(self.last_failure)

    def _on_dropped(self, dropped: protocol.Dropped) -> None:
        platform = self._context.config.platform_config
        self.dropped = dropped
        if not dropped.is_the_nodes_fault:
            self._report_the_first_node(dropped.reason, provisional=True)
            self._end(Left("failed", 1, ""))
        elif platform and platform.keeps_dropped_nodes:
            self._broken = NodeBroken(dropped.reason, is_known=True)
            if self._state.is_in(NodeState.PREPARING, NodeState.READY, NodeState.CHECKING):
                self._state.go_to(NodeState.BROKEN)
            self._warm_start.close()
            self._folder.release()
            self.link.stay_out()
        else:
            self._end(Left("failed", 1, f"this node was dropped, since {dropped.reason}"))

    def _on_revise(self, revision: int) -> None:
        self._preparation.want(revision)
        is_news = revision > self._context.script.revision
        if self._state.is_in(NodeState.READY):
            self._offer()
        elif self._state.is_in(NodeState.BROKEN) and is_news and not self.dropped:
            self._state.go_to(NodeState.PREPARING)
            self._broken = None
            self._preparation.begin()

    def _on_broken(self, broken: NodeBroken) -> None:
        self._state.go_to(NodeState.BROKEN)
        self._broken = broken
        self._tell(broken)

    def _on_prepared(self) -> None:
        if self._context.config.held:
            self._state.go_to(NodeState.AWAITING_RELEASE)
            self._context.log.event(events.AwaitingRelease())
        else:
            self._become_ready()

    def _after_a_later_check(self, broken: NodeBroken | None) -> None:
        if not self._state.is_in(NodeState.CHECKING):
            return
        if broken:
            self._on_broken(broken)
        else:
            self._become_ready()

    def _become_ready(self) -> None:
        self._state.go_to(NodeState.READY)
        self._renew_the_service()
        self._offer()

    def _renew_the_service(self) -> None:
        """The coordinator's node is the first of every attempt."""
        if self._next_service:
            self._next_service.close()
        callbacks = ServiceCallbacks(self._tell, self._abort)
        self._next_service = self._framework.service(self._context, callbacks, self.link.leads)

    def _offer(self) -> None:
        script = self._context.script
        if not self._state.is_in(NodeState.READY):
            return
        if self._preparation.is_behind and not self._preparation.takes_the_newest_code(self._offer):
            return
        assert self._next_service
        ports = self._next_service.ports
        files_port = self._copier.port if self._copier else 0
        config = self._context.config
        seed = self._context.snapshots.first_seed(
            digests.of_command(script.command), [*config.continues, config.run_id], config.fresh
        )
        port, shards_port = network.free_port(ports), self._ring.port if self._ring else 0
        self._tell(protocol.Ready(port, ports, script.revision, files_port, seed, shards_port))

    def _abort(self, local_rank: int, code: int) -> None:
        if self._group:
            self._group.abort(local_rank, code)

    def _tell(self, news: protocol.NodeNews) -> None:
        # Masked here, since other nodes log it and may not know our secrets.
        self.link.client.send(protocol.InRound(self._round, _masked(news, self._context.log.mask)))

    def _start(self, start: protocol.Start) -> None:
        membership = start.membership
        addresses = [membership.address, *(peer.address for peer in membership.peers)]
        addresses += [membership.next_node.host] if membership.next_node else []
        try:
            for address in addresses:
                ipaddress.ip_address(address)
        except ValueError:
            self._end(Left("failed", 1, "the coordinator named no valid address"))
            return
        if membership.node_rank < MOST_ELECTORS:  # thousands must not hammer a shared disk
            if not self._folder.is_taken and self._yields_the_folder():
                return
            self._folder.hold(self._credentials.job_id)
        self._state.go_to(NodeState.RUNNING)
        self._round, self._node_rank = start.round, membership.node_rank
        self.on_start(membership.node_rank)
        seed = protocol.FirstSeed(membership.first_seed, training_id=membership.training_id)
        self._context.snapshots.last_seed = seed
        self._last_work = AttemptProgress()
        if self._ring:
            self._ring.begin(start.round, membership)
        own = self.link.client.own_address
        interface = network.interface_of(membership.address if network.is_loopback(own) else own)
        if self._service:
            self._service.close()
        self._service, self._next_service = self._next_service, None
        assert self._service
        self._group = WorkerGroup(
            self._context,
            membership,
            self._warm_start,
            self._service,
            self._tell,
            self._on_gone,
            self._trusted,
            self._restart_clock,
        )
        specs = self._specs.for_attempt(membership, interface)
        self._group.start(specs, self._specs.rank_info(membership, interface), self._copier)

    def _on_gone(self, work: AttemptProgress) -> None:
        self._group, self._last_work = None, work
        if self._notices and "step" in work.marks:
            self._notices.writer.step = int(work.marks["step"])
        if self._copier:
            self._copier.cancel()
        if self._ring:
            self._ring.end()
        if work != AttemptProgress():
            self._tell(work)
        self._warm_start.attempt_over()
        if self._state.is_in(NodeState.ENDING):
            self._shut_down()
        else:
            self._become_ready()

    def _end(self, ending: Ending, mode: StopMode = StopMode.SHORT_GRACE) -> None:
        if self.ending is None:
            self.ending, self.ended_as_the_coordinator = ending, self.link.speaks_for_the_job
            self._has_led_to_the_end = self.link.leads
        self.link.stop_seeking()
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
        self._exit_after_the_others(time.monotonic() + _LONGEST_FAREWELL)

    def _exit_after_the_others(self, deadline: float) -> None:
        """Closing on unread data resets a connection, which could cost others the verdict."""
        config, server = self._context.config, self.link.server
        # Nodes that were started with this one, and are only slower, must hear it too.
        is_early = self.link.leads and not (config.independent or self._round)
        others_listen = server and (
            server.others_connected or (is_early and server.joined < config.max_nodes)
        )
        if isinstance(self.ending, Verdict) and others_listen and time.monotonic() < deadline:
            self._context.loop.after(0.01, lambda: self._exit_after_the_others(deadline))
        else:
            if server:  # the others can then see at once that this node is gone
                server.close()
            if self._is_abandoned:  # the others must not wait while it writes its snapshots
                self.link.client.close()
            self._context.loop.stop()


def _copier_for(context: AgentContext, token: str | None) -> Copier | None:
    config, platform = context.config, context.config.platform_config
    if not (token and config.max_nodes > 1 and platform and platform.copies_files):
        return None
    from .saved_files.copier import Copier

    return Copier(context, token)


def _ring_for(context: AgentContext, secret: Callable[[], str]) -> Ring | None:
    if context.config.max_nodes == 1:
        return None
    from .shard_copies.ring import Ring

    return Ring(context, secret)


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
