"""Works out from its optimiser at which step a script began, where nothing else tells us."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

from ...state.steps import MOST_FINGERPRINTS

_SAMPLE = 64


class Start(NamedTuple):
    step: int | None
    """None if the evidence does not tell."""
    seems_fresh: bool


class FirstStep:
    """Made just before the optimiser's first step."""

    def __init__(self, optimizer: Any) -> None:
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        # Small ones, since even a model with no seed has biases that begin at zero.
        self._parameters = sorted(parameters, key=lambda x: int(x.numel()))[:MOST_FINGERPRINTS]
        self._optimizer = optimizer
        self._had_state = bool(optimizer.state)
        self.fingerprints = list(map(_fingerprint, self._parameters))

    def judge(self, first_fingerprints: list[int]) -> Start:
        """After the step. `first_fingerprints`: those of the first attempt."""
        states = list(self._optimizer.state.values())
        counts = [int(state["step"]) for state in states[:8] if "step" in state]
        if self._had_state and counts:
            return Start(max(counts) - 1, seems_fresh=max(counts) == 1)
        pairs = zip(self._parameters, self.fingerprints, first_fingerprints)
        if any(now == first and _is_learning(parameter) for parameter, now, first in pairs):
            return Start(0, seems_fresh=True)
        # A script that loads only its weights looks the same as one that has no seed.
        return Start(None, seems_fresh=bool(states) and not self._had_state)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _fingerprint(parameter: Any) -> int:
    values = _local(parameter.detach()).flatten()[:_SAMPLE].tolist()
    return zlib.crc32(repr(values).encode())


def _is_learning(parameter: Any) -> bool:
    """One that gets no gradient is the same in every attempt, resumed or not."""
    return parameter.grad is not None and bool(_local(parameter.grad).flatten()[:_SAMPLE].any())
