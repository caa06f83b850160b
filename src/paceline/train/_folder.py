"""The folder of checkpoints. One has its name only while it is whole."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

_WHOLE = re.compile(r"checkpoint-(\d+)")


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class Folder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self._keep = keep

    def whole(self, serial: int) -> Path:
        return self.path / f"checkpoint-{serial:06}"

    def partial(self, serial: int) -> Path:
        return self.path / f".partial-{serial:06}"

    def serials(self) -> list[int]:
        names = (_WHOLE.fullmatch(entry.name) for entry in self.path.iterdir())
        return sorted(int(name[1]) for name in names if name)

    def tidy(self) -> None:
        """Remove what a killed attempt left."""
        self.path.mkdir(parents=True, exist_ok=True)
        for leftover in self.path.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def commit(self, serial: int) -> None:
        partial = self.partial(serial)
        for path in (*partial.iterdir(), partial):
            _sync(path)
        partial.rename(self.whole(serial))
        _sync(self.path)
        for old in self.serials()[: -self._keep]:
            self.whole(old).rename(self.partial(old))
            shutil.rmtree(self.partial(old), ignore_errors=True)
