"""The logs of a run's nodes as one, in the order of their times."""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from paceline.agent.formats.events import Event, Note
from paceline.agent.formats.records import Decoder, Output
from paceline.backends.base import Chunk, Logs


class Interleaved:
    def __init__(self, logs: Logs, is_whole: bool) -> None:
        """`is_whole`: no event is left out on purpose, so a gap is worth a warning."""
        self.logs = logs
        self._is_whole = is_whole
        self._decoders: defaultdict[str, Decoder] = defaultdict(Decoder)

    def next_round(self) -> Iterator[Output | Event] | None:
        """What has been written by now. None if nothing is new."""
        now = time.time()
        streams = [self._items(chunk, until=now) for chunk in self.logs.read()]
        return heapq.merge(*streams, key=attrgetter("time")) if streams else None

    def warnings(self) -> Iterator[Note]:
        """At the end."""
        if self._is_whole and (gaps := sum(x.gaps for x in self._decoders.values())):
            text = f"{gaps} events are missing from this run's log"
            yield Note(level="warning", text=text, time=time.time())

    def _items(self, chunk: Chunk, until: float) -> Iterator[Output | Event]:
        """The limit keeps a node that writes faster than we read from shutting out the others."""
        decoder = self._decoders[chunk.log]
        while True:
            if chunk.dropped:
                self._is_whole = False
                size = f"{chunk.dropped / (1 << 20):.0f} MiB"
                text = f"about {size} of output were dropped here, to cap the log's size"
                yield Note(level="warning", text=text, time=decoder.time)
            yield from decoder.feed(chunk.data)
            if not chunk.has_more or decoder.time > until:
                return
            chunk = self.logs.read_on(chunk.log)
