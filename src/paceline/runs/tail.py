"""The last lines of a run's output, found without reading all of it."""

from __future__ import annotations

from collections.abc import Iterator

from paceline.agent.formats.events import Event
from paceline.agent.formats.records import Output
from paceline.runs.run import Run
from paceline.runs.selection import Selection

_FIRST_SIZE = 1 << 16


def records(
    run: Run, follow: bool, count: int, selection: Selection
) -> Iterator[Output | Event | None]:
    """As `Run.records`, but for output that is older than the last `count` selected lines.

    Also narrows the selection to those lines.
    """
    size = _FIRST_SIZE
    while True:
        logs = run.backend.logs()
        whole_after = logs.skip_to_the_last(size)
        selection.keep_the_last(count, run.records(logs=logs))
        if whole_after is None:
            return run.records(follow)
        if selection.since > whole_after:
            return _with_the_earlier_events(run, follow, size, selection.since)
        size *= 8


def _with_the_earlier_events(
    run: Run, follow: bool, size: int, since: float
) -> Iterator[Output | Event | None]:
    """They say how the run stands, and which of the later ones are news."""
    logs = run.backend.logs()
    # A live log has grown meanwhile.
    while (whole_after := logs.skip_to_the_last(size)) is not None and whole_after >= since:
        logs, size = run.backend.logs(), size * 2
    earlier = [event for event in run.story()[1] if event.time <= since]
    keys = {event.key for event in earlier if event.key}
    yield from earlier
    for item in run.records(follow, logs=logs):
        if not (isinstance(item, Event) and (item.time <= since or item.key in keys)):
            yield item
