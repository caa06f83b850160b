"""What each restart spent its time on, folded from a run's events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.agent.formats import events
from paceline.agent.formats.events import Event

PHASES = {
    "stopping": "stopping",
    "starting": "starting",
    "set_up": "set-up",
    "restore": "restore",
    "first_step": "first step",
}
"""In their order, each with its name in words."""


class RestartTimes(NamedTuple):
    attempt: int
    """The one that it began."""
    seconds: dict[str, float]
    """By phase. One that has not ended, or could not be seen, is missing."""

    def to_json(self) -> dict[str, Any]:
        return {"attempt": self.attempt, **{name: self.seconds.get(name) for name in PHASES}}


@dataclass
class RestartPhases:
    _by_attempt: dict[int, dict[int, dict[str, float]]] = field(default_factory=dict)
    """Then by node."""

    def add(self, event: Event) -> None:
        if isinstance(event, events.PhaseTimes):
            by_node = self._by_attempt.setdefault(event.attempt, {})
            by_node.setdefault(event.node, {}).update(event.seconds)

    def all(self) -> list[RestartTimes]:
        return [self._of(attempt) for attempt in sorted(self._by_attempt)]

    def last(self) -> RestartTimes | None:
        return self._of(max(self._by_attempt)) if self._by_attempt else None

    def _of(self, attempt: int) -> RestartTimes:
        """As one node saw it, so that the phases add up: the first of those that saw the most."""
        by_node = self._by_attempt[attempt]
        seen = max((by_node[node] for node in sorted(by_node)), key=len)
        return RestartTimes(attempt, {name: seen[name] for name in PHASES if name in seen})
