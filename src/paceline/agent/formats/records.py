"""The format of a node's log, for its writer and its readers.

Each line is one record:

    [3] text                       a line of rank 3's standard output
    [3!] text                      of its standard error
    [3#] text                      of a traceback that the failure's summary stands for
    [3+] text   [3!+] text         the start of a line whose end has not come yet
    @at TIME ATTEMPT               when, and in which attempt, the output after it was written
    @paceline 1 SEQ PART/PARTS CRC JSON       an event, or a part of one

All output is behind a `[`, so none can pass for an event.
"""

from __future__ import annotations

import json
import math
import re
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from . import events
from .events import Event

if TYPE_CHECKING:
    from mmap import mmap

FORMAT = 1
STDOUT, STDERR, FOLDED = "", "!", "#"
TRACEBACK_HEADING = "Traceback (most recent call last):"
RECAP_PERIOD = 64 << 10
"""In bytes of events. See `logs.writer`."""

_PART_SIZE = 3900  # platforms split longer lines
_EVENT = re.compile(rb"@paceline (\d{1,9}) (\d{1,15}) (\d{1,6})/(\d{1,6}) ([0-9a-f]{8}) (.*)\n")
_MARK = re.compile(rb"@at (\d{1,11}\.\d{3}) (\d{1,9}|-)\n")
_OUTPUT = re.compile(rb"(\[(\w{1,20})([!#]?)(\+?)\] ).*\n(?:\1.*\n)*")


class Output(NamedTuple):
    source: str
    """A rank, `setup` or `warm`."""
    stream: str
    data: bytes
    """Whole lines, or a piece of one line with no newline."""
    time: float = 0.0
    attempt: int | None = None
    """None before the first."""


class NewerFormatError(Exception):
    """The record was written by a later release."""


def encode_output(source: str, stream: str, data: bytes) -> bytes:
    lines, newline, rest = data.rpartition(b"\n")
    encoded = b""
    if newline:
        label = f"[{source}{stream}] ".encode()
        encoded = label + lines.replace(b"\n", b"\n" + label) + b"\n"
    if rest:
        encoded += f"[{source}{stream}+] ".encode() + rest + b"\n"
    return encoded


def encode_mark(time: float, attempt: int | None) -> bytes:
    return f"@at {time:.3f} {'-' if attempt is None else attempt}\n".encode()


def first_mark(data: mmap, start: int) -> tuple[int, float]:
    """The place and the time of the first after `start`. If there is none, the end and infinity."""
    at = data.find(b"\n@at ", start) + 1
    found = _MARK.match(data[at : at + 64]) if at else None
    return (at, float(found[1])) if found else (len(data), math.inf)


def is_record(line: bytes) -> bool:
    return bool(_OUTPUT.match(line) or _EVENT.match(line) or _MARK.match(line))


def encode_event(sequence: int, fields: dict[str, Any]) -> bytes:
    stored = {name: value for name, value in fields.items() if name != "key" or value}
    return encode_text(sequence, json.dumps(stored, separators=(",", ":")).encode())


def encode_text(sequence: int, text: bytes) -> bytes:
    parts = [text[start : start + _PART_SIZE] for start in range(0, len(text), _PART_SIZE)]
    return b"".join(
        b"@paceline %d %d %d/%d %08x %s\n"
        % (FORMAT, sequence, number, len(parts), zlib.crc32(text), part)
        for number, part in enumerate(parts, 1)
    )


class Decoder:
    """Turns one node's log back into output and events, in pieces of any size.

    Damaged lines and repeated events are passed over; `gaps` counts the events that never came.
    """

    def __init__(self) -> None:
        self._rest = b""
        self._parts: dict[tuple[int, bytes], dict[int, bytes]] = {}
        self._next = 0
        self._missing: list[range] = []
        """The numbers below `_next` that have not come. To list those that have would grow."""
        self.time = 0.0
        self._attempt: int | None = None

    @property
    def gaps(self) -> int:
        return sum(map(len, self._missing))

    def feed(self, data: bytes) -> Iterator[Output | Event]:
        data = self._rest + data
        position, end = 0, data.rfind(b"\n") + 1
        self._rest = data[end:]
        while position < end:
            if match := _OUTPUT.match(data, position, end):
                label, source, stream, unfinished = match.groups()
                text = match[0][len(label) :].replace(b"\n" + label, b"\n")
                if unfinished:
                    text = text.replace(b"\n", b"")
                yield Output(source.decode(), stream.decode(), text, self.time, self._attempt)
            elif match := _MARK.match(data, position, end):
                self.time = max(self.time, float(match[1]))
                self._attempt = None if match[2] == b"-" else int(match[2])
            elif (match := _EVENT.match(data, position, end)) and (event := self._event(match)):
                self.time = max(self.time, event.time)  # the first release wrote no marks
                if isinstance(event, events.AttemptBegan):
                    self._attempt = event.attempt
                yield event
            position = data.index(b"\n", match.end() - 1 if match else position) + 1

    def _event(self, match: re.Match[bytes]) -> Event | None:
        version, sequence, number, count = map(int, match.groups()[:4])
        if version > FORMAT:
            raise NewerFormatError
        if sequence < self._next and not any(sequence in gap for gap in self._missing):
            return None
        key = (sequence, match[5])
        parts = self._parts.setdefault(key, {})
        parts[number] = match[6]
        if len(parts) < count:
            return None
        text = b"".join(part for _, part in sorted(self._parts.pop(key).items()))
        if zlib.crc32(text) != int(match[5], 16):
            return None
        try:
            event = events.parse(json.loads(text))
        except (ValueError, RecursionError):
            return None
        self._note_arrival(sequence)
        return event

    def _note_arrival(self, sequence: int) -> None:
        if sequence > self._next:
            self._missing.append(range(self._next, sequence))
        elif sequence < self._next:
            gap = next(gap for gap in self._missing if sequence in gap)
            self._missing.remove(gap)
            self._missing += filter(
                None, (range(gap.start, sequence), range(sequence + 1, gap.stop))
            )
        self._next = max(self._next, sequence + 1)
