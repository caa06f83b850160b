"""What a run measured, and what a metric's name says of it."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from paceline.agent.formats import events
from paceline.agent.formats.events import Event

STEPS_PER_SECOND, RUN_TIME = "steps_per_second", "run_time"
QUALITY, THROUGHPUT, BOOKKEEPING = "quality", "throughput", "bookkeeping"

_SECOND = "s|sec|second|min|minute|hour"
_THINGS = "tok|token|img|image|sample|example|it|iter|step|batch|word|frame"
_RATE = rf"per_({_SECOND})|({_THINGS})s?_({_SECOND})|throughput|speed|[fqst]ps|t?flops"
_TIME = rf"({_SECOND})s?_per_.*|[a-z]*time|seconds|secs?|ms|duration|latency|elapsed"
_COST = r"""[a-z]*loss(es)?|perplexity|ppl|[wc]er|err(ors?)?|r?mse|mae|nll|fid|mem|memory|entropy
    |bp[bcd]|kl|cost|regret"""
_MERIT = r"acc|accuracy|f1|precision|recall|auc|auroc|map|m?iou|bleu|rouge\w*|score|reward|psnr"
_COUNTER = r"(epochs?|steps?|lr|learning_rate|flos|samples|grad_norm|seen)$"


class Nature(NamedTuple):
    kind: str
    """`throughput`, `run_time`, `quality` or `bookkeeping`."""
    higher_is_better: bool
    certain: bool = True


_NATURES = {
    _RATE: Nature(THROUGHPUT, True),
    _TIME: Nature(RUN_TIME, False),
    _COST: Nature(QUALITY, False),
    _MERIT: Nature(QUALITY, True),
    _COUNTER: Nature(BOOKKEEPING, True, certain=False),
}


def nature(name: str) -> Nature:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    # A slash is "per" only beside a unit of time; otherwise it is a prefix's, as in eval/loss.
    apart = re.sub(rf"/(?=({_SECOND})\b)|\b(s|sec)/", r"\2_per_", apart)
    words = re.sub(r"[^a-z0-9]+", "_", apart)
    fitting = (
        x for words_of, x in _NATURES.items() if re.search(rf"(?x)(^|_)({words_of})\d*(_|$)", words)
    )
    return next(fitting, Nature(QUALITY, True, certain=False))


def measure(logged: Iterable[Event], shortest: float = 0.0) -> dict[str, float]:
    """Of a run that has succeeded, whose events are in order. The script's own names win.

    One that has diverged is left out, and so are steps that took under `shortest` seconds in all.
    """
    found: dict[str, float] = {}
    series: dict[str, list[float | None]] = {}
    began = None
    for event in logged:
        if isinstance(event, events.WorkersStarted) and began is None:
            began = event.time
        elif isinstance(event, events.JobEnded) and began is not None:
            found.setdefault(RUN_TIME, round(event.time - began, 4))
        elif isinstance(event, events.ProgressSample) and event.node == 0 and (pace := event.pace):
            if pace.steady and pace.steps / pace.steady >= shortest:
                found[STEPS_PER_SECOND] = pace.steady
        elif isinstance(event, events.MetricValues):
            for name, value in event.values.items():
                series.setdefault(name, []).append(value)
    for name, values in series.items():
        found[name] = _settled(name, [value for value in values if value is not None] or [0])
    return {name: value for name, value in found.items() if series.get(name, [0])[-1] is not None}


def _settled(name: str, values: list[float]) -> float:
    """A rate is told again and again, and its first fifth is warm-up. Of the rest, the last."""
    if nature(name).kind != THROUGHPUT or len(values) == 1:
        return values[-1]
    return statistics.median(values[max(len(values) // 5, 1) :])
