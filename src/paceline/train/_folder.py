"""The folder of checkpoints. One has its name only while it is whole."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from pathlib import Path

from paceline.train import _checksums

_WHOLE = re.compile(r"checkpoint-(\d+)")
_LARGEST_REREAD = 1 << 30
"""In bytes. All ranks wait while rank 0 reads a checkpoint, to see whether it counts as kept."""


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class Folder:
    is_uploaded = False
    """It is each node's own, and is copied to storage and back a file at a time."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self.keep = keep
        self._damaged: set[int] = set()
        self._not_finite: set[int] = set()
        self._verified: dict[int, object] = {}
        """The sizes and times of a checkpoint's files, when they were known to be sound."""

    def whole(self, serial: int) -> Path:
        return self.path / f"checkpoint-{serial:06}"

    def partial(self, serial: int) -> Path:
        return self.path / f".partial-{serial:06}"

    def scratch(self, rank: int) -> Path:
        """For the node that begins with this rank, if it does not share rank 0's folder."""
        return self.path / f".partial-of-rank-{rank}"

    def origin(self) -> dict[str, int]:
        """What `commit` needs to find among a checkpoint's facts."""
        return {}

    def pass_over(self, serial: int) -> None:
        self._damaged.add(serial)

    def note_not_finite(self, serial: int) -> None:
        self._not_finite.add(serial)

    def serials(self) -> list[int]:
        names = (_WHOLE.fullmatch(entry.name) for entry in self.path.iterdir())
        return sorted(int(name[1]) for name in names if name)

    def set_aside(self, serials: list[int], name: str) -> Path:
        aside = self.path / "unused" / name
        aside.mkdir(parents=True, exist_ok=True)
        for serial in reversed(serials):
            self.whole(serial).rename(aside / self.whole(serial).name)
        return aside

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
        self._verified[serial] = self._files(serial)
        serials = self.serials()
        if len(serials) <= self.keep:
            return
        usable = (x for x in reversed(serials) if self._is_finite(x) and self._is_sound(x))
        kept = list(itertools.islice(usable, self.keep))
        # A damaged one stays for mending until enough newer ones are sound.
        oldest = kept[-1] if len(kept) == self.keep else 0
        for old in serials:
            if old != serial and (old < oldest or not self._is_finite(old)):
                self.whole(old).rename(self.partial(old))
                shutil.rmtree(self.partial(old), ignore_errors=True)

    def _is_finite(self, serial: int) -> bool:
        """As far as is known."""
        try:
            is_marked = _checksums.read_facts(self.whole(serial)).get("finite", True)
        except (_checksums.DamagedError, RuntimeError):
            is_marked = True
        return bool(is_marked) and serial not in self._not_finite

    def _is_sound(self, serial: int) -> bool:
        if serial in self._damaged:
            return False
        path = self.whole(serial)
        try:
            files = self._files(serial)
            if self._verified.get(serial) != files:
                facts = _checksums.read_facts(path)
                if sum(size for size, _ in files.values()) <= _LARGEST_REREAD:
                    _checksums.verify(path, facts, 0, 1)
                else:
                    _checksums.check_lightly(path, facts)
                self._verified[serial] = files
        except (_checksums.DamagedError, OSError, RuntimeError):
            return False
        return True

    def _files(self, serial: int) -> dict[str, tuple[int, int]]:
        """Without SageMaker's marks, which come and go."""
        paths = [x for x in self.whole(serial).iterdir() if ".sagemaker-" not in x.name]
        return {x.name: (x.stat().st_size, x.stat().st_mtime_ns) for x in paths}
