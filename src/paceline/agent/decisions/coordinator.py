"""The job's decisions: who takes part, when to start, regroup, restart and end.

Pure: messages and the time come in, messages go out. `server.py` owns the sockets.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..system.connection import Message
from . import blame, hangs, slow_ranks
from .attempt import FREE_KINDS, Attempt
from .blame import TERMINATED, Report
from .hangs import RankSnapshot, StackRequest, Watchdog
from .roster import Member, Roster

# How the workers of an attempt are ended, from the slowest way to the quickest.
# FORCIBLY is PROMPTLY, once those that are left of the whole job only wait for each other.
MANNERS = FULL_GRACE, SHORT_GRACE, BREAK_DEADLOCK, KILL = (
    "gently",
    "promptly",
    "forcibly",
    "at-once",
)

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


class JobCounters(NamedTuple):
    """What a node knows of the job so far. A coordinator that was started again goes on from it."""

    coordinator: str = ""
    attempt: int = -1
    round: int = 0
    restarts: int = 0
    elapsed: float = 0.0


class Send(NamedTuple):
    to: str | None
    """A member's id; None for every member."""
    message: Message


class Coordinator:
    def __init__(self, id: str, rules: Rules, now: float) -> None:
        self.outbox: list[Send] = []
        self.verdict: Message | None = None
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
            times += [
                attempt.guess_at,
                self._stack_request.deadline if self._stack_request else None,
            ]
            times += [self._watchdog.deadline] * (attempt.stop_mode is None)
        elif rules.max_nodes > 1:
            times.append(self._waiting_since + self._reminder)
            if self._short_since is not None:
                times.append(self._short_since + rules.join_timeout)
        return None if self.verdict else min((t for t in times if t is not None), default=None)

    def join(self, now: float, member: Member, past: JobCounters) -> None:
        self._now = self._last_join = now
        if holder := self.roster.holder(member.node_rank):
            reason = f"another agent has taken node rank {member.node_rank}"
            self.outbox.append(Send(holder.id, {"type": "refused", "reason": reason}))
            self._remove(holder, "was replaced by another agent")
        self.roster.add(member)
        if past.coordinator not in ("", self._id):
            self._next_attempt = max(self._next_attempt, past.attempt + 1)
            self._rounds = max(self._rounds, past.round)
            self._restarts = max(self._restarts, past.restarts)
            self._began = min(self._began, now - past.elapsed)
        if self.verdict:
            self.outbox.append(Send(member.id, self.verdict))
        elif self._attempt and self.roster.present > self._rules.max_nodes:
            self._note(f"{member.name} stands by, since the job has all its nodes")
        self.tick(now)

    def lose(self, now: float, id: str, how: str) -> None:
        self._now = now
        if id in self.roster.members:
            self._remove(self.roster.members[id], how)
            self.tick(now)

    def receive(self, now: float, sender: str, message: Message) -> None:
        self._now = now
        member, attempt, kind = self.roster.members.get(sender), self._attempt, message["type"]
        if self.verdict or member is None:
            return
        if kind == "stop":
            self._stop(message["reason"], KILL if message["at_once"] else FULL_GRACE)
        elif kind == "leave":
            self._leave(member, message["preempted"])
        elif kind == "broken":
            self._broken(member, message)
        elif kind == "stacks":
            self._ask_for_stacks(hangs.USER)
        elif attempt and sender in attempt.busy:
            if message["round"] == attempt.round:
                self._hear(attempt, member, message)
        elif kind == "ready":
            self.roster.offer(member, message["port"], message["ports"])
        self.tick(now)

    def tick(self, now: float) -> None:
        self._now, self._hold_until = now, None
        limit = self._rules.time_limit
        if self.verdict:
            return
        if limit is not None and now >= self._began + limit and not self._stop_reason:
            self._stop("the time limit (--time) was reached", FULL_GRACE)
        if self._attempt:
            self._supervise(self._attempt)
        if not self._attempt and not self.verdict:
            self._gather()

    def _supervise(self, attempt: Attempt) -> None:
        attempt.guess_if_due(self._now)
        if attempt.stop_mode is None and (purpose := self._watchdog.due(self._now)):
            self._ask_for_stacks(purpose)
        stack_request = self._stack_request
        if stack_request and (not stack_request.unanswered or self._now >= stack_request.deadline):
            self._close_stack_request(attempt, stack_request)
        if attempt.cause and attempt.stop_mode is None:
            self._halt(attempt, SHORT_GRACE)
        if attempt.stop_mode == SHORT_GRACE and attempt.busy and attempt.busy <= attempt.stranded:
            self._halt(attempt, BREAK_DEADLOCK)
        # Not once a rank has ended: the job is then about to finish or to restart.
        room = self._rules.max_nodes - len(attempt.node_ranks)
        if attempt.stop_mode is None and room and self.roster.ready and not attempt.reports:
            warming = self.roster.present - len(attempt.node_ranks) - len(self.roster.ready)
            if not self._hold(len(self.roster.ready) < room and warming > 0, _LATER_PATIENCE):
                names = [self.roster.members[id].name for id in sorted(self.roster.ready)[:3]]
                self._note(f"regrouping: {', '.join(names)} joined")
                self._halt(attempt, FULL_GRACE)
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
            self.outbox.append(Send(self._leavers.pop().id, {"type": "dismissed"}))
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
            self._fail_outright(Report(None, None, "node-lost", message))
        elif now >= self._waiting_since + self._reminder:
            self._reminder = now - self._waiting_since + min(self._reminder * 2, _LONGEST_REMINDER)
            if not roster.can_start and (self._short_since is not None or roster.ready):
                self._note(f"waiting: {roster.shortfall()}")

    def _start(self) -> None:
        members = self.roster.take()
        self._rounds += 1
        self._attempt = attempt = Attempt(self._next_attempt, self._rounds, members)
        self._watchdog = Watchdog(self._now, self._rules.hang_timeout)
        self._has_started, self._could_start_at = True, None
        shared = {
            "round": attempt.round,
            "attempt": attempt.number,
            "restarts": self._restarts,
            "nodes": len(members),
            "world_size": attempt.world_size,
        }
        self._announce("attempt", **shared, max_restarts=self._rules.max_restarts)
        start = {
            "type": "start",
            **shared,
            "port": members[0].port,
            "elapsed": self._now - self._began,
        }
        # A node that reached us over loopback must still use an address that the others can reach.
        public = next((member.via for member in members if member.remote), members[0].via)
        for node_rank, member in enumerate(members):
            place = {"node_rank": node_rank, "first_rank": attempt.ranks[member.id].start}
            address = member.via if member.remote else public
            peers = [
                {"address": m.address if m.remote else address, "procs": m.procs, "ports": m.ports}
                for m in (members if member.ports else ())
            ]
            network = {"address": address, "peers": peers}
            self.outbox.append(Send(member.id, {**start, **place, **network}))

    def _hear(self, attempt: Attempt, member: Member, message: Message) -> None:
        kind, node = message["type"], attempt.node_ranks[member.id]
        if kind == "ready":
            self.roster.offer(member, message["port"], message["ports"])
            self._no_longer_busy(attempt, member)
        elif kind == "progress":
            self._watchdog.progress(self._now)
        elif kind == "phases":
            self._judge_lateness(attempt, member, message["ranks"])
        elif kind == "report":
            attempt.report(self._now, Report(**{**message["report"], "node": node}))
        elif kind == "stranded" and message["stranded"]:
            attempt.stranded.add(member.id)
        elif kind == "stranded":
            attempt.stranded.discard(member.id)
        elif kind == "rendezvous":
            attempt.rendezvous(message["rank"], message["met"])
        elif kind == "shell" and member.first and attempt.stop_mode is None:
            order = {"type": "shell", "round": attempt.round, "command": message["command"]}
            self.outbox += [Send(id, order) for id in attempt.nodes[message["node"] :][:1]]
        elif kind == "redo" and attempt.stop_mode is None:
            attempt.redo = True
            self._halt(attempt, SHORT_GRACE)
        elif (
            kind == "sightings"
            and self._stack_request
            and message["inquiry"] == self._stack_request.number
        ):
            self._stack_request.snapshots += [
                RankSnapshot(**seen, node=node) for seen in message["ranks"]
            ]
            if message["last"]:
                self._stack_request.unanswered.discard(member.id)

    def _judge_lateness(self, attempt: Attempt, member: Member, rows: list[list[int]]) -> None:
        for rank, *counts in filter(None, rows):
            if rank in attempt.ranks[member.id]:
                attempt.lateness.add(rank, counts)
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

    def _ask_for_stacks(self, purpose: str) -> None:
        if self._stack_request:
            self._stack_request.purposes.add(purpose)
        elif self._attempt:
            self._serial += 1
            self._stack_request = StackRequest(self._serial, self._now, purpose, self._attempt.busy)
            self.outbox.append(Send(None, {"type": "inquire", "inquiry": self._serial}))
        else:
            self._announce("stacks", groups=[], stall=None, silent_nodes=[])

    def _close_stack_request(self, attempt: Attempt, stack_request: StackRequest) -> None:
        self._stack_request = None
        snapshots = sorted(stack_request.snapshots, key=lambda snapshot: snapshot.rank)
        silence = self._watchdog.silence(self._now)
        cause = hangs.culprit(snapshots, list(attempt.reports.values()), silence)
        if stack_request.purposes - {hangs.HANG}:
            self._announce(
                "stacks",
                groups=hangs.grouped(snapshots),
                stall=cause.message if hangs.STALL in stack_request.purposes else None,
                silent_nodes=sorted(attempt.node_ranks[id] for id in stack_request.unanswered),
            )
        # A node that does not answer is about to be lost, which is no fault of the script's.
        timeout = self._rules.hang_timeout or 0
        if attempt.all_done:  # TensorFlow alone can take seconds to exit
            timeout = max(timeout, hangs.TIME_TO_EXIT)
        if (
            hangs.HANG in stack_request.purposes
            and not stack_request.unanswered
            and silence >= timeout
        ):
            attempt.settle(cause)

    def _leave(self, member: Member, preempted: bool) -> None:
        if member.leaving:
            return
        self.roster.mark_leaving(member)
        attempt = self._attempt
        if attempt and attempt.may_be_a_preemption and member.id in attempt.node_ranks:
            attempt.displaced(member)
        if not (attempt and member.id in attempt.busy):
            self.outbox.append(Send(member.id, {"type": "dismissed"}))
            return
        self._leavers.append(member)
        if not preempted:
            self._note(f"regrouping: {member.name} leaves")
        elif not self._stop_reason and not attempt.node_gone(
            member, "preempted", "got SIGTERM", TERMINATED
        ):
            return
        if attempt.stop_mode is None:
            self._halt(attempt, FULL_GRACE)

    def _remove(self, member: Member, how: str) -> None:
        self.roster.remove(member)
        if member in self._leavers:
            self._leavers.remove(member)
        attempt = self._attempt
        if attempt and member.id in attempt.busy:
            self._no_longer_busy(attempt, member)
            if not self._stop_reason and attempt.node_gone(member, "node-lost", how, 1):
                self._halt(attempt, SHORT_GRACE)  # with a node gone, no joint save can finish

    def _halt(self, attempt: Attempt, stop_mode: str) -> None:
        if attempt.stop_mode is None or MANNERS.index(stop_mode) > MANNERS.index(attempt.stop_mode):
            attempt.stop_mode, attempt.guess_at = stop_mode, None
            self.outbox.append(Send(None, {"type": "halt", "manner": stop_mode}))

    def _conclude(self, attempt: Attempt) -> None:
        if self._stack_request:
            self._close_stack_request(attempt, self._stack_request)
        self._attempt = self._could_start_at = None
        self._waiting_since, self._reminder = self._now, _FIRST_REMINDER
        cause = attempt.cause
        if cause:
            fields = blame.describe(cause, attempt.reports.values(), attempt.world_size)
            self._announce("failure", attempt=attempt.number, **fields)
        own_fault = cause is not None and cause.kind not in FREE_KINDS
        budget = self._rules.max_restarts
        if cause and own_fault and self._restarts >= budget:
            spent = f"no restart is left of --max-restarts {budget}"
            self._finish("failed", cause.exit_code, spent if budget else "")
        elif self._stop_reason:
            self._finish("stopped", TERMINATED, self._stop_reason)
        elif attempt.stop_mode is None:
            self._finish("succeeded", 0, "")
        elif cause or not attempt.redo:
            self._restarts += own_fault
            self._next_attempt = max(self._next_attempt, attempt.number + 1)

    def _stop(self, reason: str, stop_mode: str) -> None:
        if self._attempt and not self._stop_reason:
            self._note(f"stopping: {reason}")
        self._stop_reason = self._stop_reason or reason
        if self._attempt:
            self._halt(self._attempt, stop_mode)
        else:
            self._finish("stopped", TERMINATED, self._stop_reason)

    def _broken(self, member: Member, message: Message) -> None:
        """A node cannot run workers at all, so a restart would not help."""
        text = (f"{member.name}: " if self._rules.max_nodes > 1 else "") + message["message"]
        attempt = self._attempt
        if attempt and member.id not in attempt.node_ranks:  # a newcomer must not end the job
            self._note(f"not admitted: {text}")
            self.roster.mark_leaving(member)
            self.outbox.append(Send(member.id, {"type": "refused", "reason": text}))
        else:
            details = (message["traceback"], message["exit_code"])
            self._fail_outright(Report(None, member.node_rank, "exit", text, *details))

    def _fail_outright(self, cause: Report) -> None:
        self._announce("failure", attempt=self._next_attempt, **blame.describe(cause, (), 0))
        self._finish("failed", cause.exit_code, "")

    def _finish(self, state: str, exit_code: int, reason: str) -> None:
        self._attempt = self._stack_request = None
        self.verdict = {"type": "verdict", "state": state, "exit_code": exit_code, "reason": reason}
        self.outbox.append(Send(None, self.verdict))

    def _note(self, text: str) -> None:
        self._announce("note", level="info", text=text)

    def _announce(self, type: str, **fields: Any) -> None:
        """Every node logs the event. Readers know the copies by their key."""
        self._serial += 1
        event = {"type": type, "key": f"{self._id}.{self._serial}", **fields}
        self.outbox.append(Send(None, {"type": "event", "event": event}))
