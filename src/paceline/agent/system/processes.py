"""Finding, signalling and reaping the processes below this one."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import sys
import time
from collections.abc import Container
from typing import Callable, NamedTuple

from .kernel_files import field, fields, read
from .loop import Callback, EventLoop

LINUX = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_CPUCLOCK_SCHED = 2
_FLAGS, _PAGES, _STATUS = 6, 21, 49  # in /proc/PID/stat, counted from its state
_EXITING = 4  # PF_EXITING
_SIGNAL = 0x7F


def adopt_orphans() -> bool:
    """Become the parent of each descendant whose own parent dies."""
    if not LINUX:
        return False
    try:
        import ctypes
    except ImportError:
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def children(pid: int) -> list[int]:
    try:
        found: list[int] = []
        for task in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{task}/children", "rb") as file:
                found += map(int, file.read().split())
        return found
    except OSError:  # not every kernel has that file
        if not os.path.exists(f"/proc/{pid}"):
            return []
        everyone = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [other for other in everyone if status(other, "PPid") == str(pid)]


def descendants(pid: int, spare: Container[int] = ()) -> list[int]:
    found = [child for child in children(pid) if child not in spare]
    for parent in found:
        found += children(parent)
    return found


def status(pid: int, name: str) -> str:
    """One field of `/proc/PID/status`; empty if there is none."""
    return field(f"/proc/{pid}/status", name)


class MemoryUse(NamedTuple):
    """In MiB."""

    resident: int
    peak: int


def memory(pid: int) -> MemoryUse | None:
    found = dict(fields(f"/proc/{pid}/status"))
    if "VmRSS" not in found:
        return None
    sizes = (found["VmRSS"], found.get("VmHWM", found["VmRSS"]))
    return MemoryUse(*(int(size.split()[0]) >> 10 for size in sizes))


class Thread(NamedTuple):
    asleep: bool
    ticks: int
    """Of CPU time."""
    naps: str
    """How often it has gone to sleep."""
    faults: int
    """How often it has touched a new page of memory."""


def _thread_stat(pid: int, thread: int | str) -> list[str]:
    """The fields from its state on; none if it is gone."""
    return read(f"/proc/{pid}/task/{thread}/stat").rpartition(")")[2].split()


def main_thread(pid: int) -> Thread | None:
    found = _thread_stat(pid, pid)
    if not found:
        return None
    ticks = int(found[11]) + int(found[12])
    return Thread(found[0] == "S", ticks, status(pid, "voluntary_ctxt_switches"), int(found[7]))


def has_ended(pid: int) -> bool:
    """Also while the kernel is still freeing its memory."""
    found = _thread_stat(pid, pid)
    return not found or bool(int(found[_FLAGS]) & _EXITING)


def size_and_fatal_signal(pid: int) -> tuple[int, int]:
    """Its resident bytes, and the signal that it is dying of. Each is 0 if there is none."""
    found = _thread_stat(pid, pid)
    if len(found) <= _STATUS:
        return 0, 0
    is_exiting = int(found[_FLAGS]) & _EXITING  # a stopped process has a status too
    size = int(found[_PAGES]) * os.sysconf("SC_PAGE_SIZE")
    return size, is_exiting and int(found[_STATUS]) & _SIGNAL


def all_asleep(pid: int) -> bool:
    """Whether no thread runs, waits for a core or waits for a disk."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    return all(_thread_stat(pid, thread)[:1] == ["S"] for thread in threads)


def cpu_seconds(pid: int) -> float:
    """Of all its threads, and far finer than ticks; 0 if unknown."""
    if not LINUX:
        return 0.0
    try:
        return time.clock_gettime(~pid << 3 | _CPUCLOCK_SCHED)  # as clock_getcpuclockid makes it
    except OSError:
        return 0.0


class OpenFile(NamedTuple):
    pid: int
    fd: int
    path: str
    written_at: float


def files_being_written(pid: int) -> list[OpenFile]:
    """The regular files that it has open for writing, besides its standard streams."""
    found = []
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir(f"/proc/{pid}/fd")):
            link = f"/proc/{pid}/fd/{fd}"
            with contextlib.suppress(OSError):
                if fd > 2 and os.lstat(link).st_mode & stat.S_IWUSR:
                    file = os.stat(link)
                    if stat.S_ISREG(file.st_mode) and file.st_nlink:
                        found.append(OpenFile(pid, fd, os.readlink(link), file.st_mtime))
    return found


def appends(file: OpenFile) -> bool:
    return bool(int(field(f"/proc/{file.pid}/fdinfo/{file.fd}", "flags") or "0", 8) & os.O_APPEND)


def bytes_moved(pid: int) -> dict[int, int]:
    """How far it has got in each open file, by inode, and under 0 all that it has written.

    The kernel does not count what is sent to a socket, and counts a monitor's reading of /proc.
    """
    found = {0: int(field(f"/proc/{pid}/io", "wchar") or 0)}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                file = os.stat(f"/proc/{pid}/fd/{fd}")
                if stat.S_ISREG(file.st_mode) and file.st_size:
                    found[file.st_ino] = int(field(f"/proc/{pid}/fdinfo/{fd}", "pos") or 0)
    return found


def group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


def catches(pid: int, number: int) -> bool:
    return bool(int(status(pid, "SigCgt") or "0", 16) >> (number - 1) & 1)


def is_handling(pid: int, number: int) -> bool:
    """The signal is still to arrive, or its handler runs in the main thread."""
    found = dict(fields(f"/proc/{pid}/status"))
    return any(int(found.get(x, "0"), 16) >> (number - 1) & 1 for x in ("ShdPnd", "SigBlk"))


def send(pid: int, number: int) -> None:
    """Signal a process, or with a negative id its group, if it is still there."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def kill_descendants(patience: float = 10.0, spare: Container[int] = ()) -> None:
    """Kill and reap all below us. One that is stuck in the kernel is left after `patience`."""
    deadline = time.monotonic() + patience
    while (found := descendants(os.getpid(), spare)) and time.monotonic() < deadline:
        for pid in found:
            send(pid, signal.SIGKILL)
        time.sleep(0.002)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


class Children:
    """The agent's children, adopted ones too. An exit code is negative for a signal."""

    def __init__(self, loop: EventLoop) -> None:
        self.lasting: set[int] = set()
        """Those that may outlive an attempt."""
        self.forking: set[object] = set()
        """Whoever is making more of those, and has yet to tell their ids."""
        self.on_reaped: Callback | None = None
        self._loop = loop
        self._watched: dict[int, Callable[[int], None]] = {}
        self._unclaimed: dict[int, int] = {}
        loop.on_signal(signal.SIGCHLD, self._reap)

    def watch(self, pid: int, on_exit: Callable[[int], None]) -> None:
        self._watched[pid] = on_exit

    def adopt(self, pid: int, on_exit: Callable[[int], None]) -> None:
        """Watch a process that someone else forked for us, and that may be dead already."""
        if pid in self._unclaimed and not os.path.exists(f"/proc/{pid}"):
            code = self._unclaimed.pop(pid)
            self._loop.after(0, lambda: on_exit(code))
        else:
            self.watch(pid, on_exit)

    def leftovers(self) -> list[int]:
        return descendants(os.getpid(), spare=self.lasting)

    def _reap(self) -> None:
        while True:
            try:
                pid, state = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            self.lasting.discard(pid)
            code = os.waitstatus_to_exitcode(state)
            if pid in self._watched:
                self._watched.pop(pid)(code)
            else:
                self._unclaimed[pid] = code
                if len(self._unclaimed) > 4096:
                    del self._unclaimed[next(iter(self._unclaimed))]
        if self.on_reaped:
            self.on_reaped()
