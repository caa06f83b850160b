"""Explains the failures of torch's DataLoader processes, by way of its iterator's private names."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
import traceback
from typing import Any, NamedTuple

SOURCE = "/torch/utils/data/dataloader.py"

_TIME_TO_DIE = 1.0  # a process that is killed closes its sockets before its parent can reap it
_PASSED_ON = "in DataLoader worker process"
_SHARED_MEMORY = ("shared memory", "/torch_", "Bus error")
_SHORT_OF_SHARED_MEMORY = (
    "ran out of shared memory: {size}Give /dev/shm more room (in Docker, --shm-size), or use "
    "smaller batches or fewer loader processes"
)


class LoaderFailure(NamedTuple):
    message: str
    was_killed: bool = False


def awaited_pid(iterator: Any) -> int:
    """Of the process that owes the next batch."""
    return int(iterator._workers[iterator._task_info[iterator._rcvd_idx][0]].pid)


def explain(error: BaseException, message: str) -> LoaderFailure | None:
    """`message`: the error's own, with its type."""
    headline, _, rest = message.partition("\n")
    if _PASSED_ON in headline and rest.strip():
        # torch has put the process's whole traceback into the message.
        last = _exception_line(rest)
        if any(words in last for words in _SHARED_MEMORY):
            return LoaderFailure(f"RuntimeError: a DataLoader process {_no_shared_memory()}")
        return LoaderFailure(f"{last} (in a DataLoader process)")
    if "DataLoader worker" in headline and "Bus error" in message:
        return LoaderFailure(f"RuntimeError: a DataLoader process {_no_shared_memory()}")
    if dead := _dead_process(error, headline):
        lead, code = f"RuntimeError: DataLoader process {dead.pid}", dead.exitcode
        if code == -signal.SIGBUS:
            return LoaderFailure(f"{lead} {_no_shared_memory()}")
        if code > 0:
            return LoaderFailure(f"{lead} exited with {code}")
        return LoaderFailure(f"{lead} was killed by {signal.Signals(-code).name}", code == -9)
    if killed := re.search(
        r"DataLoader worker \(pid (\d+)\) is killed by signal: Killed", headline
    ):
        return LoaderFailure(
            f"RuntimeError: DataLoader process {killed[1]} was killed by SIGKILL", True
        )
    return None


def _exception_line(printed: str) -> str:
    after_the_frames = printed.rpartition("\n  File ")[2].splitlines()[1:]
    return next((line for line in after_the_frames if line[:1].strip()), printed.strip())


def _dead_process(error: BaseException, headline: str) -> Any:
    """The parent may notice such a death as a broken connection, or as a missing file."""
    if not (isinstance(error, (OSError, EOFError)) or "DataLoader worker" in headline):
        return None
    workers: list[Any] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename.endswith(SOURCE):
            workers = getattr(frame.f_locals.get("self"), "_workers", workers)
    deadline = time.monotonic() + _TIME_TO_DIE
    while workers and time.monotonic() < deadline:
        if dead := next((worker for worker in workers if worker.exitcode), None):
            return dead
        time.sleep(0.005)
    return None


def _no_shared_memory() -> str:
    size = ""
    with contextlib.suppress(OSError):
        found = os.statvfs("/dev/shm")
        size = f"/dev/shm holds {found.f_blocks * found.f_frsize >> 20} MiB. "
    return _SHORT_OF_SHARED_MEMORY.format(size=size)
