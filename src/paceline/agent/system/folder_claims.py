"""Tells which processes are using a folder, also across machines.

Each holds a lock on a file of its own, and touches that file at intervals. The lock ends with the
process. For a process on another machine the touches decide, since a file server may keep the lock
of a dead machine, or may not show a lock to other machines.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..formats import codec
from ..formats.claim import Claim, parse
from . import digests
from .kernel_files import read

TOUCH_EVERY = 1.0
_PATIENCE_WITH_NO_LOCK = 4 * TOUCH_EVERY
_FOLDER, SUFFIX = ".paceline-locks", ".claim"


class Holder(NamedTuple):
    claim: Claim
    is_surely_alive: bool


def machine_id() -> str:
    """Another after each boot, and the same in all containers."""
    return read("/proc/sys/kernel/random/boot_id") or os.uname().nodename


class FolderClaims:
    """No trouble with the file system is an error: there is then no claim."""

    def __init__(self, folder: str, patience: float, use: str = "") -> None:
        """`patience`: for how long a locked claim that nobody touches still counts.

        Claims for another `use` of the folder are not seen.
        """
        self._folder = os.path.realpath(folder)
        parent, name = os.path.split(self._folder)
        self._beside = os.path.join(parent, f"{_FOLDER}-{digests.of_value(name)}{use}")
        self._inside = os.path.join(self._folder, _FOLDER + use)
        self._patience = patience
        self._machine = machine_id()
        self._own: _OwnClaim | None = None
        self._seen: dict[str, tuple[int, float, bool]] = {}
        """Each file's time stamp, when we first saw that, and whether it had another before."""

    @property
    def is_held(self) -> bool:
        return self._own is not None and os.path.exists(self._own.path)

    def hold(self, claim: Claim) -> None:
        """Beside the folder where that can be, since scripts empty theirs or want it empty."""
        self.release()
        places = [self._inside] if os.path.ismount(self._folder) else [self._beside, self._inside]
        for place in places:
            for _ in range(3):  # the last holder before us may be removing the place just now
                with contextlib.suppress(OSError):
                    self._own = _OwnClaim(place, claim)
                    return

    def release(self) -> None:
        if self._own:
            self._own.end()
        self._own = None

    def disown(self) -> None:
        """In a forked child, whose copy of the lock would otherwise outlast the parent."""
        if self._own:
            os.close(self._own.fd)
        self._own = None

    def others(self) -> Iterator[Holder]:
        """Also removes the claims that have ended."""
        for place in (self._beside, self._inside):
            try:
                paths = [os.path.join(place, x) for x in os.listdir(place) if x.endswith(SUFFIX)]
            except OSError:
                continue
            for path in sorted(set(paths) - {self._own.path if self._own else ""}):
                with contextlib.suppress(OSError, ValueError):
                    if holder := self._examine(path):
                        yield holder
                    else:
                        os.unlink(path)

    def _examine(self, path: str) -> Holder | None:
        # Opening it makes NFS fetch its time stamp anew.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            stamp, claim = os.fstat(file.fileno()).st_mtime_ns, parse(json.loads(file.read(4096)))
            is_locked = _is_locked(file.fileno())
        if is_locked is not None and claim.machine == self._machine:
            return Holder(claim, True) if is_locked else None
        now = time.monotonic()
        last, since, was_touched = self._seen.setdefault(path, (stamp, now, False))
        if stamp != last:
            _, since, was_touched = self._seen[path] = (stamp, now, True)
        patience = self._patience if is_locked else _PATIENCE_WITH_NO_LOCK
        return Holder(claim, was_touched) if now - since < patience else None


def _is_locked(fd: int) -> bool | None:
    """None if the file system has no locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    return False


class _OwnClaim:
    def __init__(self, place: str, claim: Claim) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(place)
        unborn = os.path.join(place, os.urandom(8).hex())
        self.path = unborn + SUFFIX
        self.fd = os.open(unborn, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            # Locked and filled before it gets its name, so that nobody takes it for ended.
            with contextlib.suppress(OSError):
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(self.fd, codec.encode(claim))
            os.fsync(self.fd)
            os.rename(unborn, self.path)
        except OSError:
            self._remove(unborn)
            raise
        self._has_ended = threading.Event()
        self._toucher = threading.Thread(target=self._keep_touching, daemon=True)
        self._toucher.start()

    def end(self) -> None:
        self._has_ended.set()
        self._toucher.join()
        self._remove(self.path)

    def _keep_touching(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self._has_ended.wait(TOUCH_EVERY):
            with contextlib.suppress(OSError):
                os.utime(self.fd)

    def _remove(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fd)
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(path))
