"""Where a run's time went, folded from its events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.agent.decisions.slow_ranks import SlowRank
from paceline.agent.formats import events
from paceline.agent.formats.events import FINAL_STATES, Event, Failure
from paceline.agent.formats.reports import PaceReading
from paceline.agent.runner.pace import is_a_stall
from paceline.runs.history import rate_since

KINDS = (
    *("training", "repeated", "running", "queue", "start_up"),
    *("restarts", "held", "stalls", "finishing"),
)
"""`running` stands for `training` in a run whose steps cannot be seen.

`repeated` is the training whose result was lost, so that its steps had to be taken again."""

_COLUMNS = 300

Point = tuple[float, float]


def thin(points: Iterable[Point], began: float, ended: float) -> list[Point]:
    """The lowest and the highest in each of a chart's columns, so that no spike is lost."""
    columns: dict[int, list[Point]] = {}
    for point in points:
        share = min(max((point[0] - began) / (ended - began or 1), 0), 1)
        columns.setdefault(int(share * _COLUMNS), []).append(point)
    kept = {pick(x, key=lambda point: point[1]) for x in columns.values() for pick in (min, max)}
    return sorted(kept)


class Span(NamedTuple):
    kind: str
    start: float
    end: float


class Mark(NamedTuple):
    kind: str
    """`restart`, `return` or `skip`."""
    time: float
    text: str


@dataclass
class AttemptSpan:
    number: int
    began: float
    world_size: int
    ended: float | None = None
    started: float | None = None
    """When its workers were."""
    nodes: dict[int, str] = field(default_factory=dict)
    pace: PaceReading | None = None
    paced_by: int = 0
    stalls: list[Point] = field(default_factory=list)
    failure: Failure | None = None
    slow: SlowRank | None = None
    """The worst that was seen."""
    lost: float = 0.0
    """The seconds of earlier attempts' training that this one does not go on from."""


class Timeline:
    def __init__(self, logged: Iterable[Event], began: float, ended: float, queues: bool) -> None:
        """`queues`: the time until the first agent speaks is spent in a platform's queue.

        Samples among the events are passed over. They come through `add_sample`.
        """
        self.began, self.ended = began, max(ended, began)
        self.attempts: list[AttemptSpan] = []
        self.metrics: dict[str, list[Point]] = defaultdict(list)
        self.rates: list[Point] = []
        self.memory: dict[int, list[Point]] = defaultdict(list)
        self.spans: list[Span] = []
        self.marks: list[Mark] = []
        self._last_skipped = -1
        self._by_number: dict[int, AttemptSpan] = {}
        self._waits: list[Span] = []
        """In the platform's queue, and for `paceline restart`."""
        self._held_since: float | None = None
        self._queued_since = began if queues else None
        for event in logged:
            self._add(event)
        if self._queued_since is not None:
            self._waits.append(Span("queue", self._queued_since, self.ended))
        if self._held_since is not None:
            self._waits.append(Span("held", self._held_since, self.ended))

    def _add(self, event: Event) -> None:
        time = event.time
        if (
            isinstance(event, events.PlatformState)
            and event.state == "pending"
            and self._queued_since is None
        ):
            self._queued_since = time
        elif (
            isinstance(event, events.NodeStarted | events.AttemptBegan)
            and self._queued_since is not None
        ):
            self._waits.append(Span("queue", self._queued_since, time))
            self._queued_since = None
        elif isinstance(event, events.JobHeld):
            self._held_since = time
        elif isinstance(event, events.CodeRevised) and self._held_since is not None:
            self._waits.append(Span("held", self._held_since, time))
            self._held_since = None
        if mark := self._mark(event):
            self.marks.append(mark)
        if isinstance(event, events.AttemptBegan):
            if self.attempts and self.attempts[-1].ended is None:
                self.attempts[-1].ended = time
            self.attempts.append(AttemptSpan(event.attempt, time, event.world_size))
            self._by_number[event.attempt] = self.attempts[-1]
        elif attempt := self._by_number.get(getattr(event, "attempt", -1)):
            self._add_to(attempt, event)

    def _mark(self, event: Event) -> Mark | None:
        if isinstance(event, events.AttemptBegan) and self.attempts:
            failure = self.attempts[-1].failure
            if failure and failure.kind == "diverged":
                return Mark("return", event.time, failure.first_line)
            return Mark("restart", event.time, f"attempt {event.attempt}")
        if isinstance(event, events.WentBack) and event.back_to and event.step is not None:
            return Mark("return", event.time, f"back to step {event.step}")
        if isinstance(event, events.StepLeftOut):
            follows, self._last_skipped = event.step == self._last_skipped + 1, event.step
            return None if follows else Mark("skip", event.time, f"from step {event.step}")
        return None

    def _add_to(self, attempt: AttemptSpan, event: Event) -> None:
        time = event.time
        if isinstance(event, events.WorkersStarted):
            attempt.started = attempt.started or time
            attempt.nodes[event.node] = event.name or "node"
        elif isinstance(event, events.Failure) and not (attempt.failure and event.provisional):
            attempt.failure, attempt.ended = event, attempt.ended or time
        elif isinstance(event, events.ResumedAt):
            attempt.lost += event.seconds
        elif isinstance(event, events.SlowRankSeen) and event.rank is not None:
            worst = attempt.slow.share if attempt.slow else 0
            if event.share > worst:
                attempt.slow = SlowRank(event.rank, event.share)

    def add_sample(self, event: Event) -> None:
        """Each node's must come in their order. A long run has too many to hold."""
        time = event.time
        if isinstance(event, events.MetricValues):
            for name, value in event.values.items():
                if value is not None:
                    self._add_point(self.metrics[name], (time, value))
        elif isinstance(event, events.ProgressSample) and (
            attempt := self._by_number.get(event.attempt)
        ):
            for rank, size in event.memory.items():
                self._add_point(self.memory[int(rank)], (time, size))
            if event.pace and (attempt.pace is None or event.node <= attempt.paced_by):
                self._add_pace(attempt, event.node, event.pace)

    def _add_point(self, points: list[Point], point: Point) -> None:
        points.append(point)
        if len(points) > 4 * _COLUMNS:
            points[:] = thin(points, self.began, self.ended)

    def _add_pace(self, attempt: AttemptSpan, node: int, pace: PaceReading) -> None:
        before = attempt.pace if attempt.pace and node == attempt.paced_by else None
        if rate := rate_since(before, pace):
            self._add_point(self.rates, (pace.last, rate))
        attempt.stalls = (attempt.stalls if before else []) + [(a, b) for a, b in pace.stalls]
        attempt.pace, attempt.paced_by = pace, node

    def divide(self, state: str) -> None:
        """Fill `spans`, which then cover the run's whole time, each moment once."""
        # One lone call of `metric`, as at a script's end, shows no steps.
        stepped = any(x.pace and (x.pace.steps > 1 or x.failure) for x in self.attempts)
        over = state in FINAL_STATES
        between = "start_up"
        for attempt in self.attempts:
            end, pace = attempt.ended or self.ended, attempt.pace
            self._take_back(attempt.lost)
            if not stepped and attempt.started:
                self._wait(between, attempt.started)
                self._extend("running", end)
            elif pace:
                self._wait(between, pace.first)
                for start, stop in attempt.stalls:
                    self._extend("training", start)
                    self._extend("stalls", stop)
                self._extend("training", min(pace.last, end))
                if tail := self._tail(attempt, end - pace.last, state):
                    self._extend(tail, end)
            between = "restarts" if self.spans or attempt.failure else between
        self._wait("finishing" if over and self.attempts else between, self.ended)

    def _take_back(self, seconds: float) -> None:
        """Turn the latest training into `repeated`."""
        at = len(self.spans)
        while seconds > 0 and at:
            at -= 1
            kind, start, end = self.spans[at]
            if kind == "training":
                cut = max(end - seconds, start)
                parts = [Span("training", start, cut), Span("repeated", cut, end)]
                self.spans[at : at + 1] = [part for part in parts if part.end > part.start]
                seconds -= end - start

    def _tail(self, attempt: AttemptSpan, length: float, state: str) -> str | None:
        """What the time after its last step was. None: a part of what comes next."""
        steady = attempt.pace.steady if attempt.pace else None
        long = is_a_stall(length, 1 / steady if steady else 0)
        if attempt.ended is None and state == "succeeded":
            return None
        if long or (attempt.failure and attempt.failure.kind == "hang"):
            return "stalls"
        return "training" if attempt.ended is None and state not in FINAL_STATES else None

    def _wait(self, kind: str, until: float) -> None:
        for waited_in, start, end in self._waits:
            if start < until and end > (self.spans[-1].end if self.spans else self.began):
                self._extend(kind, start)
                self._extend(waited_in, min(end, until))
        self._extend(kind, until)

    def _extend(self, kind: str, until: float) -> None:
        """Nodes' clocks may differ, so no span is let run backwards or past the end."""
        start, until = self.spans[-1].end if self.spans else self.began, min(until, self.ended)
        if until > start:
            if self.spans and self.spans[-1].kind == kind:
                start = self.spans.pop().start
            self.spans.append(Span(kind, start, until))

    def seconds(self) -> dict[str, float]:
        totals = dict.fromkeys(KINDS, 0.0)
        for kind, start, end in self.spans:
            totals[kind] += end - start
        return totals
