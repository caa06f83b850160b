"""Compares a step that was taken again with its witness. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..formats.origin import Witness

EXACT, CLOSE = "exact", "close"


class Tolerance(NamedTuple):
    loss: float
    update: float
    """Of a weight's change in the step."""


ROUNDING = Tolerance(1e-5, 0.01)
"""The same CPU, where only the order in which the ranks' gradients are added up may differ."""
HARDWARE = Tolerance(2e-2, 0.25)

_NOISE = 1e-6  # a loss may be a sum that cancels out, as GRPO's does
_AUGMENTATION = 3.0
_LAST_BITS = 2**-22


class ProofResult(NamedTuple):
    verified: str | None
    """None if the step shows nothing, or shows a difference."""
    difference: str = ""


def compare(
    then: Witness | None, now: Witness, before: Sequence[float], tolerance: Tolerance
) -> ProofResult:
    """`before`: the sample of the weights from which both steps began."""
    if then is None or then == Witness():
        return ProofResult(None)
    if then == now:
        return ProofResult(EXACT)
    if now == Witness():
        return ProofResult(None, "its numbers were not finite")
    if then.settings != now.settings:
        return ProofResult(None, "its optimiser had other settings")
    if then.samples != now.samples:
        return ProofResult(None, "it got other samples")
    losses = list(zip(then.losses, now.losses))
    if then.batch != now.batch and then.samples is None:
        return ProofResult(None, "it got another batch")
    if then.batch != now.batch or (then.samples is not None and not then.batch):
        # Loader processes have drawn other random numbers, which can explain any loss.
        is_near = all(max(abs(a), abs(b)) <= _AUGMENTATION * min(abs(a), abs(b)) for a, b in losses)
        return ProofResult(CLOSE if is_near else None)
    if len(then.losses) != len(now.losses):
        return ProofResult(None, "it made another number of backward passes")
    for a, b in losses:
        if abs(a - b) > tolerance.loss * max(abs(a), abs(b)) + _NOISE:
            return ProofResult(None, f"its loss was {b:.6g}, and not {a:.6g}")
    if _moved_elsewhere(before, then.weights, now.weights, tolerance.update):
        return ProofResult(None, "it changed the weights in another way")
    return ProofResult(EXACT if then.losses == now.losses and losses else CLOSE)


def combine(by_rank: Sequence[ProofResult]) -> ProofResult:
    for rank, verdict in enumerate(by_rank):
        if verdict.difference:
            where = f" on rank {rank}" if len(by_rank) > 1 else ""
            return ProofResult(None, verdict.difference + where)
    found = {verdict.verified for verdict in by_rank}
    return ProofResult(CLOSE if CLOSE in found else EXACT if EXACT in found else None)


def _moved_elsewhere(
    before: Sequence[float], then: Sequence[float], now: Sequence[float], tolerance: float
) -> bool:
    """Most must have. Adam turns mere rounding into a full step where a gradient is all but 0."""
    moved = [(start, a, b) for start, a, b in zip(before, then, now) if start != a or start != b]
    differing = sum(
        abs(a - b) > tolerance * max(abs(a - start), abs(b - start)) + _LAST_BITS * abs(start)
        for start, a, b in moved
    )
    return differing > max(len(moved) / 2, min(len(before) // 8, 3))
