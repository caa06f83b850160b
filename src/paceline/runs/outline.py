"""A run's events less its old samples, so that a long run is as quick to read as a short one."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from paceline.agent.formats import events
from paceline.agent.formats.events import Event
from paceline.agent.formats.records import RECAP_PERIOD
from paceline.backends.base import Chunk

_READ_WHOLE = 4 * RECAP_PERIOD
_HAS_RECAPS = b'"recaps":true'
_NO_SAMPLE = re.compile(rb'\{"type":"(?!progress"|metrics")')
_PARTS = re.compile(rb"@paceline \d+ \d+ 1/(\d{1,6}) ")
_LATEST_PACES = 8


def skip_old_samples(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Before they are decoded, which is what takes the time. Only the end of each log is whole.

    A log of the first release has no `recap` events, so its samples cannot be skipped.
    """
    held: dict[str, bytes] = {}
    has_recaps: dict[str, bool] = {}
    for log, data, *_ in chunks:
        if log not in has_recaps:
            has_recaps[log] = _HAS_RECAPS in data
        if not has_recaps[log]:
            yield Chunk(log, data)
            continue
        data = held.get(log, b"") + data
        kept, end = _without_samples(data, data.rfind(b"\n", 0, -_READ_WHOLE) + 1)
        held[log] = data[end:]
        yield Chunk(log, kept)
    for log, data in held.items():
        yield Chunk(log, data)


def _without_samples(data: bytes, limit: int) -> tuple[bytes, int]:
    """The other events that begin before `limit`, and where the unread rest begins."""
    kept: list[bytes] = []
    end = 0
    for found in _NO_SAMPLE.finditer(data, 0, limit):
        start = data.rfind(b"\n", 0, found.start()) + 1
        parts = _PARTS.match(data, start)
        if parts is None or start < end:
            continue
        end = start
        for _ in range(int(parts[1])):
            end = data.find(b"\n", end) + 1
            if not end:  # its last parts are still to come
                return b"".join(kept), start
        kept.append(data[start:end])
    return b"".join(kept), max(limit, end)


def fold_samples(logged: Iterable[Event]) -> list[Event]:
    """In the order of their times, with each metric's last value and each node's latest paces."""
    kept: list[Event] = []
    paces: defaultdict[int, deque[Event]] = defaultdict(lambda: deque(maxlen=_LATEST_PACES))
    values: dict[str, float | None] = {}
    times: dict[str, float] = {}
    for event in logged:
        if isinstance(event, events.ProgressSample):
            paces[event.node].append(event)
        elif isinstance(event, events.MetricValues | events.Recap):
            for name, value in event.values.items():
                if event.time >= times.get(name, 0):
                    values[name], times[name] = value, event.time
        else:
            kept.append(event)
    if values:
        kept.append(events.MetricValues(values=values, step=0, time=max(times.values())))
    # First, so that a sample stays ahead of a verdict that has the same time.
    samples = [event for latest in paces.values() for event in latest]
    return sorted([*samples, *kept], key=lambda event: event.time)
