"""Sums up how one node's workers fare in an attempt: steps, metrics and memory."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Callable

from ..context import AgentContext
from ..formats import events
from ..formats.protocol import Membership, NodeNews, Phases, PhaseSamples
from ..formats.reports import PaceReading
from ..formats.worker_messages import Paced
from ..system import processes
from . import trainer_results
from .worker import Worker

# Seconds between events, which grow with the attempt's age so that a long run's log stays small.
_SHORTEST, _LONGEST_ON_THE_FIRST, _LONGEST = 1.0, 10.0, 60.0
_GROWTH = 1 / 60
_ANSWER_TIME = 0.05  # so that an event follows the workers' answers to a pulse
_MOST_METRICS = 200
_MOST_STALLS = 1000


class MetricsRecorder:
    def __init__(
        self,
        context: AgentContext,
        membership: Membership,
        workers: Sequence[Worker],
        tell: Callable[[NodeNews], None],
    ) -> None:
        self._context = context
        self._attempt, self._node = membership.attempt, membership.node_rank
        self._workers = workers
        self._tell = tell
        self._began = time.time()
        self._pace: PaceReading | None = None
        self._paced_at = 0.0
        self._disturbed_at: float | None = None
        self._stalls: list[list[float]] = []
        self._stalled = 0.0
        self._not_finite: dict[int, int | None] = {}
        self._metrics: dict[str, float | None] = {}
        self._metrics_step = 0
        self._memory: dict[int, int] = {}
        self._peaks: dict[int, int] = {}
        """The most that has been told."""
        self._phases: dict[int, list[int]] = {}
        self._timer = context.loop.after(_SHORTEST + _ANSWER_TIME, self._beat)

    def note_pace(self, worker: Worker, message: Paced) -> None:
        if not self._memory:
            self._sample_all_memory()
        if any(message.phases):
            earlier = self._phases.get(worker.rank, [0] * len(message.phases))
            self._phases[worker.rank] = [a + b for a, b in zip(earlier, message.phases)]
        if worker.local_rank == 0:
            self._pace, self._paced_at = message.pace, time.time()
            self._stalled += sum(end - start for start, end in message.pace.stalls)
            self._stalls += message.pace.stalls[: _MOST_STALLS - len(self._stalls)]

    def note_metrics(self, values: Mapping[str, float | None], step: int) -> None:
        self._metrics.update(values)
        self._metrics_step = step
        if len(self._metrics) > _MOST_METRICS:
            self._flush_metrics()

    def note_the_loss(self, worker: Worker, since: int | None) -> None:
        """`since`: the step since which it has not been finite."""
        before = min(filter(None, self._not_finite.values()), default=None)
        self._not_finite[worker.rank] = since
        if (first := min(filter(None, self._not_finite.values()), default=None)) != before:
            event = events.LossState(attempt=self._attempt, node=self._node, since=first)
            self._context.log.event(event)

    def note_success(self) -> None:
        """Of rank 0."""
        config = self._context.config
        found = trainer_results.read(self._context.script.command, config.output_dir, self._began)
        self.note_metrics(found, self._metrics_step)

    def note_trouble(self) -> None:
        self._disturbed_at = self._disturbed_at or time.time()

    def close(self) -> None:
        self._timer.cancel()
        pace, end = self._pace, self._disturbed_at
        # A worker that is killed has no last word. If it was in its stride, it went on to the end.
        if pace and end and self._paced_at < end < self._paced_at + 2 * _SHORTEST:
            step = 1 / pace.steady if pace.steady else 0
            if self._paced_at - pace.last < max(2 * step, 0.1):
                self._pace = pace._replace(last=round(end, 4))
        self._flush()
        if self._pace and self._node == 0:  # no sample, so that no reader skips it
            self._context.log.event(
                events.TrainingTime(attempt=self._attempt, seconds=self._trained())
            )

    def _trained(self) -> float:
        """The seconds that this attempt has spent on steps."""
        pace = self._pace
        return round(max(pace.last - pace.first - self._stalled, 0.0), 4) if pace else 0.0

    def _beat(self) -> None:
        self._sample_all_memory()
        self._flush()
        longest = _LONGEST if self._node else _LONGEST_ON_THE_FIRST
        pause = min(max((time.time() - self._began) * _GROWTH, _SHORTEST), longest)
        self._timer = self._context.loop.after(pause, self._beat)

    def _sample_all_memory(self) -> None:
        for worker in self._workers:
            self.sample_memory(worker)

    def sample_memory(self, worker: Worker) -> None:
        """A new peak is told in place of the present size, so that none falls between two looks."""
        if worker.alive and (memory := processes.memory(worker.pid)):
            is_new = memory.peak > self._peaks.get(worker.rank, 0)
            self._memory[worker.rank] = memory.peak if is_new else memory.resident

    def _flush(self) -> None:
        if self._pace or self._memory:
            pace = self._pace._replace(stalls=self._stalls) if self._pace else None
            memory = {str(rank): size for rank, size in self._memory.items()}
            self._context.log.event(
                events.ProgressSample(
                    attempt=self._attempt,
                    node=self._node,
                    pace=pace,
                    memory=memory,
                    trained=self._trained(),
                )
            )
            self._stalls = []
            for rank, size in self._memory.items():
                self._peaks[rank] = max(size, self._peaks.get(rank, 0))
        self._flush_metrics()
        if self._phases:
            self._tell(Phases([PhaseSamples(rank, n) for rank, n in self._phases.items()]))
            self._phases = {}

    def _flush_metrics(self) -> None:
        if self._metrics:
            self._context.log.event(
                events.MetricValues(values=self._metrics, step=self._metrics_step)
            )
            self._metrics = {}
