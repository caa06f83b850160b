"""The helper processes that remove a worker's shared memory and semaphores once it is gone.

They are spared our signals, since they end by themselves as soon as that is done.
"""

from __future__ import annotations

import os
import time

from . import processes
from .kernel_files import read

_PATIENCE = 5.0


def _command_line(pid: int) -> list[str]:
    return read(f"/proc/{pid}/cmdline").split("\0")


def is_torchs(pid: int) -> bool:
    """It waits 2 s before it cleans up. Its files' names are unique, so no restart need wait."""
    return _command_line(pid)[0].endswith("torch_shm_manager")


def is_cleaner(pid: int) -> bool:
    """torch's, or the resource tracker of multiprocessing and its forks."""
    words = _command_line(pid)
    return is_torchs(pid) or any(".resource_tracker import main" in word for word in words)


def signal_group(leader: int, number: int) -> None:
    """A worker's process group, less its cleaners."""
    near = {*processes.children(os.getpid()), *processes.descendants(leader)} - {leader}
    members = {pid for pid in near if processes.group_of(pid) == leader}
    spared = set(filter(is_cleaner, members))
    for pid in (leader, *(members - spared)) if spared else (-leader,):
        processes.send(pid, number)


def wait_for_all() -> None:
    deadline = time.monotonic() + _PATIENCE
    while any(map(is_cleaner, processes.descendants(os.getpid()))) and time.monotonic() < deadline:
        time.sleep(0.02)
