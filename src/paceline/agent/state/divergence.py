"""Ends an attempt whose weights are no longer finite, and leaves out the steps that it is told to.

To read all weights would make the CPU wait for the device. So the ranks only vote, about twice a
second, on whether a loss was not finite. If one was, they look. A step that a gradient scaler has
skipped leaves the weights finite, and so is no divergence.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Callable, NamedTuple

from ..formats.divergence import IGNORE, Divergence, FaultPassed
from ..formats.origin import Origin
from ..formats.worker_messages import StepSkipped
from .interface import Loop, WorkerHandle

Samples = Callable[[], Sequence[object]]
"""Gives the indices of a batch. It is called only if they are to be shown."""

_BETWEEN_VOTES = 0.5
_MOST_BATCHES, _SHOWN_SAMPLES, _SHOWN_RANKS = 8192, 64, 4


class _Evidence(NamedTuple):
    is_finite: bool
    loss_since: int | None
    """The step since which this rank's loss has not been finite."""


class DivergenceWatch:
    """Call its methods on every rank at the same steps."""

    def __init__(self, worker: WorkerHandle, loop: Loop, origin: Origin) -> None:
        options, training = worker.options, origin.training
        self._worker, self._arrays, self._ranks = worker, loop.arrays, loop.ranks.another()
        self._training, self._call = training, origin.call
        self._is_on = False
        self._skips = [x for x in (*options.skips, *origin.skips) if x.training == training]
        suspect = options.divergence
        self._suspect = suspect if suspect and suspect.training == training else None
        self._step = self._finite_at = self._due = 0
        self._has_voted = False
        self._voted_at = (0, 0.0)
        self._batches: deque[tuple[int, Samples]] = deque(maxlen=_MOST_BATCHES)

    def begin(self, step: int, takes_snapshots: bool, is_from_a_snapshot: bool) -> None:
        """Some scripts fill weights with infinities themselves, to rule choices out."""
        self._is_on = takes_snapshots and self._worker.options.on_divergence != IGNORE
        if self._is_on and not is_from_a_snapshot:
            self._is_on = all(self._ranks.gather(self._arrays.are_finite()))
        self._step = self._finite_at = step
        self._voted_at = step, time.monotonic()
        self._worker.losses.forget()
        self._arrays.leave_out_the_update(self.leaves_out(step + 1))

    def turn_off(self) -> None:
        self._is_on = False

    def leaves_out(self, step: int) -> bool:
        return any(x.first <= step <= x.last for x in self._skips)

    def note_batch(self, samples: Samples) -> None:
        """Of the step that is under way."""
        self._batches.append((self._step + 1, samples))

    def reached(self, step: int) -> None:
        if step <= self._step:
            return
        taken, self._step, suspect = self._step + 1, step, self._suspect
        if self._skips:
            has_worked = self._arrays.leave_out_the_update(self.leaves_out(step + 1))
            if self.leaves_out(taken):
                self._tell_of_the_skip(taken, has_worked)
        if not self._is_on:
            return
        is_wanted = self._count_votes()
        if suspect and step >= suspect.earliest:
            self.examine(exactly_at=taken if self._finite_at == taken - 1 else None)
            if step >= suspect.step:
                self._suspect = None
                self._worker.tell(FaultPassed())
        elif is_wanted:
            self.examine()
        if step >= self._due:
            self._vote()

    def examine(self, exactly_at: int | None = None) -> None:
        """It does not return if any rank's weights are not finite."""
        if not self._is_on or self._finite_at >= self._step:
            return
        by_rank = self._ranks.gather(self._evidence())
        if all(x.is_finite for x in by_rank):
            self._finite_at = self._step
            return
        found = self._judge(dict(enumerate(by_rank)), exactly_at)
        self._worker.give_up(found._replace(samples=self._samples_of(found.step, found.ranks)))

    def examine_alone(self) -> None:
        """At the script's end, when the ranks can no longer talk."""
        if self._is_on and self._finite_at < self._step and not (own := self._evidence()).is_finite:
            found = self._judge({self._ranks.rank: own}, None)
            self._worker.give_up(found._replace(ranks=[]))

    def _evidence(self) -> _Evidence:
        """Infinities beside a finite loss are the script's own, as in a mask."""
        since, arrays = self._worker.losses.since(waits=True), self._arrays
        return _Evidence(arrays.are_finite() or not (since or arrays.have_nans()), since)

    def _judge(self, by_rank: dict[int, _Evidence], exactly_at: int | None) -> Divergence:
        since = {rank: x.loss_since for rank, x in by_rank.items() if x.loss_since is not None}
        first = min(since.values(), default=None)
        step = exactly_at or max(first or self._step, self._finite_at + 1)
        ranks = [rank for rank, its_step in since.items() if its_step <= step]
        earliest = exactly_at or self._finite_at + 1  # a rare weight reaches the loss late
        is_telling = len(ranks) < len(by_rank) or (exactly_at and len(by_rank) == 1)
        named = ranks[:_SHOWN_RANKS] if is_telling else []
        return Divergence(self._training, earliest, step, named, call=self._call)

    def _samples_of(self, step: int, ranks: Sequence[int]) -> str:
        """Of those ranks, or else of the first few."""
        shown = ranks or range(_SHOWN_RANKS)
        own = [x for at, batch in self._batches if at == step for x in batch()]
        text = ", ".join(map(str, own[:_SHOWN_SAMPLES]))
        text += f" and {len(own) - _SHOWN_SAMPLES} more" * (len(own) > _SHOWN_SAMPLES)
        texts = self._ranks.gather(text[:1000] if self._ranks.rank in shown else "")
        return ". ".join(f"Rank {rank} had the samples {x}" for rank, x in enumerate(texts) if x)

    def _tell_of_the_skip(self, step: int, has_worked: bool) -> None:
        self._worker.losses.forget()
        samples = self._samples_of(step, ())
        if not all(self._ranks.gather(has_worked)):
            self._worker.warn(
                "steps cannot be left out, since the weights change by other means than the "
                "optimisers that Paceline knows of"
            )
        elif self._ranks.rank == 0:
            self._worker.tell(StepSkipped(step, samples))

    def _vote(self) -> None:
        (before, then), now = self._voted_at, time.monotonic()
        steps = math.ceil(_BETWEEN_VOTES * (self._step - before) / max(now - then, 1e-6))
        self._ranks.vote([self._worker.losses.since(waits=False) is not None, steps])
        self._has_voted, self._voted_at = True, (self._step, now)

    def _count_votes(self) -> bool:
        """Return whether a loss was not finite."""
        if not self._has_voted:
            return False
        self._has_voted = False
        is_wanted, steps = self._ranks.count_votes()
        self._due = self._voted_at[0] + steps
        return bool(is_wanted)
