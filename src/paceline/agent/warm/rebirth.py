"""Makes a process that was just forked from the template look like a new interpreter."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any

PADDING = "PACELINE_TEMPLATE"
"""A long variable of the template's, whose room in `/proc/PID/environ` a worker takes over."""


def take_descriptors(fds: Sequence[int]) -> None:
    for number, fd in enumerate(fds):
        os.dup2(fd, number)
    # The old object has cached that it can seek, since the template read /dev/null.
    old: Any = sys.stdin
    binary = open(0, "rb", closefd=False)  # noqa: SIM115
    raw: Any = binary.raw
    raw.name = "<stdin>"
    new: Any = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", write_through=True)
    new.mode = "r"
    vars(sys).update(stdin=new, __stdin__=new)


def reseed(generators: Iterable[Random]) -> None:
    """`random`'s own generator sees to this by itself."""
    for generator in generators:
        generator.seed()
    numpy: Any = sys.modules.get("numpy.random.mtrand")
    if numpy:
        numpy._rand.seed(memoryview(os.urandom(32)).cast("I").tolist())
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "default_generator"):
        torch.default_generator.seed()
    multiprocessing: Any = sys.modules.get("multiprocessing.process")
    if multiprocessing:
        multiprocessing.current_process().authkey = os.urandom(32)
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()


def take_variables(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
    # People find a rank's process through /proc/PID/environ, which shows the memory of the
    # original environment. Only the padding is overwritten: C code may point into the rest.
    ours = b"".join(os.fsencode(f"{name}={value}\0") for name, value in variables.items())
    with contextlib.suppress(OSError, ValueError, IndexError):
        with open("/proc/self/environ", "rb") as file:
            block = file.read()
        with open("/proc/self/stat") as stat:
            address = int(stat.read().rpartition(")")[2].split()[47])
        start = block.index(f"{PADDING}=".encode())
        room = block.index(b"\0", start) - start
        if len(ours) <= room:
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), ours.ljust(room, b"\0"), address + start)
