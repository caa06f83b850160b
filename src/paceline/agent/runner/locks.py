"""Notes the lock files that the script takes, since a process that is killed cannot remove them.

Such a lock is held for as long as its file exists. torch takes one to build an extension, and so
does filelock's `SoftFileLock`. Both keep it open, which tells it from a file that marks a thing as
done. A lock that the kernel keeps, as with `flock`, needs no help.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, Callable

from ..imports.traced_call import TracedCall
from ..system.lock_files import HeldLocks

_NAME = re.compile(r"(?i)(^|[._-])(lock(file)?|lck)$|^lock[_-][^.]*$")


class LockWatch:
    def __init__(self, folder: str) -> None:
        self._held = HeldLocks(folder)
        self._open: dict[int, os.stat_result] = {}
        """Those that this process has taken, by their descriptors."""
        os.register_at_fork(after_in_child=self._open.clear)
        vars(os).update(
            open=TracedCall(os.open, self._opener(os.open)),
            close=TracedCall(os.close, self._closer(os.close)),
            remove=TracedCall(os.remove, self._remover(os.remove)),
            unlink=TracedCall(os.unlink, self._remover(os.unlink)),
        )

    def stepped(self) -> None:
        """Forget those that a file object has closed."""
        for fd, file in list(self._open.items()):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(fd), file):
                    continue
            self._forget(fd)

    def _forget(self, fd: int) -> None:
        if file := self._open.pop(fd, None):
            self._held.discard(file)

    def _closer(self, real: Callable[[int], None]) -> Callable[[int], None]:
        def call(fd: int) -> None:
            self._forget(fd)
            real(fd)

        return call

    def _opener(self, real: Callable[..., int]) -> Callable[..., int]:
        def call(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
            fd = real(path, flags, mode, dir_fd=dir_fd)
            if flags & os.O_EXCL and _is_named_like_a_lock(path):
                self.stepped()
                with contextlib.suppress(OSError):
                    path, file = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
                    self._held.add(path, file)
                    self._open[fd] = file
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
