"""A file for each run in a tracker: whose it is, how far it has been logged, and its last entries.

A tracker sends in the background, so a kill loses its last moments. Those are sent again from here.
The first line is the `Owner`, the second has the marks, and each other is a call that logged.
"""

import contextlib
import json
import os
from collections import deque
from typing import Any, NamedTuple, Optional

from ...formats import codec

FOLDER = "paceline-trackers"

_RECENT = 2000


@codec.stored_as("tracker-run")
class Owner(NamedTuple):
    tracker: str
    id: str
    place: str
    """A digest of the server and the project."""
    rank: int
    within: str
    """The last training that the script had begun when it opened the run."""
    loops: str
    site: str
    """Both as in `Identity`."""
    run: str
    revision: int
    first_seed: int
    attempt_at: float
    opened_at: float
    trainings: list[str] = []  # noqa: RUF012
    """Those that have begun while it was open."""
    has_state: bool = False
    is_over: bool = False
    format: int = 1


class Position(NamedTuple):
    """Of a call that logs."""

    training: str
    step: int
    names: str
    """A digest of what it logs."""
    calls: int
    """Like it at that step, with this one."""


_parse = codec.parser(Owner)


def owner_of(path: str) -> Optional[Owner]:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        owner: Owner = _parse(json.loads(file.readline()))
        return owner if owner.format == Owner._field_defaults["format"] else None
    return None


class Journal:
    """A disk that fails costs the journal, never the training."""

    def __init__(self, path: str, owner: Owner) -> None:
        self.path, self.owner = path, owner
        self.entries: deque[Any] = deque(maxlen=_RECENT)
        self._marks: dict[str, tuple[int, dict[str, int]]] = {}
        """For each training, the last step that was logged, and the count of each call at it."""
        self._fd, self._lines = -1, 0

    def load(self) -> None:
        """Up to a line that a kill has cut short."""
        with contextlib.suppress(OSError, ValueError, TypeError), open(self.path, "rb") as file:
            file.readline()
            self._marks = {name: (*x,) for name, x in dict(json.loads(file.readline())).items()}
            for line in file:
                position, entry = json.loads(line)
                self._take(position and Position(*position), entry)

    def has(self, position: Position) -> bool:
        step, counts = self._marks.get(position.training, (-1, {}))
        return (position.step, position.calls) <= (step, counts.get(position.names, 0))

    def forget_from(self, training: str, step: int) -> None:
        if self._marks.get(training, (-1,))[0] >= step:
            self._marks[training] = step, {}

    def add(self, position: Optional[Position], entry: Any) -> None:
        """`entry`: any JSON value from which the call can be made again, or None."""
        self._take(position, entry)
        self._lines += 1
        if self._lines > _RECENT:
            self.write()
            return
        with contextlib.suppress(OSError):
            os.write(self._fd, json.dumps([position, entry]).encode() + b"\n")

    def write(self) -> None:
        lines = [codec.to_json(self.owner), self._marks, *([None, x] for x in self.entries)]
        partial, self._lines = f"{self.path}.{os.getpid()}.partial", 0
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(partial, "w", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
            os.replace(partial, self.path)
            old, self._fd = self._fd, os.open(self.path, os.O_WRONLY | os.O_APPEND)
            os.close(old)

    def close(self) -> None:
        old, self._fd = self._fd, -1
        with contextlib.suppress(OSError):
            os.close(old)

    def _take(self, position: Optional[Position], entry: Any) -> None:
        if entry is not None:
            self.entries.append(entry)
        if position:
            step, counts = self._marks.get(position.training, (-1, {}))
            counts = counts if step == position.step else {}
            counts[position.names] = position.calls
            self._marks[position.training] = position.step, counts
