"""A run's story, folded from its events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from paceline.agent.records import Event

FINAL_STATES = ("succeeded", "failed", "stopped")


@dataclass(frozen=True)
class Failure:
    kind: str
    rank: int | None
    node: int | None
    attempt: int
    message: str
    traceback: str = ""
    others: str = ""

    @classmethod
    def of(cls, event: Event) -> Failure:
        return cls(**{name: event[name] for name in cls.__dataclass_fields__})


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
    last_heard: float | None = None

    @property
    def over(self) -> bool:
        return self.state in FINAL_STATES

    def add(self, event: Event) -> None:
        kind = event["type"]
        self.last_heard = event["time"]
        if kind == "attempt":
            self.state = "running"
            self.attempts = event["attempt"] + 1
            self.restarts = event["restarts"]
            self.nodes, self.world_size = event["nodes"], event["world_size"]
        elif kind == "workers":
            self.start = event
        elif kind == "failure":
            self.failures.append(Failure.of(event))
        elif kind == "verdict":
            self.state, self.exit_code = event["state"], event["exit_code"]
            self.reason, self.ended = event["reason"], event["time"]

    def vanish(self) -> Failure:
        """Nothing of the run is left, and it gave no verdict."""
        message = "the agent ended with no verdict: it was killed, or could not write its log"
        failure = Failure("node-lost", None, 0, max(self.attempts - 1, 0), message)
        self.failures.append(failure)
        self.state, self.exit_code, self.ended = "failed", 1, self.last_heard
        return failure

    def summary(self) -> dict[str, Any]:
        names = ("state", "exit_code", "reason", "attempts", "restarts", "nodes", "world_size")
        return {name: getattr(self, name) for name in (*names, "ended")}
