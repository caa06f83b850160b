"""Compares the ranks' samples of weights that should be alike. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..formats.reports import WeightSample
from .blame import name_ranks

_ROUNDING = 1e-5
"""Relative. Two kinds of device, or sums in another order, may differ in the last digits."""
_MOST_PENDING = 4
_CAUSES = (
    "The usual causes are a forward pass that goes around DistributedDataParallel, a parameter "
    "that was unfrozen or added after the model was wrapped, and code that changes weights or the "
    "learning rate on some ranks only. A checkpoint has only what rank 0 has learned"
)


class _Comparison:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.ranks_by_values: dict[tuple[float, ...], list[int]] = {}
        self.count = 0


class DriftCheck:
    def __init__(self) -> None:
        self._pending: dict[str, dict[int, _Comparison]] = {}

    def add(self, sample: WeightSample) -> str:
        """Return the warning, once all ranks of a step are heard and some differ."""
        by_step = self._pending.setdefault(sample.key, {})
        found = by_step.setdefault(sample.step, _Comparison())
        found.names = sample.names or found.names
        found.ranks_by_values.setdefault(tuple(sample.values), []).append(sample.rank)
        found.count += 1
        if found.count < sample.ranks:
            if len(by_step) > _MOST_PENDING:  # a rank that has run out of data sends no more
                del by_step[min(by_step)]
            return ""
        del by_step[sample.step]
        return _describe(found, sample.step)


def _describe(found: _Comparison, step: int) -> str:
    groups = sorted(found.ranks_by_values.items(), key=lambda x: (-len(x[1]), min(x[1])))
    (usual, majority), *others = groups
    differences = [(at, x) for values, x in others if (at := _first(usual, values)) is not None]
    if not differences or len(found.names) != len(usual):
        return ""
    odd = sorted(rank for _, ranks in differences for rank in ranks)
    name = found.names[min(at for at, _ in differences)]
    return (
        f"the ranks have drifted apart: after {step} steps of this attempt, the weights of "
        f"{name_ranks(odd)} differ from those of {name_ranks(sorted(majority))}, first in {name}. "
        f"{_CAUSES}"
    )


def _first(usual: Sequence[float], values: Sequence[float]) -> int | None:
    """Ranks that train other parameters are meant to differ."""
    pairs = enumerate(zip(usual, values) if len(usual) == len(values) else ())
    return next((at for at, (a, b) in pairs if not math.isclose(a, b, rel_tol=_ROUNDING)), None)
