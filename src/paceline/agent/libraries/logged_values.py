"""Turns what a trainer logs into numbers. Nothing here waits for a device or runs a collective."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, Optional

Values = dict[str, Optional[float]]

_MOST_NAMES = 100


def numbers(logs: Mapping[Any, Any], already_fetched: bool = False) -> Values:
    """`already_fetched`: the library has just read these very tensors, so no device is busy."""
    values: Values = {}
    for name, value in itertools.islice(logs.items(), _MOST_NAMES):
        if not isinstance(value, (int, float)):
            if not (already_fetched or _is_on_the_host(value)):
                continue
            try:
                value = float(value.item())
            except (AttributeError, TypeError, ValueError, RuntimeError):  # not one number
                continue
        values[str(name)] = float(value) if math.isfinite(value) else None
    return values


def _is_on_the_host(value: object) -> bool:
    return type(value).__module__ == "numpy" or getattr(value, "is_cpu", False) is True
