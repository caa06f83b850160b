"""The lock files that a worker holds, noted where the agent finds them once the worker is dead.

The notes are links in a private folder, each named after the inode of the file that it points to.
Any process of the worker can thus add one or take one away.
"""

from __future__ import annotations

import contextlib
import os

_LARGEST = 256
"""In bytes. A lock holds at most its owner's name, so a larger file is somebody's work."""


def _name(file: os.stat_result) -> str:
    return f"{file.st_dev}-{file.st_ino}"


class HeldLocks:
    def __init__(self, folder: str = "") -> None:
        """The folder is made only for the first note."""
        temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self.folder = folder or f"{temporary}/paceline-locks-{os.urandom(16).hex()}"

    def add(self, path: str, file: os.stat_result) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        self.discard(file)
        os.symlink(path, f"{self.folder}/{_name(file)}")

    def discard(self, file: os.stat_result) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self.folder}/{_name(file)}")

    def release(self) -> list[str]:
        """Remove those that are still the same files, and return their paths."""
        released = []
        for name in self._names():
            with contextlib.suppress(OSError):
                path = os.readlink(f"{self.folder}/{name}")
                file = os.lstat(path)
                if _name(file) == name and file.st_size <= _LARGEST:
                    os.unlink(path)
                    released.append(path)
        return released

    def close(self) -> None:
        with contextlib.suppress(OSError):
            for name in self._names():
                os.unlink(f"{self.folder}/{name}")
            os.rmdir(self.folder)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except OSError:
            return []
