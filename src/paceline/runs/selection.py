"""Which part of a run's output is wanted: some ranks, one attempt, or the last lines."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable

from paceline.agent.formats.events import Event
from paceline.agent.formats.records import Output

_LONGEST_START = 1 << 16


class Selection:
    def __init__(self, ranks: Collection[int] | None = None, attempt: int | None = None) -> None:
        self._ranks = ranks
        self._attempt = attempt
        self.since = float("-inf")
        self._lines_to_skip = 0
        """Of those whose time is exactly `since`."""
        self._begun: dict[tuple[str, str], bytes] = {}
        """The starts of lines, from before `since`, whose ends may yet be shown."""

    def keep_the_last(self, count: int, records: Iterable[object]) -> None:
        """Narrow it to the last `count` of these lines, if there are so many."""
        times: list[float] = []
        lines_at: dict[float, int] = {}
        total = 0
        for item in records:
            if not (isinstance(item, Output) and self._is_wanted(item)):
                continue
            if item.time not in lines_at:
                heapq.heappush(times, item.time)
            lines = item.data.count(b"\n")
            lines_at[item.time] = lines_at.get(item.time, 0) + lines
            total += lines
            while len(times) > 1 and total - lines_at[times[0]] >= count:
                total -= lines_at.pop(heapq.heappop(times))
        self.since, self._lines_to_skip = float("-inf"), 0
        if times and total >= count:
            self.since, self._lines_to_skip = times[0], total - count

    def part_of(self, output: Output) -> Output | None:
        if not self._is_wanted(output):
            return None
        if output.time > self.since and not self._begun:
            return output
        key = output[:2]
        data = self._begun.pop(key, b"") + output.data
        if output.time < self.since:
            self._begun[key] = data.rpartition(b"\n")[2][-_LONGEST_START:]
            return None
        if output.time == self.since and self._lines_to_skip:
            *skipped, data = data.split(b"\n", self._lines_to_skip)
            self._lines_to_skip -= len(skipped)
            if self._lines_to_skip:
                self._begun[key], data = data, b""
        return output._replace(data=data) if data else None

    def includes(self, event: Event, current_attempt: int) -> bool:
        is_of_the_attempt = self._attempt in (None, getattr(event, "attempt", current_attempt))
        return is_of_the_attempt and event.time > self.since

    def _is_wanted(self, output: Output) -> bool:
        if self._attempt not in (None, output.attempt):
            return False
        is_a_ranks = output.source.isdigit()
        return self._ranks is None or not is_a_ranks or int(output.source) in self._ranks
