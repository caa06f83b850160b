"""Calls a platform again after an error that may pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import tenacity

T = TypeVar("T")


def call(
    function: Callable[[], T],
    pauses: Sequence[float],
    may_pass: Callable[[Exception], bool],
    patience: float = math.inf,
) -> T:
    """No try begins after `patience` seconds. An error may ask for a longer `retry_after`."""

    def pause(state: tenacity.RetryCallState) -> float:
        asked: float = getattr(state.outcome and state.outcome.exception(), "retry_after", 0)
        return max((*pauses, 0)[state.attempt_number - 1], asked)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda x: isinstance(x, Exception) and may_pass(x)),
        wait=pause,
        stop=tenacity.stop_after_attempt(len(pauses) + 1) | tenacity.stop_before_delay(patience),
        reraise=True,
    )(function)
