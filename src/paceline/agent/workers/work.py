"""Gathers what shows how far one node's workers have got in an attempt."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

from ..formats.memory import AttemptProgress
from ..formats.worker_messages import Reached

_COUNTER = re.compile(r"(?i)(global_|train[/_])?(step|epoch|iter|iteration)")
_PRINTED = re.compile(
    rb"(?i)\b(?:global_)?(step|epoch|iter)(?:ation)?\b[ :=#\['\"]{1,3}(\d{1,12})\b"
)


class WorkLedger:
    def __init__(self) -> None:
        self._steps = 0
        self._marks: dict[str, float] = {}
        self._metrics: dict[str, float | None] = {}
        self._variables = ""

    def note_steps(self, steps: int) -> None:
        self._steps = max(self._steps, steps)

    def note_reached(self, reached: Reached, is_the_first_rank: bool) -> None:
        self._marks.update({f"variable {name}": x for name, x in reached.counters.items()})
        if reached.step is not None:
            self._marks["step"] = reached.step
        if is_the_first_rank and reached.fingerprint:
            self._variables = reached.fingerprint

    def note_metrics(self, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None and _COUNTER.fullmatch(name):
                self._marks[f"metric {name.lower()}"] = value
            elif "loss" in name.lower():  # others, such as a rate, differ each time
                self._metrics[name] = value

    def note_output(self, tail: bytes) -> None:
        for name, number in _PRINTED.findall(tail):
            self._marks[f"printed {name.decode().lower()}"] = int(number)

    def total(self) -> AttemptProgress:
        state = ascii((self._variables, sorted(self._metrics.items()))).encode()
        has_state = self._steps and (self._variables or self._metrics)
        return AttemptProgress(
            self._steps, self._marks, f"{zlib.crc32(state):08x}" if has_state else ""
        )
