"""What a run measured, and what a metric's name says of it."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from paceline.agent.records import Event

STEPS_PER_SECOND, RUN_TIME = "steps_per_second", "run_time"
QUALITY, THROUGHPUT, BOOKKEEPING = "quality", "throughput", "bookkeeping"

_RATE = re.compile(r"(^|_)(per_(s|sec|second|minute|hour)|throughput|speed|[fqst]ps|tflops)(_|$)")
_TIME = re.compile(r"(^|_)(time|runtime|seconds|secs?|ms|duration|latency|elapsed)(_|$)")
_COST = re.compile(r"(^|_)(loss|perplexity|ppl|[wc]er|err|error|r?mse|mae|nll|fid|mem|memory)(_|$)")
_COUNTER = re.compile(r"(^|_)(epochs?|steps?|lr|learning_rate|flos|samples|grad_norm|seen)$")


class Nature(NamedTuple):
    kind: str
    """`throughput`, `run_time`, `quality` or `bookkeeping`."""
    higher_is_better: bool


def nature(name: str) -> Nature:
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"/s(ec)?$", "_per_s", name.lower()))
    if _RATE.search(words):
        return Nature(THROUGHPUT, True)
    if _TIME.search(words):
        return Nature(RUN_TIME, False)
    if _COST.search(words):
        return Nature(QUALITY, False)
    return Nature(BOOKKEEPING if _COUNTER.search(words) else QUALITY, True)


def measure(events: Iterable[Event]) -> dict[str, float]:
    """Of a run that has succeeded, whose events are in order. The script's own names win."""
    found: dict[str, float] = {}
    series: dict[str, list[float]] = {}
    began = None
    for event in events:
        kind = event["type"]
        if kind == "workers" and began is None:
            began = event["time"]
        elif kind == "verdict" and began is not None:
            found.setdefault(RUN_TIME, round(event["time"] - began, 4))
        elif kind == "progress" and event["node"] == 0 and (event["pace"] or {}).get("steady"):
            found[STEPS_PER_SECOND] = event["pace"]["steady"]
        elif kind == "metrics":
            for name, value in event["values"].items():
                series.setdefault(name, []).append(value)
    return found | {name: _settled(name, values) for name, values in series.items()}


def _settled(name: str, values: list[float]) -> float:
    """A rate is told again and again, and its first fifth is warm-up. Of the rest, the last."""
    if nature(name).kind != THROUGHPUT or len(values) == 1:
        return values[-1]
    return statistics.median(values[max(len(values) // 5, 1) :])
