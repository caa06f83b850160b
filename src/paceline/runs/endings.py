"""Finds how a run ended when the file that is being read has lost that, as to a full disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from paceline.agent.formats import events
from paceline.agent.formats.events import Event
from paceline.agent.formats.records import Decoder, NewerFormatError
from paceline.backends.run_folder import RunFolder

_TAIL = 1 << 16


def stored_in(folder: RunFolder) -> Iterator[Event]:
    """The `left` events and the first verdict, from every file that an agent writes them to."""
    for pattern in ("*.ending", "*.events", "*.log", "*.log.*"):
        for path in sorted(folder.path.glob(pattern)):
            for event in _last_events(path):
                if isinstance(event, events.EndingEvent):
                    yield event
                if isinstance(event, events.JobEnded):
                    return


def _last_events(path: Path) -> list[Event]:
    with contextlib.suppress(OSError, NewerFormatError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TAIL, 0))
        data = file.read(_TAIL)
        # A cut may fall inside a line of output, whose rest must not pass for an event.
        data = data.partition(b"\n")[2] if len(data) == _TAIL else data
        return [item for item in Decoder().feed(data) if isinstance(item, Event)]
    return []
