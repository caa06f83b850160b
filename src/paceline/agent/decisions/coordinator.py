"""The job's decisions: who takes part, when to start, regroup, restart and end.

Pure: messages and the time come in, messages go out. `transport.server` owns the sockets.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..formats import protocol
from ..formats.codec import Message
from ..formats.protocol import InRound, JobCounters, Membership, NodeNews, Peer, Verdict
from ..formats.reports import TERMINATED, Kind, Report, StopMode
from . import blame, diagnosis, hangs, policy, slow_ranks
from .attempt import Attempt
from .hangs import Purpose, StackRequest, Watchdog
from .policy import Finish, Outcome
from .roster import Member, Roster

# A regroup costs the steps since the last checkpoint, so wait a little for nodes that are warming.
_FIRST_PATIENCE, _LATER_PATIENCE = 30.0, 5.0
_SIGNAL_LAG = 1.0
_FIRST_REMINDER, _LONGEST_REMINDER = 3.0, 60.0


class Rules(NamedTuple):
    min_nodes: int
    max_nodes: int
    max_restarts: int = 0
    time_limit: float | None = None
    join_timeout: float = 900.0
    hang_timeout: float | None = None
    last_call: float = 1.0
    """How long the first attempt waits for one more node, short of the maximum."""


class Send(NamedTuple):
    to: str | None
    """A member's id; None for every member."""
    message: Message


class Coordinator:
    def __init__(self, id: str, rules: Rules, now: float) -> None:
        self.outbox: list[Send] = []
        self.verdict: Verdict | None = None
        self.roster = Roster(rules.min_nodes, rules.max_nodes)
        self._id = id
        self._rules = rules
        self._began = self._now = self._last_join = now
        self._attempt: Attempt | None = None
        self._watchdog = Watchdog(now, None)
        self._stack_request: StackRequest | None = None
        self._next_attempt = self._rounds = self._restarts = self._serial = 0
        self._has_started = False
        self._stop_reason: str | None = None
        self._restart_reason = ""
        self._leavers: list[Member] = []
        self._hold_until: float | None = None
        self._could_start_at: float | None = None
        self._short_since: float | None = now
        self._waiting_since, self._reminder = now, _FIRST_REMINDER

    @property
    def deadline(self) -> float | None:
        """When `tick` is next due."""
        rules, attempt = self._rules, self._attempt
        times = [self._hold_until]
        if rules.time_limit is not None and not self._stop_reason:
            times.append(self._began + rules.time_limit)
        if attempt:
            request = self._stack_request
            times.append(request.deadline if request else attempt.guess_at)
            if attempt.stop_mode is None:
                times.append(self._watchdog.deadline)
        elif rules.max_nodes > 1:
            times.append(self._waiting_since + self._reminder)
            if self._short_since is not None:
                times.append(self._short_since + rules.join_timeout)
        return None if self.verdict else min((t for t in times if t is not None), default=None)

    def join(self, now: float, member: Member, counters: JobCounters) -> None:
        self._now = self._last_join = now
        if holder := self.roster.holder(member.node_rank):
            reason = f"another agent has taken node rank {member.node_rank}"
            self.outbox.append(Send(holder.id, protocol.Refused(reason)))
            self._remove(holder, "was replaced by another agent")
        self.roster.add(member)
        if counters.coordinator not in ("", self._id):
            self._next_attempt = max(self._next_attempt, counters.attempt + 1)
            self._rounds = max(self._rounds, counters.round)
            self._restarts = max(self._restarts, counters.restarts)
            self._began = min(self._began, now - counters.elapsed)
        if self.verdict:
            self.outbox.append(Send(member.id, self.verdict))
        elif self._attempt and self.roster.present > self._rules.max_nodes:
            self._note(f"{member.name} stands by, since the job has all its nodes")
        self.tick(now)

    def lose(self, now: float, id: str, how: str, own_freeze: float = 0.0) -> None:
        """`own_freeze`: for how long the first node did not run, if that is why it was left."""
        self._now = now
        first, attempt = self.roster.members.get(self._id), self._attempt
        if own_freeze and first and attempt and id in attempt.busy and not attempt.cause:
            attempt.node_gone(first, Kind.NODE_LOST, f"was frozen for {own_freeze:.0f}s", 1)
        if id in self.roster.members:
            self._remove(self.roster.members[id], how)
            self.tick(now)

    def receive(self, now: float, sender: str, message: InRound) -> None:
        self._now = now
        member, attempt, news = self.roster.members.get(sender), self._attempt, message.news
        if self.verdict or member is None:
            return
        if isinstance(news, protocol.StopJob):
            self._stop(news.reason, StopMode.KILL if news.at_once else StopMode.FULL_GRACE)
        elif isinstance(news, protocol.Leave):
            self._leave(member, news.preempted)
        elif isinstance(news, protocol.NodeBroken):
            self._broken(member, news)
        elif isinstance(news, protocol.ShowStacks):
            self._ask_for_stacks(Purpose.USER)
        elif attempt and sender in attempt.busy:
            if message.round == attempt.round:
                self._hear(attempt, member, news)
        elif isinstance(news, protocol.Ready):
            self.roster.offer(member, news.port, news.ports)
        self.tick(now)

    def tick(self, now: float) -> None:
        self._now, self._hold_until = now, None
        limit = self._rules.time_limit
        if self.verdict:
            return
        if limit is not None and now >= self._began + limit and not self._stop_reason:
            self._stop("the time limit (--time) was reached", StopMode.FULL_GRACE)
        if self._attempt:
            self._supervise(self._attempt)
        if not self._attempt and not self.verdict:
            self._gather()

    def _supervise(self, attempt: Attempt) -> None:
        if attempt.wants_answers(self._now):
            self._ask_for_stacks(Purpose.BLAME)
        if attempt.stop_mode is None and (purpose := self._watchdog.due(self._now)):
            self._ask_for_stacks(purpose)
        stack_request = self._stack_request
        if stack_request and (not stack_request.unanswered or self._now >= stack_request.deadline):
            self._close_stack_request(attempt, stack_request)
        attempt.guess_if_due(self._now, self._watchdog.silence(self._now))
        if attempt.cause and attempt.stop_mode is None:
            self._halt(attempt, StopMode.SHORT_GRACE)
        if (
            attempt.stop_mode == StopMode.SHORT_GRACE
            and attempt.busy
            and attempt.busy <= attempt.stranded
        ):
            self._halt(attempt, StopMode.BREAK_DEADLOCK)
        # Not once a rank has ended: the job is then about to finish or to restart.
        room = self._rules.max_nodes - len(attempt.node_ranks)
        if attempt.stop_mode is None and room and self.roster.ready and not attempt.reports:
            warming = self.roster.present - len(attempt.node_ranks) - len(self.roster.ready)
            if not self._hold(len(self.roster.ready) < room and warming > 0, _LATER_PATIENCE):
                names = [self.roster.members[id].name for id in sorted(self.roster.ready)[:3]]
                self._note(f"regrouping: {', '.join(names)} joined")
                self._halt(attempt, StopMode.FULL_GRACE)
        if not attempt.busy and attempt.may_be_a_preemption and not self._stop_reason:
            attempt.explain_by = attempt.explain_by or self._now + _SIGNAL_LAG
            if self._now < attempt.explain_by:
                self._hold_until = attempt.explain_by
                return
        if not attempt.busy:
            self._conclude(attempt)

    def _hold(self, worth_it: bool, patience: float) -> bool:
        if self._could_start_at is None:
            self._could_start_at = self._now
        if worth_it and self._now < self._could_start_at + patience:
            self._hold_until = self._could_start_at + patience
        return self._hold_until is not None

    def _gather(self) -> None:
        roster, rules, now = self.roster, self._rules, self._now
        while self._leavers:
            self.outbox.append(Send(self._leavers.pop().id, protocol.Dismissed()))
        if roster.present >= rules.min_nodes:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        if roster.can_start:
            if not self._has_started and len(roster.ready) < rules.max_nodes:
                if now < self._last_join + rules.last_call:
                    self._hold_until = self._last_join + rules.last_call
                else:
                    self._hold(roster.present > len(roster.ready), _FIRST_PATIENCE)
            if self._hold_until is None:
                self._start()
                return
        if rules.max_nodes == 1:
            return
        if self._short_since is not None and now >= self._short_since + rules.join_timeout:
            message = (
                f"no quorum after --join-timeout ({rules.join_timeout:g}s): {roster.shortfall()}"
            )
            self._fail_outright(Report(Kind.NODE_LOST, message=message))
        elif now >= self._waiting_since + self._reminder:
            self._reminder = now - self._waiting_since + min(self._reminder * 2, _LONGEST_REMINDER)
            if not roster.can_start and (self._short_since is not None or roster.ready):
                self._note(f"waiting: {roster.shortfall()}", awaited=roster.shortfall())

    def _start(self) -> None:
        members = self.roster.take()
        self._rounds += 1
        self._attempt = attempt = Attempt(self._next_attempt, self._rounds, members)
        self._watchdog = Watchdog(self._now, self._rules.hang_timeout)
        self._has_started, self._could_start_at = True, None
        self._announce(
            "attempt",
            round=attempt.round,
            attempt=attempt.number,
            restarts=self._restarts,
            max_restarts=self._rules.max_restarts,
            nodes=len(members),
            world_size=attempt.world_size,
            reason=self._restart_reason,
        )
        # A node that reached us over loopback must still use an address that the others can reach.
        public = next((member.via for member in members if member.remote), members[0].via)
        for node_rank, member in enumerate(members):
            address = member.via if member.remote else public
            peers = []
            if member.ports:
                peers = [
                    Peer(m.address if m.remote else address, m.procs, m.ports) for m in members
                ]
            membership = Membership(
                attempt=attempt.number,
                restarts=self._restarts,
                node_rank=node_rank,
                nodes=len(members),
                first_rank=attempt.ranks[member.id].start,
                world_size=attempt.world_size,
                address=address,
                port=members[0].port,
                peers=peers,
            )
            start = protocol.Start(attempt.round, self._now - self._began, membership)
            self.outbox.append(Send(member.id, start))

    def _hear(self, attempt: Attempt, member: Member, news: NodeNews) -> None:
        node, request = attempt.node_ranks[member.id], self._stack_request
        if isinstance(news, protocol.Ready):
            self.roster.offer(member, news.port, news.ports)
            self._no_longer_busy(attempt, member)
        elif isinstance(news, protocol.Progress):
            self._watchdog.progress(self._now)
        elif isinstance(news, protocol.Phases):
            self._judge_lateness(attempt, member, news)
        elif isinstance(news, Report):
            attempt.report(self._now, news._replace(node=node))
            if attempt.all_done:
                self._watchdog.progress(self._now)
                if attempt.nodes[0] in attempt.busy:
                    self.outbox.append(Send(attempt.nodes[0], protocol.AllDone()))
        elif isinstance(news, protocol.LastSeen):
            attempt.last_seen(news.snapshot._replace(node=node))
        elif isinstance(news, protocol.WatchdogFired):
            attempt.timed_out(self._now, news.rank, news.will_abort)
        elif isinstance(news, protocol.BlockedInCleanUp) and attempt.stop_mode is None:
            self._ask_for_stacks(Purpose.CLEAN_UP)
        elif isinstance(news, protocol.CodeDigests):
            if warning := attempt.code.add(f"node {node} ({member.name})", news.digests):
                self._announce("note", level="warning", text=warning)
        elif isinstance(news, protocol.Stranded) and news.stranded:
            attempt.stranded.add(member.id)
        elif isinstance(news, protocol.Stranded):
            attempt.stranded.discard(member.id)
        elif isinstance(news, protocol.Rendezvous):
            attempt.rendezvous(news.rank, news.met)
            self._watchdog.meeting(self._now, attempt.ranks_wait_to_meet)
        elif isinstance(news, protocol.RunShell) and member.first and attempt.stop_mode is None:
            if 0 <= news.node < len(attempt.nodes):
                self.outbox.append(Send(attempt.nodes[news.node], InRound(attempt.round, news)))
        elif isinstance(news, protocol.Redo) and attempt.stop_mode is None:
            attempt.redo = True
            self._halt(attempt, StopMode.SHORT_GRACE)
        elif isinstance(news, protocol.Snapshots) and request and news.request == request.number:
            request.snapshots += [snapshot._replace(node=node) for snapshot in news.ranks]
            if news.last:
                request.unanswered.discard(member.id)

    def _judge_lateness(self, attempt: Attempt, member: Member, phases: protocol.Phases) -> None:
        for samples in phases.ranks:
            if samples.rank in attempt.ranks[member.id]:
                attempt.lateness.add(samples.rank, samples.counts)
        # For one node's news only, since it takes a look at every rank.
        if member.id == attempt.nodes[0]:
            found = attempt.lateness.slow_rank()
            if slow_ranks.is_news(attempt.slow_rank, found):
                attempt.slow_rank = found
                fields = found._asdict() if found else {"rank": None, "share": 0.0}
                self._announce("slow", attempt=attempt.number, **fields)

    def _no_longer_busy(self, attempt: Attempt, member: Member) -> None:
        attempt.busy.discard(member.id)
        if self._stack_request:
            self._stack_request.unanswered.discard(member.id)

    def _ask_for_stacks(self, purpose: Purpose) -> None:
        if self._stack_request:
            self._stack_request.purposes.add(purpose)
        elif self._attempt:
            self._serial += 1
            self._stack_request = StackRequest(self._serial, self._now, purpose, self._attempt.busy)
            self.outbox.append(Send(None, protocol.CollectStacks(self._serial)))
        else:
            self._announce("stacks", groups=[], stall=None, silent_nodes=[])

    def _close_stack_request(self, attempt: Attempt, request: StackRequest) -> None:
        self._stack_request = None
        purposes, answers, watchdog = request.purposes, request.snapshots, self._watchdog
        evidence, silence = attempt.evidence(answers), watchdog.silence(self._now)
        if Purpose.BLAME in purposes:
            attempt.answers = answers
        if purposes & {Purpose.USER, Purpose.STALL}:
            is_a_stall = Purpose.STALL in purposes
            self._announce(
                "stacks",
                groups=hangs.grouped(answers),
                stall=blame.headline(diagnosis.of_a_hang(evidence, silence))
                if is_a_stall
                else None,
                silent_nodes=sorted(attempt.node_ranks[id] for id in request.unanswered),
            )
        if request.unanswered:  # that node is about to be lost, which is no fault of the script's
            return
        if Purpose.CLEAN_UP in purposes and (cause := diagnosis.exception_in_clean_up(evidence)):
            attempt.settle(cause)
        if Purpose.HANG not in purposes or watchdog.limit is None:
            return
        if not watchdog.has_seen_progress and any(x.position.is_importing for x in answers):
            watchdog.meeting(self._now, attempt.ranks_wait_to_meet)
        # TensorFlow alone can take seconds to exit.
        elif silence >= max(watchdog.limit, hangs.TIME_TO_EXIT if attempt.all_done else 0):
            attempt.settle(diagnosis.of_a_hang(evidence, silence))

    def _leave(self, member: Member, preempted: bool) -> None:
        if member.leaving:
            return
        self.roster.mark_leaving(member)
        attempt = self._attempt
        if attempt and attempt.may_be_a_preemption and member.id in attempt.node_ranks:
            attempt.displaced(member)
        if not (attempt and member.id in attempt.busy):
            self.outbox.append(Send(member.id, protocol.Dismissed()))
            return
        self._leavers.append(member)
        if not preempted:
            self._note(f"regrouping: {member.name} leaves")
        elif not self._stop_reason and not attempt.node_gone(
            member, Kind.PREEMPTED, "got SIGTERM", TERMINATED
        ):
            return
        if attempt.stop_mode is None:
            self._halt(attempt, StopMode.FULL_GRACE)

    def _remove(self, member: Member, how: str) -> None:
        self.roster.remove(member)
        if member in self._leavers:
            self._leavers.remove(member)
        attempt = self._attempt
        if attempt and member.id in attempt.busy:
            self._no_longer_busy(attempt, member)
            if not self._stop_reason and attempt.node_gone(member, Kind.NODE_LOST, how, 1):
                self._halt(
                    attempt, StopMode.SHORT_GRACE
                )  # with a node gone, no joint save can finish

    def _halt(self, attempt: Attempt, mode: StopMode) -> None:
        if attempt.stop_mode is None or mode.is_quicker_than(attempt.stop_mode):
            attempt.stop_mode, attempt.guess_at = mode, None
            self.outbox.append(Send(None, protocol.Halt(mode)))

    def _conclude(self, attempt: Attempt) -> None:
        if self._stack_request:
            self._close_stack_request(attempt, self._stack_request)
        self._attempt = self._could_start_at = None
        self._waiting_since, self._reminder = self._now, _FIRST_REMINDER
        cause = attempt.cause
        if cause:
            fields = blame.describe(cause, attempt.reports.values(), attempt.world_size)
            self._announce("failure", attempt=attempt.number, **fields)
        self._decide(attempt.outcome, attempt.number)

    def _decide(self, outcome: Outcome, number: int) -> None:
        """Carry out what the policy says of the attempt with that number."""
        budget = self._rules.max_restarts
        decision = policy.decide(outcome, self._restarts, budget, self._stop_reason)
        if isinstance(decision, Finish):
            self._attempt = self._stack_request = None
            self.verdict = Verdict(decision.state, decision.exit_code, decision.reason)
            self.outbox.append(Send(None, self.verdict))
            return
        self._restart_reason = decision.reason
        if decision.spends_a_restart:
            self._restarts += 1
        if not decision.keeps_its_number:
            self._next_attempt = max(self._next_attempt, number + 1)

    def _stop(self, reason: str, mode: StopMode) -> None:
        if self._attempt and not self._stop_reason:
            self._note(f"stopping: {reason}")
        self._stop_reason = self._stop_reason or reason
        if self._attempt:
            self._halt(self._attempt, mode)
        else:
            self._decide(Outcome(cause=None), self._next_attempt)

    def _broken(self, member: Member, broken: protocol.NodeBroken) -> None:
        text = (f"{member.name}: " if self._rules.max_nodes > 1 else "") + broken.message
        attempt = self._attempt
        if attempt and member.id not in attempt.node_ranks:  # a newcomer must not end the job
            self._note(f"not admitted: {text}")
            self.roster.mark_leaving(member)
            self.outbox.append(Send(member.id, protocol.Refused(text)))
            return
        cause = Report(
            Kind.EXIT,
            node=member.node_rank,
            message=text,
            traceback=broken.traceback,
            exit_code=broken.exit_code,
        )
        self._fail_outright(cause)

    def _fail_outright(self, cause: Report) -> None:
        self._announce("failure", attempt=self._next_attempt, **blame.describe(cause, (), 0))
        self._decide(Outcome(cause, hopeless=True), self._next_attempt)

    def _note(self, text: str, awaited: str = "") -> None:
        self._announce("note", level="info", text=text, awaited=awaited)

    def _announce(self, type: str, **fields: Any) -> None:
        """Every node logs the event. Readers know the copies by their key."""
        self._serial += 1
        event = {"type": type, "key": f"{self._id}.{self._serial}", **fields}
        self.outbox.append(Send(None, protocol.Announcement(event)))
