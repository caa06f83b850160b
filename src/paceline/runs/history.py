"""A run's story, folded from its events."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.agent.decisions.slow_ranks import SlowRank
from paceline.agent.formats.events import FINAL_STATES
from paceline.agent.formats.records import Event
from paceline.agent.formats.reports import Suspect
from paceline.runs.restart_phases import RestartPhases
from paceline.runs.step_account import StepAccount

_RECENT = 20
_FAILURE_KEYS = ("kind", "rank", "node", "attempt", "message", "traceback", "others")


@dataclass(frozen=True)
class Failure:
    kind: str
    rank: int | None
    node: int | None
    attempt: int
    message: str
    traceback: str = ""
    others: str = ""
    suspects: tuple[Suspect, ...] = ()
    quoted: bool = False
    """The message is the text that the script gave to `sys.exit`."""
    provisional: bool = False
    """A node that had lost the coordinator gave it."""
    repeats: bool = False
    """It is like the failure before it, and there was no progress between them."""

    @classmethod
    def of(cls, event: Event) -> Failure:
        # The first release stored no such field.
        quoted = event.get("quoted", not event["message"].startswith("exited with"))
        fields = {name: event[name] for name in _FAILURE_KEYS}
        fields["suspects"] = tuple(Suspect(**suspect) for suspect in event.get("suspects", ()))
        fields |= {name: bool(event.get(name)) for name in ("provisional", "repeats")}
        return cls(**fields, quoted=bool(quoted))

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FAILURE_KEYS}
        return {**fields, "suspects": [suspect._asdict() for suspect in self.suspects]}


def awaited_by(note: Event) -> str:
    """What a `note` event says that the run waits for, if anything."""
    if "awaited" in note:
        return str(note["awaited"])
    found = re.match("waiting(:| for) (.*)", note["text"])  # as the first release stored it
    return found[2] if found else ""


def rate_since(before: Event | None, pace: Event) -> float | None:
    """Steps a second between two readings of one node's pace, or from its first step."""
    steps, since = (before["steps"], before["last"]) if before else (1, pace["first"])
    if pace["steps"] <= steps or pace["last"] <= since:
        return None
    return float((pace["steps"] - steps) / (pace["last"] - since))


class Hold(NamedTuple):
    """The job has failed, and waits for `paceline restart`."""

    attempt: int
    until: float


@dataclass
class History:
    state: str = "pending"
    exit_code: int | None = None
    reason: str = ""
    attempts: int = 0
    restarts: int = 0
    nodes: int | None = None
    world_size: int | None = None
    ended: float | None = None
    failures: list[Failure] = field(default_factory=list)
    start: Event | None = None
    """The last `workers` event: how they were started."""
    workers: dict[int, int] = field(default_factory=dict)
    """The last attempt's pids, by rank."""
    first_ranks: set[int] = field(default_factory=set)
    """Of each node whose workers have started."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """None: not finite."""
    waiting: str = ""
    """Why the platform holds the job or a node back."""
    out_of_touch: str = ""
    """Why the platform did not answer when it was last asked."""
    last_heard: float | None = None
    hardware: str = ""
    steps: int | None = None
    """Of this attempt."""
    steps_per_second: float | None = None
    """Lately; once the run is over, in its last attempt less the warm-up."""
    idle: float = 0.0
    """From the last step to the last word of the workers."""
    slow: SlowRank | None = None
    stall: Event | None = None
    """The last warning of a hang, unless a step or a failure has followed it."""
    awaited: str = ""
    """What keeps the agents from the next attempt."""
    account: StepAccount = field(default_factory=StepAccount)
    phases: RestartPhases = field(default_factory=RestartPhases)
    hold: Hold | None = None
    revision: int = 0
    """How often the user has asked for a restart."""
    running_revision: int = 0
    """That of the last attempt."""
    _lost: str = ""
    _lost_files: str = ""
    _is_saved: bool = False
    _next_attempt: int = 0
    """A hold after an earlier attempt than this is over."""
    _pace: Event | None = None
    _left: Event | None = None

    @property
    def over(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def lost(self) -> str:
        """The state that could not be kept as the run ended. One node's whole copy is enough."""
        return ("" if self._is_saved else self._lost) or self._lost_files

    def add(self, event: Event) -> None:
        """Events of different nodes may come in any order."""
        kind = event["type"]
        self.last_heard = max(event["time"], self.last_heard or 0)
        self.account.add(event)
        self.phases.add(event)
        if kind in ("left", "verdict"):
            self._lost = str(event.get("lost") or self._lost)
            self._lost_files = str(event.get("lost_files") or self._lost_files)
            self._is_saved = self._is_saved or bool(event.get("has_saved_all"))
        if kind == "attempt" and event["attempt"] + 1 >= self.attempts:
            self.running_revision = event.get("revision", 0)
            self._go_on_with(event["attempt"])
            self.attempts = event["attempt"] + 1
            self.steps = self.steps_per_second = self.slow = self.stall = self._pace = None
            self.awaited, self.idle = "", 0.0
            self.restarts = event["restarts"]
            self.nodes, self.world_size = event["nodes"], event["world_size"]
        elif kind == "workers":
            if self.start is None or event["attempt"] > self.start["attempt"]:
                self.workers, self.first_ranks = {}, set()
            if self.start is None or event["attempt"] >= self.start["attempt"]:
                self.start = event
                self.first_ranks.update(event["ranks"][:1])
                self.workers.update(zip(event["ranks"], event["pids"], strict=True))
        elif kind == "failure":
            self._add_failure(Failure.of(event))
        elif kind == "delay":
            self.awaited = f"the next attempt, for {event['seconds']:g}s, since {event['reason']}"
        elif kind == "hold" and event["attempt"] >= self._next_attempt and not self.over:
            self.hold = Hold(event["attempt"], event["time"] + event["seconds"])
            self.state, self.awaited = "held", ""
        elif kind == "revised" and event["revision"] > self.revision:
            self.revision = event["revision"]
            self._go_on_with(event["attempt"])
            if self.running_revision < self.revision:
                self.awaited = "the next attempt"
        elif kind == "node":
            self.hardware = self.hardware or event["hardware"]
        elif kind == "note" and (awaited := awaited_by(event)):
            self.awaited = awaited
        elif kind == "progress" and event["pace"] and event["attempt"] + 1 == self.attempts:
            self._note_pace(event)
        elif kind == "slow" and event["attempt"] + 1 == self.attempts:
            self.slow = None if event["rank"] is None else SlowRank(event["rank"], event["share"])
        elif kind == "stacks" and event["stall"]:
            self.stall = event
        elif kind == "metrics":
            self.metrics.update(event["values"])
        elif kind == "platform" and not self.over:
            self.waiting = event["text"]
            if not self.hold and (event["state"] == "pending" or self.attempts):
                self.state = event["state"]
        elif kind == "contact":
            self.out_of_touch = event["problem"]
        elif kind == "left":
            self._left = event
        elif kind == "verdict" and not self.over:
            self._end(event)
        if self._lost_files and self.state == "succeeded":
            self.state, self.exit_code = "failed", 1

    def close(self) -> Failure | None:
        """Nothing of the run is left here. Return the failure, if no agent said how it ended."""
        if self.over:
            return None
        if self._left:
            self._end(self._left)
            return None
        message = "the agent ended without a result: it was killed, or could not write its log"
        failure = Failure("node-lost", None, 0, max(self.attempts - 1, 0), message)
        self.failures.append(failure)
        self.state, self.exit_code, self.ended, self.hold = "failed", 1, self.last_heard, None
        return failure

    def _go_on_with(self, attempt: int) -> None:
        self._next_attempt = max(self._next_attempt, attempt)
        if not self.over and (self.hold is None or self.hold.attempt < attempt):
            self.state, self.hold = "running", None

    def _add_failure(self, failure: Failure) -> None:
        """An attempt has one cause, and the coordinator's stands over a node's own."""
        others = [x for x in self.failures[-_RECENT:] if x.attempt == failure.attempt]
        if failure.provisional and others:
            return
        for other in others:
            if other.provisional and (failure.kind == "node-lost" and failure.node is not None):
                self.failures.remove(other)
        self.failures.append(failure)
        if failure.attempt + 1 >= self.attempts:
            self.stall = None
            self.awaited = self.awaited or "the next attempt"

    def _note_pace(self, event: Event) -> None:
        """All nodes take the same steps, so we listen to the lowest."""
        before, pace = self._pace, event["pace"]
        if before and before["node"] < event["node"]:
            return
        self.steps, self.idle, self._pace = pace["steps"], event["time"] - pace["last"], event
        if self.stall and pace["last"] > self.stall["time"]:
            self.stall = None
        is_comparable = before and before["node"] == event["node"]
        lately = rate_since(before["pace"], pace) if before and is_comparable else None
        self.steps_per_second = lately or self.steps_per_second or pace["steady"]

    def _end(self, event: Event) -> None:
        self.steps_per_second = self._pace["pace"]["steady"] if self._pace else None
        self.state, self.exit_code = event["state"], event["exit_code"]
        self.reason, self.ended, self.hold = event["reason"], event["time"], None

    def summary(self) -> dict[str, Any]:
        names = ("state", "exit_code", "reason", "attempts", "restarts", "nodes", "world_size")
        summary = {name: getattr(self, name) for name in (*names, "ended")}
        return summary if self.over else {**summary, "reason": self.out_of_touch or self.waiting}
