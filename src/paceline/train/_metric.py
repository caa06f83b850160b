from __future__ import annotations

import math
from typing import SupportsFloat

from paceline.agent import emit

_MOST_NAMES = 100


def metric(**values: SupportsFloat) -> None:
    """Record numbers, such as `metric(loss=0.31)`. The call also counts as progress.

    Rank 0's latest values are stored every few seconds, and shown by `paceline status`. Under
    another launcher, this only checks the values.
    """
    if len(values) > _MOST_NAMES:
        raise ValueError(f"metric() takes at most {_MOST_NAMES} values, and got {len(values)}")
    numbers = {}
    for name, value in values.items():
        item = getattr(value, "item", None)  # float() warns of a tensor that needs gradients
        try:
            number = float(item() if item else value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"metric({name}=...) needs one number, not {value!r:.80}") from None
        numbers[name] = number if math.isfinite(number) else None  # JSON has no NaN
    emit.metric(numbers)
