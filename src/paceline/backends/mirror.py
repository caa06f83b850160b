"""A platform's log of one node, copied into the run's folder, where it outlives the platform's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from paceline.agent.formats import records
from paceline.agent.logs.files import SEGMENT_SIZE, LogFile
from paceline.backends.platform_log import locked
from paceline.backends.run_folder import RunFolder
from paceline.job.files import read_json, write_json


class Mirror:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.cursor: dict[str, Any] = {}
        """The platform's place in the log. Valid while the mirror is held."""
        self._base = folder.path / name

    def _file(self, suffix: str) -> Path:
        return Path(f"{self._base}.{suffix}")

    @contextlib.contextmanager
    def held(self, wait: bool) -> Iterator[bool]:
        with locked(self._file("events"), wait) as ours:
            self.cursor = read_json(self._file("cursor")) or self.cursor
            yield ours

    def append(self, lines: Iterable[bytes]) -> None:
        """Lines with no ends. Then the cursor is stored."""
        whole = [line + b"\n" for line in lines]
        with self._file("events").open("ab") as events:
            events.writelines(line for line in whole if line.startswith(b"@paceline "))
        with contextlib.closing(LogFile(str(self._file("log")), SEGMENT_SIZE)) as log:
            # Whatever the image or a dying interpreter printed is no record of ours.
            data = b"".join(x if records.is_record(x) else b"[node!] " + x for x in whole)
            if unwritten := log.append(data):
                raise unwritten.error
        write_json(self._file("cursor"), self.cursor)
