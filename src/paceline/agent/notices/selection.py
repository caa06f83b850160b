"""Which events are worth a notice, and what each says. Pure."""

from __future__ import annotations

import math
from typing import Any

from ..formats import events

Notice = dict[str, Any]
"""As `--on-event` gets it."""

_FREE = 4
_FIRST_PAUSE, _QUIET = 300.0, 900.0
_LONGEST_CAUSE = 500


class _Throttle:
    """Lets a few through, and then one after each pause, which doubles. A quiet time renews it."""

    def __init__(self) -> None:
        self._held_back = self._sent = 0
        self._seen_at = self._sent_at = -math.inf

    def admit(self, now: float) -> int | None:
        """None if it is held back, or else how many have been."""
        self._sent = 0 if now - self._seen_at > _QUIET else self._sent
        self._seen_at = now
        if self._sent >= _FREE and now - self._sent_at < _FIRST_PAUSE * 2 ** (self._sent - _FREE):
            self._held_back += 1
            return None
        self._sent, self._sent_at = self._sent + 1, now
        count, self._held_back = self._held_back, 0
        return count


class NoticeWriter:
    """Every node follows the events, since any may have to tell of the next."""

    def __init__(self, run: str, name: str) -> None:
        self.step: int | None = None
        """The last that is known."""
        self._run, self._name = run, name
        self._attempt: int | None = None
        self._failure: events.Failure | None = None
        self._failures, self._warnings = _Throttle(), _Throttle()
        self._is_failure_told = False
        self._warned: set[str] = set()
        self._not_finite_since: int | None = None

    def add(self, now: float, event: events.Event) -> Notice | None:
        if isinstance(event, events.Failure):
            self._failure = event
            skipped = self._failures.admit(now)
            self._is_failure_told = skipped is not None
            text = f"failed in attempt {event.attempt}: {_in_short(event)}"
            return self._throttled(now, "failure", text, skipped, event)
        if isinstance(event, events.AttemptBegan):
            return self._began(now, event)
        if isinstance(event, events.JobHeld):
            minutes = math.ceil(event.seconds / 60)
            text = f"is held for {minutes} min. Fix it, then run: paceline restart {self._run}"
            return self._notice(now, "held", text, self._cause())
        if isinstance(event, events.LossState):
            self._not_finite_since = event.since
        text = warning_in(event)
        return self.warning(now, text) if text else None

    def warning(self, now: float, text: str) -> Notice | None:
        """Many nodes may give the same."""
        if text in self._warned:
            return None
        self._warned.add(text)
        return self._throttled(now, "warning", f"has a warning: {text}", self._warnings.admit(now))

    def ending(self, now: float, event: events.EndingEvent) -> Notice:
        state = "failed" if event.lost_files and event.state == "succeeded" else event.state
        text = f"has {state}"
        if self._attempt:
            text += f" after {self._attempt + 1} attempts"
        if event.reason:
            text += f": {event.reason}"
        if lost := event.lost or event.lost_files:
            text += f". It has lost {lost}"
        if self._not_finite_since:
            text += f". Its loss has not been finite since step {self._not_finite_since}"
        return self._notice(now, state, text, self._cause() if state == "failed" else None)

    def _began(self, now: float, event: events.AttemptBegan) -> Notice | None:
        cause, is_new = self._cause(), event.attempt not in (0, self._attempt)
        self._attempt, self._not_finite_since = event.attempt, None
        if not is_new or (cause and not self._is_failure_told):
            return None
        workers = f"{event.world_size} worker{'s' * (event.world_size != 1)}"
        text = f"has restarted as attempt {event.attempt}, with {workers}"
        text += f": {event.reason}" if event.reason else ""
        return self._throttled(
            now, "restart", text, 0 if cause else self._failures.admit(now), cause
        )

    def _cause(self) -> events.Failure | None:
        is_current = self._failure and self._failure.attempt >= (self._attempt or 0)
        return self._failure if is_current else None

    def _throttled(
        self,
        now: float,
        kind: str,
        text: str,
        skipped: int | None,
        cause: events.Failure | None = None,
    ) -> Notice | None:
        if skipped:
            text += f" ({skipped} more went untold)"
        return None if skipped is None else self._notice(now, kind, text, cause)

    def _notice(self, now: float, kind: str, text: str, cause: events.Failure | None) -> Notice:
        text = f"{self._name} (run {self._run}) {text}"
        if cause and kind != "failure":
            text += f"\nCause: {_in_short(cause)}"
        always = {"event": kind, "run": self._run, "name": self._name, "time": round(now, 3)}
        more = {"attempt": self._attempt, "step": self.step, "cause": cause and cause.to_json()}
        return {**always, "text": text, **{name: x for name, x in more.items() if x is not None}}


def warning_in(event: events.Event) -> str:
    """Empty if it is none."""
    if isinstance(event, events.Note) and event.level == "warning":
        return event.text
    if isinstance(event, events.StacksTaken) and event.stall:
        return event.stall
    if isinstance(event, events.NodeDropped):
        return f"{event.name} is dropped from the job, since {event.reason}"
    if isinstance(event, events.LossState) and event.since:
        return f"the loss has not been finite since step {event.since}"
    return ""


def _in_short(failure: events.Failure) -> str:
    line = failure.first_line
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."
