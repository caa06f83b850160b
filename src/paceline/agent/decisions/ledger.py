"""What a coordinator counts and remembers of the job, and inherits from the one before. Pure."""

from __future__ import annotations

from ..formats.memory import AttemptProgress, RestartHistory
from ..formats.protocol import JobCounters


class Ledger:
    def __init__(self, now: float) -> None:
        self.began = now
        self.next_attempt = self.rounds = self.restarts = 0
        self.memory = RestartHistory()
        self.interrupted: AttemptProgress | None = None
        """Of an attempt that ended with its coordinator."""

    @property
    def held_until(self) -> float | None:
        return self.began + self.memory.hold.until if self.memory.hold else None

    def inherit(self, now: float, counters: JobCounters) -> bool:
        """From a node that has known another coordinator. Return whether it knew best so far."""
        is_ahead = (counters.round, counters.attempt + 1) > (self.rounds, self.next_attempt)
        knows_best = is_ahead or (counters.round == self.rounds and counters.is_decided)
        if knows_best:
            if counters.memory.revision >= self.memory.revision:
                self.memory = counters.memory
            self.interrupted = None if counters.is_decided else AttemptProgress()
        self.skip_past(counters)
        self.restarts = max(self.restarts, counters.restarts)
        self.began = min(self.began, now - counters.elapsed)
        return knows_best

    def skip_past(self, counters: JobCounters) -> None:
        """No number that another coordinator has used may be used again."""
        self.next_attempt = max(self.next_attempt, counters.attempt + 1)
        self.rounds = max(self.rounds, counters.round)

    def counters(self, now: float, coordinator: str, nodes: int, is_decided: bool) -> JobCounters:
        """`is_decided`: the policy has judged the last attempt, and no other is under way."""
        return JobCounters(
            coordinator=coordinator,
            attempt=self.next_attempt - 1 if is_decided else self.next_attempt,
            round=self.rounds,
            restarts=self.restarts,
            elapsed=now - self.began,
            nodes=nodes,
            is_decided=is_decided,
            memory=self.memory,
        )
