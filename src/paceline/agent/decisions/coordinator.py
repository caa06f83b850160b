"""The job's decisions: who takes part, when to start, regroup, restart and end.

Pure: messages and the time come in, messages go out. `transport.server` owns the sockets.
"""

from __future__ import annotations

import math

from ..formats import events, protocol
from ..formats.divergence import CourseTaken, Divergence, FaultPassed
from ..formats.memory import AttemptProgress, Hold
from ..formats.protocol import InRound, JobCounters, NodeNews, Verdict
from ..formats.reports import TERMINATED, FailureKind, FailureReport, StopMode, WeightSample
from . import blame, divergence, policy, progress
from .attempt import Attempt
from .departures import Departures
from .hangs import Purpose
from .ledger import Ledger
from .monitor import Monitor
from .outbox import Outbox
from .policy import Finish, Outcome, Wait
from .quorum import Quorum, electors
from .roster import Member, Roster
from .rules import Rules
from .waiting import NodeWait

_SIGNAL_LAG = 1.0
_FAILURE_LAG = 0.3  # for other nodes to fail in the same way, before one is dropped for it


class Coordinator:
    def __init__(self, id: str, rules: Rules, now: float, key: str = "") -> None:
        """`id`: its own node's. `key`: for its events, if that node has coordinated before."""
        self.outbox = Outbox(key or id)
        self.verdict: Verdict | None = None
        self.roster = Roster(rules.min_nodes, rules.max_nodes)
        self.quorum = Quorum(self.outbox)
        self._id = id
        self._rules = rules
        self._now = now
        self._wait = NodeWait(rules, self.roster, now)
        self._departures = Departures(
            rules, self.roster, self.quorum, self.outbox, self._before_resigning
        )
        self._ledger = Ledger(now)
        self._attempt: Attempt | None = None
        self._monitor: Monitor | None = None
        self._has_started = self._has_a_past = False
        self._stop_reason: str | None = None
        self._restart_reason = ""
        self._not_before = now
        self._unfit: FailureReport | None = None
        """Why the last node that was turned away cannot run workers."""
        self._next_tick: float | None = None
        self._awaited: dict[str, str] = {}
        self.replaced: set[str] = set()
        """Electors whose place a new agent has taken. They may yet be alive beyond a partition."""

    @property
    def has_resigned(self) -> bool:
        return self._departures.has_resigned

    @property
    def has_quorum(self) -> bool:
        return self.quorum.holds(self.roster.voters) and not self._may_be_a_double

    @property
    def has_trained(self) -> bool:
        """The job has, under this coordinator or an earlier one."""
        return self._has_started or self._has_a_past

    @property
    def _may_be_a_double(self) -> bool:
        """A node that comes back brings the job's electors, who decide from then on."""
        is_new = not (self._has_started or self.quorum.views.views)
        return bool(is_new and self._awaited and self.roster.voters.isdisjoint(self._awaited))

    @property
    def deadline(self) -> float | None:
        """When `tick` is next due."""
        rules, times = self._rules, [self._next_tick, self.quorum.deadline]
        if rules.time_limit is not None and not self._stop_reason:
            times.append(self._ledger.began + rules.time_limit)
        if self._monitor:
            times += self._monitor.deadlines
        elif self._ledger.memory.hold:
            times.append(self._ledger.held_until)
        elif rules.max_nodes > 1:
            times += [self._wait.next_reminder, self._wait.gives_up_at(self._unfit is not None)]
        return None if self._is_over else min((t for t in times if t is not None), default=None)

    def join(self, now: float, member: Member, counters: JobCounters) -> None:
        self._now = self._wait.last_join = now
        if holder := self.roster.holder(member.node_rank):
            reason = f"another agent has taken node rank {member.node_rank}"
            self.outbox.send(holder.id, protocol.Refused(reason))
            self._remove(holder, "was replaced by another agent")
        self.roster.add(member)
        if counters.coordinator and not self._has_started:
            self._has_a_past = True
            if self._ledger.inherit(now, counters):
                self._wait.expected = max(counters.nodes - 1, self._rules.min_nodes)
        elif counters.coordinator not in ("", self._id):
            self._ledger.skip_past(counters)
        if self.verdict:
            self.outbox.send(member.id, self.verdict)
        elif self._attempt and self.roster.present > self._rules.max_nodes:
            self.outbox.note(f"{member.name} stands by, since the job has all its nodes")
        if self.quorum.views.agreed:
            self.outbox.send(member.id, protocol.Agreed(self.quorum.views))
        self.tick(now)

    def lose(self, now: float, id: str, how: str, own_freeze: float = 0.0) -> None:
        """`own_freeze`: for how long the first node did not run, if that is why it was left."""
        self._now = now
        first, attempt = self.roster.members.get(self._id), self._attempt
        if own_freeze and first and attempt and id in attempt.busy and not attempt.cause:
            attempt.node_gone(first, FailureKind.NODE_LOST, f"was frozen for {own_freeze:.0f}s", 1)
        if id in self.roster.members:
            self._remove(self.roster.members[id], how)
            self.tick(now)

    def wait_for(self, now: float, agents: dict[str, str]) -> None:
        """These, given with their names, hold the output folder, and may be training into it."""
        self._awaited = agents
        self.tick(now)

    def refuse_the_job(self, reason: str) -> None:
        """Another run is training into its output folder."""
        self._awaited = {}
        if not self._is_over:
            self._finish(Finish("failed", 2, reason))

    def is_dead(self, now: float, id: str) -> None:
        """That node's agent has ended, so it cannot be on the other side of a partition."""
        self.quorum.dead.add(id)
        self.replaced.discard(id)
        self.tick(now)

    def receive(self, now: float, sender: str, message: InRound) -> None:
        self._now = now
        member, attempt, news = self.roster.members.get(sender), self._attempt, message.news
        if self._is_over or member is None:
            return
        if isinstance(news, (protocol.Revise, protocol.Ready)):
            self._revise(news.revision)
        if isinstance(news, protocol.StopJob):
            self._stop(news.reason, StopMode.KILL if news.at_once else StopMode.FULL_GRACE)
        elif isinstance(news, protocol.Leave):
            self._leave(member, news.preempted)
        elif isinstance(news, protocol.NodeBroken):
            self._broken(member, news)
        elif isinstance(news, protocol.NodeWarning):
            self.outbox.send(self._id, InRound(0, news))
        elif isinstance(news, protocol.Accept):
            self.roster.voters.add(sender)
            self.quorum.answered(now, sender, news)
            known = electors(self.quorum.views)
            self.replaced.update(self.roster.replaced(known))
            self.replaced &= {x.id for x in known} - self.roster.members.keys()
        elif isinstance(news, protocol.ShowStacks) and self._monitor:
            self._monitor.ask(now, Purpose.USER)
        elif isinstance(news, protocol.ShowStacks):
            self.outbox.announce(events.StacksTaken(groups=[], stall=None, silent_nodes=[]))
        elif attempt and self._monitor and sender in attempt.busy:
            if message.round == attempt.round:
                self._hear(attempt, self._monitor, member, news)
        elif isinstance(news, protocol.Ready):
            if (
                self._offer(member, news)
                and attempt
                and len(attempt.nodes) == self._rules.max_nodes
                and member.id not in attempt.ranks
            ):
                self.outbox.note(f"{member.name} is ready to take a node's place")
        elif isinstance(news, AttemptProgress) and self._ledger.interrupted is not None:
            self._ledger.interrupted = progress.of_all(self._ledger.interrupted, news)
        self.tick(now)

    def tick(self, now: float) -> None:
        self._now, self._next_tick = now, None
        limit = self._rules.time_limit
        if self._is_over:
            return
        if limit is not None and now >= self._ledger.began + limit and not self._stop_reason:
            self._stop("the time limit (--time) was reached", StopMode.FULL_GRACE)
        if self._attempt and self._monitor:
            self._supervise(self._attempt, self._monitor)
        if not self._attempt and not self._is_over:
            self._gather()
        if not self._is_over:
            self._ask_the_electors(to_start=False)

    @property
    def _is_over(self) -> bool:
        return self.verdict is not None or self.has_resigned

    def _ask_the_electors(self, to_start: bool) -> None:
        """There are none until the job has a node more than it needs."""
        roster, quorum = self.roster, self.quorum
        is_worth_it = (
            self._rules.allows_takeover and roster.fit + roster.first_is_out > roster.least
        )
        is_worth_it = is_worth_it and not self._may_be_a_double
        if (quorum.views.views or is_worth_it) and self._id in roster.voters:
            quorum.count(self._now)
            wanted = roster.choose_electors(electors(quorum.views))
            quorum.ask(self._now, wanted, roster.voters, to_start)

    def _supervise(self, attempt: Attempt, monitor: Monitor) -> None:
        monitor.tick(self._now)
        if attempt.stop_mode is None and not self.has_quorum:
            self.outbox.note("stopping the workers, since too many nodes are out of reach")
            self._halt(attempt, StopMode.SHORT_GRACE)
        if attempt.cause and attempt.stop_mode is None and not self._awaits_like_failures(attempt):
            self._halt(attempt, StopMode.SHORT_GRACE)
        is_stranded = attempt.busy and attempt.busy <= attempt.stranded
        if attempt.stop_mode == StopMode.SHORT_GRACE and is_stranded:
            self._halt(attempt, StopMode.BREAK_DEADLOCK)
        # Not once a rank has ended: the job is then about to finish or to restart.
        room = self._rules.max_nodes - len(attempt.node_ranks)
        is_undisturbed = attempt.stop_mode is None and not attempt.reports and not attempt.cause
        if is_undisturbed and room and self.roster.ready:
            until = self._wait.before_a_regroup(self._now, len(attempt.node_ranks))
            self._next_tick = until or self._next_tick
            if self._next_tick is None:
                names = [self.roster.members[id].name for id in sorted(self.roster.ready)[:3]]
                self.outbox.note(f"regrouping: {', '.join(names)} joined")
                self._halt(attempt, StopMode.FULL_GRACE)
        if attempt.busy:
            return
        if attempt.may_be_a_preemption and not self._stop_reason:
            attempt.explain_by = attempt.explain_by or self._now + _SIGNAL_LAG
            if self._now < attempt.explain_by:
                self._next_tick = attempt.explain_by
                return
        if not self._begins_a_health_check(attempt):
            self._conclude(attempt, monitor)

    def _awaits_like_failures(self, attempt: Attempt) -> bool:
        """Stopping the others at once would make a fault of all nodes look like one node's."""
        cause = attempt.cause
        if cause is None or not policy.may_drop_at_once(cause) or attempt.others_failed_alike:
            return False
        attempt.compare_by = attempt.compare_by or self._now + _FAILURE_LAG
        is_open = len(attempt.nodes) > 1 and len(attempt.reports) < attempt.world_size
        if is_open and attempt.busy and self._now < attempt.compare_by:
            self._next_tick = attempt.compare_by
        return self._next_tick is not None

    def _begins_a_health_check(self, attempt: Attempt) -> bool:
        member = self.roster.members.get(attempt.blamed or "")
        if not (self._rules.checks_health and member) or attempt.is_checked or self._stop_reason:
            return False
        if member.id not in self.roster.ready:
            return False
        attempt.is_checked = True
        attempt.busy.add(member.id)
        self.roster.ready.discard(member.id)
        self.outbox.send(member.id, protocol.CheckHealth())
        return True

    def _gather(self) -> None:
        roster, rules, wait, now = self.roster, self._rules, self._wait, self._now
        self._departures.dismiss_the_pending()
        if self._is_over or self._departures.hands_over(roster.members.get(self._id)):
            return
        if (held_until := self._ledger.held_until) is not None:
            if now >= held_until and self.has_quorum:
                self._end_the_hold()
            elif now >= held_until:
                self._give_up_waiting()
            return
        wait.note_shortage(now, roster.present < rules.min_nodes or not self.has_quorum)
        if roster.can_start and self.has_quorum and self._is_time_to_start():
            self._ask_the_electors(to_start=True)
            if self.quorum.is_confirmed(now):
                self._start()
                return
        if (rules.max_nodes == 1 and self.has_quorum) or self._is_over:
            return
        gives_up_at = wait.gives_up_at(self._unfit is not None)
        lacks_nodes = gives_up_at is not None or (roster.ready and not roster.can_start)
        if gives_up_at is not None and now >= gives_up_at:
            self._give_up_waiting()
        elif wait.is_time_to_remind(now) and lacks_nodes:
            self.outbox.note(f"waiting: {self._shortfall()}", awaited=self._shortfall())

    def _is_time_to_start(self) -> bool:
        if self._ledger.interrupted is not None:
            work, self._ledger.interrupted = self._ledger.interrupted, None
            made, self._ledger.memory = progress.judge(work, 0, self._ledger.memory)
            cause = FailureReport(FailureKind.NODE_LOST, message="the coordinator was lost")
            self._decide(Outcome(cause, progress=made), self._ledger.next_attempt - 1)
        if self._now < self._not_before:
            self._next_tick = self._not_before
        elif not self._has_started:
            self._next_tick = self._wait.before_the_first_attempt(self._now) or self._next_tick
        return self._next_tick is None and not self._is_over

    def _shortfall(self) -> str:
        if self.has_quorum:
            return self.roster.shortfall(self._ledger.memory.revision > 0)
        known = electors(self.quorum.views)
        away = [x.name for x in known if x.id not in self.roster.voters | self.quorum.dead]
        if self._may_be_a_double:
            away = sorted(set(self._awaited.values()))
        return f"no word from {', '.join(away)}, which may be training on without this node"

    def _give_up_waiting(self) -> None:
        timeout = self._rules.join_timeout
        message = f"too few nodes after --join-timeout ({timeout:g}s): {self._shortfall()}"
        if not self.has_quorum:
            self._departures.give_up(message)
        elif self._unfit and not self.roster.present:
            self._fail_outright(self._unfit)
        else:
            turned_away = f"; not admitted: {self._unfit.message}" if self._unfit else ""
            self._fail_outright(FailureReport(FailureKind.NODE_LOST, message=message + turned_away))

    def _start(self) -> None:
        members = self.roster.take()
        self._ledger.rounds += 1
        self._attempt = attempt = Attempt(self._ledger.next_attempt, self._ledger.rounds, members)
        timeouts = self._rules.timeouts._replace(longest_pause=self._ledger.memory.longest_pause)
        self._monitor = Monitor(self._now, attempt, timeouts, self.outbox)
        self._has_started = True
        self._wait.renew_the_patience()
        budget = self._rules.limits.max_restarts
        self.outbox.announce(
            events.AttemptBegan(
                round=attempt.round,
                attempt=attempt.number,
                restarts=self._ledger.restarts,
                max_restarts=self._ledger.restarts if budget is None else budget,
                auto=budget is None,
                nodes=len(members),
                world_size=attempt.world_size,
                reason=self._restart_reason,
                revision=self._ledger.memory.revision,
            )
        )
        self._have_all_remember(is_decided=False)
        memberships = attempt.memberships(self._ledger.restarts, self._ledger.memory)
        for member, membership in zip(members, memberships):
            self.outbox.send(member.id, protocol.Start(attempt.round, membership))

    def _have_all_remember(self, is_decided: bool) -> None:
        nodes = self.roster.present + self.roster.first_is_out
        counters = self._ledger.counters(self._now, self._id, nodes, is_decided)
        self.outbox.send(None, protocol.Remember(counters))

    def _before_resigning(self) -> None:
        if self.has_trained:
            self._have_all_remember(is_decided=True)

    def _hear(self, attempt: Attempt, monitor: Monitor, member: Member, news: NodeNews) -> None:
        if isinstance(news, protocol.Ready):
            self._offer(member, news)
            self._no_longer_busy(attempt, member)
        elif isinstance(news, protocol.RunShell) and member.first and attempt.stop_mode is None:
            if 0 <= news.node < len(attempt.nodes):
                self.outbox.send(attempt.nodes[news.node], InRound(attempt.round, news))
        elif isinstance(news, protocol.Redo) and attempt.stop_mode is None:
            attempt.redo = news
            self._halt(attempt, StopMode.SHORT_GRACE)
        elif isinstance(news, Divergence):
            attempt.diverged(news, self._ledger.memory)
        elif isinstance(news, FaultPassed):
            self._count_a_passing_fault(attempt)
        elif isinstance(news, CourseTaken):
            memory = self._ledger.memory
            self._ledger.memory = memory._replace(skips=news.applied_to(memory.skips))
        elif isinstance(news, WeightSample):
            if not self._ledger.memory.has_drifted and (text := attempt.drift.add(news)):
                self._ledger.memory = self._ledger.memory._replace(has_drifted=True)
                self.outbox.warn(text)
        else:
            monitor.hear(self._now, member, news)

    def _count_a_passing_fault(self, attempt: Attempt) -> None:
        found = self._ledger.memory.divergence
        text, self._ledger.memory = divergence.after_it_passed(self._ledger.memory)
        if not (found and text):
            return
        member = self.roster.members.get(found.node)
        self.outbox.warn(f"{text}, on {member.name}" if member else text)
        times = self._ledger.memory.passing_faults.count(found.node)
        is_suspect = times >= divergence.FAULTS_OF_A_NODE and found.node in attempt.node_ranks
        if member and is_suspect and self._can_do_without(member):
            text = f"{member.name} has {times} times computed numbers that were not finite"
            node = attempt.node_ranks[member.id]
            attempt.settle(FailureReport(FailureKind.HARDWARE, node=node, message=text))

    def _offer(self, member: Member, ready: protocol.Ready) -> bool:
        """Return whether it has the newest code."""
        wanted = self._ledger.memory.revision
        if ready.revision < wanted:
            self.outbox.send(member.id, protocol.Revise(wanted))
        else:
            self.roster.offer(member, ready)
        return ready.revision == wanted

    def _revise(self, revision: int) -> None:
        ledger = self._ledger
        if revision <= ledger.memory.revision or self._stop_reason:
            return
        ledger.memory, ledger.interrupted = policy.after_a_revision(ledger.memory, revision), None
        self._restart_reason, self._not_before = policy.ASKED_FOR, self._now
        self._wait.begin_again(self._now)
        self._unfit = self._wait.short_since = None
        self.roster.ready.clear()
        upcoming = ledger.next_attempt + (self._attempt is not None)
        self.outbox.announce(events.CodeRevised(revision=revision, attempt=upcoming))
        self.outbox.send(None, protocol.Revise(revision))
        if self._attempt:
            self._attempt.is_revised = True
            self._halt(self._attempt, StopMode.FULL_GRACE)

    def _no_longer_busy(self, attempt: Attempt, member: Member) -> None:
        attempt.busy.discard(member.id)
        if self._monitor:
            self._monitor.has_no_workers(member.id)

    def _leave(self, member: Member, preempted: bool) -> None:
        attempt = self._attempt
        if member in self._departures.pending:
            return
        if self._ledger.memory.hold and self._rules.is_requeued and member.first:
            self._end_the_hold()  # a new allocation would only stand idle
            return
        was_out = member.leaving
        self.roster.mark_leaving(member)
        if (
            attempt
            and attempt.may_be_a_preemption
            and member.id in attempt.node_ranks
            and not was_out
        ):
            attempt.displaced(member)
        if attempt and member.first:  # it must see the attempt to its end
            self._departures.pending.append(member)
        if not (attempt and member.id in attempt.busy):
            if member not in self._departures.pending:
                self._departures.dismiss(member)
            return
        if not member.first:
            self._departures.pending.append(member)
        if not preempted:
            self.outbox.note(f"regrouping: {member.name} leaves")
        elif not self._stop_reason and not attempt.node_gone(
            member, FailureKind.PREEMPTED, "got SIGTERM", TERMINATED
        ):
            return
        if attempt.stop_mode is None:
            self._halt(attempt, StopMode.FULL_GRACE)

    def _remove(self, member: Member, how: str) -> None:
        self.roster.remove(member)
        if member in self._departures.pending:
            self._departures.pending.remove(member)
        attempt = self._attempt
        if attempt and member.id in attempt.busy:
            self._no_longer_busy(attempt, member)
            if not self._stop_reason and attempt.node_gone(member, FailureKind.NODE_LOST, how, 1):
                # With a node gone, no joint save can finish.
                self._halt(attempt, StopMode.SHORT_GRACE)

    def _halt(self, attempt: Attempt, mode: StopMode) -> None:
        if attempt.stop_mode is None or mode.is_quicker_than(attempt.stop_mode):
            attempt.stop_mode, attempt.guess_at = mode, None
            limits, ledger = self._rules.limits, self._ledger
            is_the_last = policy.may_give_up(attempt.cause, limits, ledger.restarts, ledger.memory)
            self.outbox.send(None, protocol.Halt(mode, is_the_last))

    def _conclude(self, attempt: Attempt, monitor: Monitor) -> None:
        monitor.close(self._now)
        self._attempt = self._monitor = None
        self._wait.renew_the_patience()
        self._wait.begin_again(self._now)
        made, memory = progress.judge(
            attempt.work, monitor.watchdog.active_for, self._ledger.memory
        )
        is_stuck_again = (
            bool(attempt.cause and attempt.cause.kind is FailureKind.HANG)
            and made is not progress.Progress.NEW
        )
        self._ledger.memory = memory._replace(
            longest_pause=monitor.watchdog.longest_pause(is_stuck_again)
        )
        member = self.roster.members.get(attempt.blamed or "")
        is_hopeless = attempt.unfit is not None and not self._can_do_without(member)
        outcome = Outcome(
            attempt.cause,
            halted=attempt.stop_mode is not None or attempt.cause is not None,
            redo=attempt.redo is not None,
            refuses_state=attempt.redo is not None and attempt.redo.refuses_state,
            hopeless=is_hopeless,
            progress=made,
            node=self._rules.blamed_node(self.roster, attempt, member) if member else None,
            is_revised=attempt.is_revised,
            divergence=attempt.divergence,
        )
        if attempt.cause:
            reports = attempt.reports.values()
            failure = blame.describe(attempt.cause, attempt.number, reports, attempt.world_size)
            failure.repeats = policy.repeats(attempt.cause, made, self._ledger.memory)
            self.outbox.announce(failure)
        if attempt.unfit and attempt.unfit is not attempt.cause:
            self.outbox.warn(attempt.unfit.message)
        drop = self._decide(outcome, attempt.number)
        self._has_a_past = True
        if member and drop:
            self._unfit = attempt.unfit or self._unfit
            self._departures.drop(member, drop)
        # They may have said so after another node's failure had become the cause.
        for other, report in attempt.unfit_nodes.items():
            if other in self.roster.members and not self._is_over:
                self._turn_away(self.roster.members[other], report)

    def _can_do_without(self, member: Member | None) -> bool:
        return self._rules.can_do_without(self.roster, member, self._has_a_past)

    def _decide(self, outcome: Outcome, number: int) -> str:
        """Carry out what the policy says of that attempt. Return why its blamed node must go."""
        limits, stop_reason = self._rules.limits, self._stop_reason
        decision, self._ledger.memory = policy.decide(
            outcome, limits, self._ledger.restarts, self._ledger.memory, stop_reason
        )
        if isinstance(decision, Finish):
            self._finish(decision)
            return ""
        if isinstance(decision, Wait):
            self._begin_a_hold(decision, number)
            return ""
        self._restart_reason, self._not_before = decision.reason, self._now + decision.wait
        if decision.wait:
            self.outbox.announce(
                events.RestartDelayed(attempt=number, seconds=decision.wait, reason=decision.reason)
            )
        if decision.spends_a_restart:
            self._ledger.restarts += 1
        if not decision.keeps_its_number:
            self._ledger.next_attempt = max(self._ledger.next_attempt, number + 1)
        if decision.wait:
            self._have_all_remember(is_decided=True)
        return decision.drop

    def _finish(self, finish: Finish) -> None:
        self._attempt = self._monitor = None
        self.verdict = Verdict(*finish)
        self.outbox.send(None, self.verdict)

    def _begin_a_hold(self, wait: Wait, attempt: int) -> None:
        ledger, failure = self._ledger, wait.otherwise
        elapsed = self._now - ledger.began
        seconds = min(wait.seconds, (self._rules.time_limit or math.inf) - elapsed)
        hold = Hold(failure.exit_code, failure.reason, elapsed + seconds)
        ledger.memory = ledger.memory._replace(hold=hold)
        ledger.next_attempt = max(ledger.next_attempt, attempt + 1)
        self.outbox.announce(
            events.JobHeld(attempt=attempt, seconds=seconds, reason=failure.reason)
        )
        self._have_all_remember(is_decided=True)

    def _end_the_hold(self) -> None:
        hold = self._ledger.memory.hold
        assert hold
        self._finish(Finish("failed", hold.exit_code, hold.reason))

    def _stop(self, reason: str, mode: StopMode) -> None:
        if self._attempt and not self._stop_reason:
            self.outbox.note(f"stopping: {reason}")
        self._stop_reason = self._stop_reason or reason
        if self._attempt:
            self._halt(self._attempt, mode)
        elif self._ledger.memory.hold:
            self._end_the_hold()
        else:
            self._decide(Outcome(cause=None), self._ledger.next_attempt)

    def _broken(self, member: Member, broken: protocol.NodeBroken) -> None:
        attempt = self._attempt
        is_in_the_attempt = attempt is not None and member.id in attempt.busy
        report = FailureReport(
            FailureKind.EXIT,
            node=attempt.node_ranks[member.id]
            if attempt and is_in_the_attempt
            else member.node_rank,
            message=(f"{member.name}: " if self._rules.max_nodes > 1 else "") + broken.message,
            traceback=broken.traceback,
            exit_code=broken.exit_code,
        )
        if attempt and is_in_the_attempt:
            attempt.is_unfit(member, report)
            if not broken.has_workers:
                self._no_longer_busy(attempt, member)
        elif broken.is_known:
            self.roster.mark_out(member, protocol.Dropped(report.message))
            self._departures.take_its_vote(member)
        else:
            self._turn_away(member, report)

    def _turn_away(self, member: Member, report: FailureReport) -> None:
        if member.leaving or self._ledger.memory.hold:  # it tries again with the next revision
            return
        self._unfit = report
        if self._attempt or self._can_do_without(member):
            self._departures.drop(member, report.message.removeprefix(f"{member.name}: "))
        else:
            self._fail_outright(report)

    def _fail_outright(self, cause: FailureReport) -> None:
        self.outbox.announce(blame.describe(cause, self._ledger.next_attempt, (), 0))
        self._decide(Outcome(cause, hopeless=True), self._ledger.next_attempt)
