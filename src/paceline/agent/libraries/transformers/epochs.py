"""Where `Trainer`'s loop must begin, and how long it must last, to go on from a place. Pure.

It works out its epoch and its batch from the step that it resumes at. That holds only while each
step has had as many samples as today's. So it is told the step at which it would be in that place.
"""

from __future__ import annotations

import math
from typing import NamedTuple


class Lengths(NamedTuple):
    """As the trainer has worked them out."""

    epochs: int
    steps_in_an_epoch: int
    max_steps: int


class Place(NamedTuple):
    step: int
    epoch: int
    batches_done: int
    batches_left: int | None
    """None if the data has no length."""


class EpochPlan(NamedTuple):
    lengths: Lengths
    epoch: int
    told_step: int
    shift: int
    """How many more steps the training has behind it than today's settings would have taken."""


def plan(
    lengths: Lengths, place: Place, accumulated: int, shift: int | None, is_by_epochs: bool
) -> EpochPlan:
    """`shift`: that of the last attempt, or None if the steps are no longer cut as they were."""
    per_epoch = lengths.steps_in_an_epoch
    epoch, skipped = place.epoch, place.batches_done // accumulated
    needed = per_epoch - skipped
    if place.batches_left is not None:
        needed = math.ceil(place.batches_left / accumulated)
        if not needed:
            epoch, skipped, needed = epoch + 1, 0, per_epoch
    if shift is None:
        shift = place.step + needed - (epoch + 1) * per_epoch
    if shift and is_by_epochs:
        lengths = lengths._replace(max_steps=lengths.max_steps + shift)
    elif shift:
        enough = epoch + 1 + math.ceil((lengths.max_steps - place.step) / per_epoch)
        lengths = lengths._replace(epochs=max(lengths.epochs, enough))
    return EpochPlan(lengths, epoch, epoch * per_epoch + skipped, shift)
