"""A run's story, folded from its events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.agent.decisions.slow_ranks import SlowRank
from paceline.agent.formats import events
from paceline.agent.formats.events import FINAL_STATES, Event, Failure
from paceline.agent.formats.reports import PaceReading
from paceline.runs.restart_phases import RestartPhases
from paceline.runs.step_account import StepAccount

_RECENT = 20


def _explains(platforms: Failure, seen: Failure) -> bool:
    """Whether the second is only what the agents saw as the platform ended the job or a node."""
    if seen.is_the_platforms or not platforms.is_the_platforms:
        return False
    if seen.kind == "signal":
        return seen.message in ("SIGTERM", "SIGKILL")
    return seen.kind in ("node-lost", "preempted", platforms.kind)


def _is_a_wait(event: Event) -> bool:
    if isinstance(event, events.PlatformState):
        return event.state == "pending"
    is_awaited = isinstance(event, events.Note) and bool(event.awaited)
    return is_awaited or isinstance(event, events.JobHeld | events.RestartDelayed)


def _as_a_consequence(kill: Failure) -> str:
    return kill.message if kill.rank is None else f"rank {kill.rank} was killed by {kill.message}"


def rate_since(before: PaceReading | None, pace: PaceReading) -> float | None:
    """Steps a second between two readings of one node's pace, or from its first step."""
    steps, since = (before.steps, before.last) if before else (1, pace.first)
    if pace.steps <= steps or pace.last <= since:
        return None
    return float((pace.steps - steps) / (pace.last - since))


class CurrentHold(NamedTuple):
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
    start: events.WorkersStarted | None = None
    """The last `workers` event: how they were started."""
    workers: dict[int, int] = field(default_factory=dict)
    """The last attempt's pids, by rank."""
    hosts: dict[int, str] = field(default_factory=dict)
    """Its machines, by node rank."""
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
    stall: events.StacksTaken | None = None
    """The last warning of a hang, unless a step or a failure has followed it."""
    awaited: str = ""
    """What keeps the agents from the next attempt."""
    account: StepAccount = field(default_factory=StepAccount)
    phases: RestartPhases = field(default_factory=RestartPhases)
    hold: CurrentHold | None = None
    revision: int = 0
    """How often the user has asked for a restart."""
    revised_from: int = 0
    """The first attempt that has that revision."""
    running_revision: int = 0
    """That of the last attempt."""
    keeps_state: bool = False
    """The script has begun a training that takes snapshots or notes its checkpoints."""
    went_back: events.WentBack | None = None
    skipped: set[int] = field(default_factory=set)
    """The steps that have changed no weight."""
    _not_finite: dict[int, int | None] = field(default_factory=dict)
    """For each node of the last attempt, the step since which a loss has not been finite."""
    _lost: str = ""
    _lost_files: str = ""
    _is_saved: bool = False
    _outlived: int = -1
    """The last attempt after whose failure the job was seen to wait."""
    _next_attempt: int = 0
    """A hold after an earlier attempt than this is over."""
    _pace: PaceReading | None = None
    _paced_by: int = 0
    _left: events.NodeLeft | None = None

    @property
    def over(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def lost(self) -> str:
        """The state that could not be kept as the run ended. One node's whole copy is enough."""
        return ("" if self._is_saved else self._lost) or self._lost_files

    @property
    def not_finite_since(self) -> int | None:
        return min(filter(None, self._not_finite.values()), default=None)

    def add(self, event: Event) -> None:
        """Events of different nodes may come in any order."""
        self.last_heard = max(event.time, self.last_heard or 0)
        self.account.add(event)
        self.phases.add(event)
        if self.failures and _is_a_wait(event):
            self._outlived = self.failures[-1].attempt
        if isinstance(event, events.EndingEvent):
            self._lost = event.lost or self._lost
            self._lost_files = event.lost_files or self._lost_files
            self._is_saved = self._is_saved or event.has_saved_all
        if isinstance(event, events.AttemptBegan) and event.attempt + 1 >= self.attempts:
            self.running_revision = event.revision
            self._go_on_with(event.attempt)
            self.attempts = event.attempt + 1
            self.steps = self.steps_per_second = self.slow = self.stall = self._pace = None
            self.awaited, self.idle, self._not_finite = "", 0.0, {}
            self.restarts = event.restarts
            self.nodes, self.world_size = event.nodes, event.world_size
        elif isinstance(event, events.WorkersStarted):
            if self.start is None or event.attempt > self.start.attempt:
                self.workers, self.hosts, self.first_ranks = {}, {}, set()
            if self.start is None or event.attempt >= self.start.attempt:
                self.start = event
                self.hosts[event.node] = event.host or event.name
                self.first_ranks.update(event.ranks[:1])
                self.workers.update(zip(event.ranks, event.pids, strict=False))
        elif isinstance(event, events.Failure):
            self._add_failure(event)
        elif isinstance(event, events.RestartDelayed):
            self.awaited = f"the next attempt, for {event.seconds:g}s, since {event.reason}"
        elif (
            isinstance(event, events.JobHeld)
            and event.attempt >= self._next_attempt
            and not self.over
        ):
            self.hold = CurrentHold(event.attempt, event.time + event.seconds)
            self.state, self.awaited = "held", ""
        elif isinstance(event, events.CodeRevised) and event.revision > self.revision:
            self.revision, self.revised_from = event.revision, event.attempt
            self._go_on_with(event.attempt)
            if self.running_revision < self.revision:
                self.awaited = "the next attempt"
        elif isinstance(event, events.NodeStarted):
            self.hardware = self.hardware or event.hardware
        elif isinstance(event, events.Note) and event.awaited:
            self.awaited = event.awaited
        elif isinstance(event, events.ProgressSample) and event.attempt + 1 == self.attempts:
            self._note_pace(event)
        elif isinstance(event, events.SlowRankSeen) and event.attempt + 1 == self.attempts:
            self.slow = None if event.rank is None else SlowRank(event.rank, event.share)
        elif isinstance(event, events.StacksTaken) and event.stall:
            self.stall = event
        elif isinstance(event, events.MetricValues):
            self.metrics.update(event.values)
        elif isinstance(event, events.LossState) and event.attempt + 1 == self.attempts:
            self._not_finite[event.node] = event.since
        elif isinstance(event, events.StepLeftOut):
            self.skipped.add(event.step)
        elif isinstance(event, events.TrainingBegan):
            self.keeps_state = True
        elif isinstance(event, events.WentBack):
            self.went_back = event
            if event.back_to and event.step is not None:
                self.skipped = {step for step in self.skipped if step <= event.step}
        elif isinstance(event, events.PlatformState) and not self.over:
            self.waiting = event.text
            if not self.hold and (event.state == "pending" or self.attempts):
                self.state = event.state
        elif isinstance(event, events.PlatformContact):
            self.out_of_touch = event.problem
        elif isinstance(event, events.NodeLeft):
            self._left = event
        elif isinstance(event, events.JobEnded) and not self.over:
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
        failure = Failure(
            kind="node-lost", rank=None, node=0, attempt=max(self.attempts - 1, 0), message=message
        )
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
            elif _explains(other, failure):
                other.others = other.others or _as_a_consequence(failure)
                return
            elif _explains(failure, other) and other.attempt > self._outlived:
                failure.others = _as_a_consequence(other)
                self.failures.remove(other)
        self.failures.append(failure)
        if failure.attempt + 1 >= self.attempts:
            self.stall = None
            self.awaited = self.awaited or "the next attempt"

    def _note_pace(self, event: events.ProgressSample) -> None:
        """All nodes take the same steps, so we listen to the lowest."""
        before, pace = self._pace, event.pace
        if pace is None or (before and self._paced_by < event.node):
            return
        lately = rate_since(before, pace) if before and self._paced_by == event.node else None
        self.steps_per_second = lately or self.steps_per_second or pace.steady
        self.steps, self.idle = pace.steps, event.time - pace.last
        self._pace, self._paced_by = pace, event.node
        if self.stall and pace.last > self.stall.time:
            self.stall = None

    def _end(self, event: events.EndingEvent) -> None:
        self.steps_per_second = self._pace.steady if self._pace else None
        self.state, self.exit_code = event.state, event.exit_code
        self.reason, self.ended, self.hold = event.reason, event.time, None

    def summary(self) -> dict[str, Any]:
        names = ("state", "exit_code", "reason", "attempts", "restarts", "nodes", "world_size")
        summary = {name: getattr(self, name) for name in (*names, "ended")}
        return summary if self.over else {**summary, "reason": self.out_of_touch or self.waiting}
