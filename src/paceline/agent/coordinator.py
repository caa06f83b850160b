"""The job's decisions: who takes part, when to start, restart and end, and whom to blame.

Pure: messages and the time come in, messages go out. `server.py` owns the sockets.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from . import blame
from .blame import Report
from .wire import Message

STOPPED_EXIT_CODE = 143

# How the workers of an attempt are ended.
GENTLY, PROMPTLY, AT_ONCE = "gently", "promptly", "at-once"


class Rules(NamedTuple):
    nodes: int
    max_restarts: int
    time_limit: float | None


class Send(NamedTuple):
    to: str | None
    """A member's id; None for every member."""
    message: Message


class Member:
    def __init__(self, id: str, procs: int, address: str) -> None:
        self.id = id
        self.procs = procs
        self.address = address
        self.port: int | None = None
        """A free port. Set while the node has no workers and is ready for new ones."""


class Attempt:
    def __init__(self, round: int, members: list[Member]) -> None:
        self.round = round
        self.world_size = sum(member.procs for member in members)
        self.node_ranks = {member.id: rank for rank, member in enumerate(members)}
        self.busy = set(self.node_ranks)
        self.reports: dict[int | None, Report] = {}
        self.rendezvous = blame.Rendezvous()
        self.cause: Report | None = None
        self.guessed = False
        self.guess_at: float | None = None
        self.halting = False
        self.redo = False


class Coordinator:
    def __init__(self, rules: Rules, now: float) -> None:
        self.outbox: list[Send] = []
        self.verdict: Message | None = None
        self._rules = rules
        self._members: dict[str, Member] = {}
        self._attempt: Attempt | None = None
        self._next_attempt = 0
        self._rounds = 0
        """Counts every start of workers. An attempt that is redone cold keeps its number."""
        self._restarts = 0
        self._stop_reason: str | None = None
        self._end_at = None if rules.time_limit is None else now + rules.time_limit

    @property
    def deadline(self) -> float | None:
        """When `tick` is next due."""
        times = [self._end_at, self._attempt.guess_at if self._attempt else None]
        return None if self.verdict else min((t for t in times if t is not None), default=None)

    def join(self, member: Member) -> None:
        self._members[member.id] = member

    def receive(self, now: float, sender: str, message: Message) -> None:
        if self.verdict:
            return
        attempt, kind = self._attempt, message["type"]
        if kind == "stop":
            self._stop(message["reason"], AT_ONCE if message["at_once"] else GENTLY)
        elif kind == "broken":
            self._broken(message["message"], message["traceback"], message["exit_code"])
        elif kind == "ready":
            self._members[sender].port = message["port"]
            if attempt:
                attempt.busy.discard(sender)
        elif attempt and sender in attempt.busy and message["round"] == attempt.round:
            self._hear(now, attempt, sender, message)
        self.tick(now)

    def tick(self, now: float) -> None:
        if self._end_at is not None and now >= self._end_at and not self.verdict:
            self._end_at = None
            self._stop("the time limit (--time) was reached", GENTLY)
        if attempt := self._attempt:
            self._judge(now, attempt)
            if not attempt.busy:
                self._attempt = None
                self._conclude(attempt)
        if not self._attempt and not self.verdict:
            self._start_if_ready()

    def _start_if_ready(self) -> None:
        members = [member for member in self._members.values() if member.port is not None]
        if len(members) < self._rules.nodes:
            return
        self._rounds += 1
        self._attempt = attempt = Attempt(self._rounds, members)
        shared = {
            "round": attempt.round,
            "attempt": self._next_attempt,
            "restarts": self._restarts,
            "nodes": len(members),
            "world_size": attempt.world_size,
        }
        self._announce("attempt", **shared, max_restarts=self._rules.max_restarts)
        start = {"type": "start", **shared, "address": members[0].address, "port": members[0].port}
        first_rank = 0
        for node_rank, member in enumerate(members):
            place = {"node_rank": node_rank, "first_rank": first_rank}
            self.outbox.append(Send(member.id, {**start, **place}))
            first_rank += member.procs
            member.port = None

    def _hear(self, now: float, attempt: Attempt, sender: str, message: Message) -> None:
        if message["type"] == "redo" and not attempt.halting:
            attempt.redo = True
            self._halt(attempt, PROMPTLY)
        elif message["type"] == "rendezvous":
            attempt.rendezvous.note(message["rank"], message["met"])
        elif message["type"] == "report":
            report = Report(**{**message["report"], "node": attempt.node_ranks[sender]})
            attempt.reports[report.rank] = report
            if report.kind != blame.DONE and attempt.guess_at is None and not attempt.halting:
                attempt.guess_at = now + blame.PATIENCE

    def _judge(self, now: float, attempt: Attempt) -> None:
        if attempt.halting and not attempt.guessed:
            return
        reports = list(attempt.reports.values())
        if cause := blame.conclusive(reports) or attempt.rendezvous.deserter(reports):
            attempt.cause, attempt.guessed = cause, False
        elif attempt.guess_at is not None and (
            now >= attempt.guess_at or len(reports) >= attempt.world_size or not attempt.busy
        ):
            attempt.cause, attempt.guessed = blame.best_guess(reports, attempt.world_size), True
        if attempt.cause and not attempt.halting:
            self._halt(attempt, PROMPTLY)

    def _halt(self, attempt: Attempt, manner: str) -> None:
        attempt.halting = True
        attempt.guess_at = None
        self.outbox.append(Send(None, {"type": "halt", "round": attempt.round, "manner": manner}))

    def _conclude(self, attempt: Attempt) -> None:
        cause = attempt.cause
        if cause:
            fields = blame.describe(cause, attempt.reports.values(), attempt.world_size)
            self._announce("failure", attempt=self._next_attempt, **fields)
        if cause and self._restarts >= self._rules.max_restarts:
            self._finish("failed", cause.exit_code, self._why_no_restart())
        elif self._stop_reason:
            self._finish("stopped", STOPPED_EXIT_CODE, self._stop_reason)
        elif cause:
            self._restarts += 1
            self._next_attempt += 1
        elif not attempt.redo:
            self._finish("succeeded", 0, "")

    def _why_no_restart(self) -> str:
        if self._rules.max_restarts:
            return f"no restart is left of --max-restarts {self._rules.max_restarts}"
        return ""

    def _stop(self, reason: str, manner: str) -> None:
        if self._attempt and not self._stop_reason:
            self._announce("note", level="info", text=f"stopping: {reason}")
        self._stop_reason = self._stop_reason or reason
        if not self._attempt:
            self._finish("stopped", STOPPED_EXIT_CODE, self._stop_reason)
        elif manner == AT_ONCE or not self._attempt.halting:
            self._halt(self._attempt, manner)

    def _broken(self, message: str, traceback: str, exit_code: int) -> None:
        """A node cannot run workers at all, so a restart would not help."""
        cause = Report(None, None, "exit", message, traceback, exit_code)
        self._announce("failure", attempt=self._next_attempt, **blame.describe(cause, (), 0))
        self._finish("failed", exit_code, "")

    def _finish(self, state: str, exit_code: int, reason: str) -> None:
        self._attempt = None
        self.verdict = {"state": state, "exit_code": exit_code, "reason": reason}
        self.outbox.append(Send(None, {"type": "verdict", **self.verdict}))

    def _announce(self, type: str, **fields: Any) -> None:
        self.outbox.append(Send(None, {"type": "event", "event": {"type": type, **fields}}))
