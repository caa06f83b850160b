"""Notes the lock files that the script takes, since a process that is killed cannot remove them.

Such a lock is held for as long as its file exists. torch takes one to build an extension, and so
does filelock's `SoftFileLock`. A lock that the kernel keeps, as with `flock`, needs no help.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, Callable

from ..imports.traced_call import TracedCall
from ..system.lock_files import HeldLocks

_NAME = re.compile(r"(?i)(^|[._-])(lock(file)?|lck)$|^lock[_-]")


class LockWatch:
    def __init__(self, folder: str) -> None:
        self._held = HeldLocks(folder)
        self._new: dict[str, tuple[int, os.stat_result]] = {}
        """Those that were taken since the last step, each with its descriptor."""
        vars(os).update(
            open=TracedCall(os.open, self._opener(os.open)),
            remove=TracedCall(os.remove, self._remover(os.remove)),
            unlink=TracedCall(os.unlink, self._remover(os.unlink)),
        )

    def stepped(self) -> None:
        """A file that is closed, and stays while the script trains, only marks a thing as done."""
        while self._new:
            _, (fd, file) = self._new.popitem()
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(fd), file):
                    continue
            self._held.discard(file)

    def _opener(self, real: Callable[..., int]) -> Callable[..., int]:
        def call(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
            fd = real(path, flags, mode, dir_fd=dir_fd)
            if flags & os.O_EXCL and _is_named_like_a_lock(path):
                with contextlib.suppress(OSError):
                    path, file = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
                    self._held.add(path, file)
                    self._new[path] = fd, file
            return fd

        return call

    def _remover(self, real: Callable[..., None]) -> Callable[..., None]:
        def call(path: Any, *, dir_fd: int | None = None) -> None:
            # First, since another job may take the lock next, and get the same inode.
            with contextlib.suppress(Exception):
                if _is_named_like_a_lock(path):
                    self._held.discard(os.lstat(path, dir_fd=dir_fd))
            real(path, dir_fd=dir_fd)

        return call


def _is_named_like_a_lock(path: Any) -> bool:
    return bool(_NAME.search(os.path.basename(os.fsdecode(path))))
