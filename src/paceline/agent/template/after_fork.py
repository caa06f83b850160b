"""Makes a process that was just forked from the template look like a new interpreter."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any

PADDING = "PACELINE_TEMPLATE"
"""A long variable of the template's, whose room in `/proc/PID/environ` a worker takes over."""

MULTIPROCESSING = ("multiprocessing.process", "multiprocess.process", "billiard.process")
"""The standard module and its forks, each of which makes a key for the process at import."""


def take_descriptors(fds: Sequence[int]) -> None:
    for number, fd in enumerate(fds):
        os.dup2(fd, number)
        os.close(fd)
    # The object has cached that it can seek, since the template read /dev/null. It is made anew
    # in place, as a library may hold it.
    stdin: Any = sys.__stdin__
    stdin.buffer.__init__(io.FileIO(0, "rb", closefd=False))
    stdin.buffer.raw.name = "<stdin>"
    stdin.__init__(stdin.buffer, stdin.encoding, stdin.errors, "\n", write_through=True)


def reseed(generators: Iterable[Random]) -> None:
    """Those of `random`, numpy and torch get their seeds from the runner, as in a cold worker."""
    for generator in generators:
        generator.seed()
    for multiprocessing in filter(None, map(sys.modules.get, MULTIPROCESSING)):
        multiprocessing.current_process().authkey = os.urandom(32)
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()


def restart_the_log_clock() -> None:
    """A record's `relativeCreated` counts from it."""
    logging: Any = sys.modules.get("logging")
    if hasattr(logging, "_startTime"):
        logging._startTime = time.time_ns() if type(logging._startTime) is int else time.time()


def take_variables(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
    # People find a rank's process through /proc/PID/environ, which shows the memory of the
    # original environment. Only the padding is overwritten: C code may point into the rest.
    ours = b"".join(os.fsencode(f"{name}={value}\0") for name, value in variables.items())
    with contextlib.suppress(OSError, ValueError):
        with open("/proc/self/environ", "rb") as file:
            block = file.read()
        start = block.index(f"{PADDING}=".encode())
        _overwrite(_addresses()[2] + start, block.index(b"\0", start) - start, ours)


def title() -> list[str]:
    with open("/proc/self/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]


def set_title(*words: str) -> None:
    """What `ps` shows, so that a search for the script's name finds its workers alone."""
    with contextlib.suppress(OSError, ValueError):
        start, end, _ = _addresses()
        _overwrite(start, end - start, b"".join(os.fsencode(word) + b"\0" for word in words))


def _addresses() -> list[int]:
    """Where the command line starts and ends, and where the environment starts."""
    with open("/proc/self/stat", "rb") as stat:
        return [int(field) for field in stat.read().rpartition(b")")[2].split()[45:48]]


def _overwrite(address: int, room: int, data: bytes) -> None:
    if len(data) <= room:
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data.ljust(room, b"\0"), address)
