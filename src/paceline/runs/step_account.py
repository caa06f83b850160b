"""How much of a run's training was kept, folded from its events."""

from __future__ import annotations

from dataclasses import dataclass, field

from paceline.agent.formats import events
from paceline.agent.formats.events import Event


@dataclass
class StepAccount:
    verified: str | None = None
    """Of the last resume."""
    _trained: dict[int, float] = field(default_factory=dict)
    """The seconds that each attempt spent on steps."""
    _repeated: dict[int, int] = field(default_factory=dict)
    """For each attempt that could tell, the earlier attempts' steps that it did not go on from."""
    _lost: float = 0.0
    _predates_accounts: bool = False

    def add(self, event: Event) -> None:
        if isinstance(event, events.ResumedAt):
            self.verified = event.verified
        if isinstance(event, events.TrainingTime):
            self._trained[event.attempt] = event.seconds
        elif isinstance(event, events.ProgressSample) and event.pace and event.node == 0:
            self._predates_accounts = event.trained is None
            self._trained[event.attempt] = event.trained or 0.0
        elif isinstance(event, events.ResumedAt) and event.repeated is not None:
            attempt = event.attempt
            self._repeated[attempt] = self._repeated.get(attempt, 0) + event.repeated
            self._lost += event.seconds

    def steps_repeated(self) -> int | None:
        """None if no steps were seen, or it is not known where some attempt began."""
        later_attempts = sorted(self._trained)[1:]
        if self._predates_accounts or not any(self._trained.values()):
            return None
        if not all(attempt in self._repeated for attempt in later_attempts):
            return None
        return sum(self._repeated.values())

    def goodput(self, seconds: float) -> float | None:
        """The share of the run's `seconds` that went to steps that were kept."""
        if self.steps_repeated() is None or seconds <= 0:
            return None
        kept = sum(self._trained.values()) - self._lost
        return round(min(max(kept / seconds, 0.0), 1.0), 4)
