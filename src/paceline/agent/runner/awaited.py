"""Finds the thread or the child process that a rank's main thread waits for."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any, Callable

from .. import stacks
from ..formats.reports import Awaited
from ..libraries.torch import loaders
from ..libraries.wrapping import wrap

# A forked child inherits the handler. One that is a fresh interpreter runs this as it starts.
_REGISTER = """
import contextlib, faulthandler, os
with contextlib.suppress(OSError):
    faulthandler.register(number, os.open(path, os.O_WRONLY | os.O_NONBLOCK), all_threads=False)
"""


class _Registration:
    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_REGISTER, {"number": int(stacks.DUMP_SIGNAL), "path": self._path})


def let_children_show_their_stacks(faults: int) -> None:
    """Once `multiprocessing.spawn` is loaded. `faults`: the descriptor that the agent reads."""
    registration = _Registration(f"/proc/{os.getpid()}/fd/{faults}")

    def get_preparation_data(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return {**real(*args, **kwargs), "paceline": registration}

    wrap(sys.modules["multiprocessing.spawn"], get_preparation_data)


def find(frames: Sequence[stacks.LiveFrame]) -> Awaited | None:
    """The agent adds a process's stack."""
    for frame, _ in reversed(frames):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        with contextlib.suppress(KeyError, AttributeError, IndexError, StopIteration, ValueError):
            if file.endswith("/threading.py") and name in ("join", "_shutdown"):
                return _thread(
                    stacks.variables(frame)["self"] if name == "join" else _not_a_daemon()
                )
            if file.endswith("/multiprocessing/process.py") and name == "join":
                return _process("its child process", stacks.variables(frame)["self"].pid)
            if file.endswith("/subprocess.py") and name in ("wait", "communicate"):
                return _process("its child process", stacks.variables(frame)["self"].pid)
            if file.endswith("/torch/multiprocessing/spawn.py") and name == "join":
                children = stacks.variables(frame)["self"]
                first = children.processes[min(children.sentinels.values())]
                return _process("its mp.spawn process", first.pid)
            if file.endswith(loaders.SOURCE) and name == "_next_data":
                return _process(
                    "its DataLoader process", loaders.awaited_pid(stacks.variables(frame)["self"])
                )
    return None


def _process(what: str, pid: int) -> Awaited:
    return Awaited(f"{what} {pid}", pid)


def _not_a_daemon() -> Any:
    threading: Any = sys.modules["threading"]
    return next(
        x for x in threading.enumerate() if not x.daemon and x is not threading.main_thread()
    )


def _thread(thread: Any) -> Awaited:
    position = stacks.describe(stacks.of_thread(sys._current_frames().get(thread.ident)))
    return Awaited(f"its thread {thread.name[:100]!r}", place=position.place, brief=position.brief)
