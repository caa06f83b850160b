"""Reads how far `paceline check` lets a job fall behind its baseline."""

from __future__ import annotations

import re
from typing import NamedTuple

from paceline.job import resources, values
from paceline.job.errors import quote


class CheckLimits(NamedTuple):
    factors: dict[str, float | None]
    """Of the baseline, by a metric's name or kind. None: not held to it."""
    hardware: str | None = None
    """The baseline's name, in place of the hardware that is found."""


def read(value: object) -> CheckLimits:
    """Raises ValueError with the remedy."""
    given = {key.replace("run-time", "run_time"): x for key, x in resources.options(value).items()}
    hardware = values.filled(given.pop("hardware")).strip() if "hardware" in given else None
    return CheckLimits({name: _factor(name, text) for name, text in given.items()}, hardware)


def _factor(name: str, text: str) -> float | None:
    typed = text.strip().lower()
    if typed in ("off", "false", "no"):
        return None
    if not re.fullmatch(r"(\d{1,4}(\.\d{0,9})?|\.\d{1,9})x?", typed, re.ASCII):
        raise ValueError(f"{name} is {quote(text)}. Give a factor, as in 0.95 or 1.05, or off.")
    factor = float(typed.rstrip("x"))
    if name == "run_time" and factor < 1:
        raise ValueError(f"run_time is {quote(text)}, but it is an upper limit. Give 1 or more.")
    if name in ("quality", "throughput") and factor > 1:
        raise ValueError(f"{name} is {quote(text)}, but it is a lower limit. Give 1 or less.")
    return factor
