"""Finds the thread or the child process that a rank's main thread waits for."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Sequence
from typing import Any

from .. import stacks
from ..formats.reports import Awaited
from ..libraries.torch import loaders

_POOL = re.compile(stacks.MULTIPROCESSING + r"|/joblib/parallel\.py$|/datasets/utils/py_utils\.py$")


def find(frames: Sequence[stacks.LiveFrame]) -> Awaited | None:
    """The agent adds a process's stack."""
    for frame, _ in reversed(frames):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        with contextlib.suppress(KeyError, AttributeError, IndexError, StopIteration, ValueError):
            if file.endswith("/threading.py") and name in ("join", "_shutdown"):
                return _thread(
                    stacks.variables(frame)["self"] if name == "join" else _not_a_daemon()
                )
            if stacks.PROCESS_CODE.search(file) and name == "join":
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
    return Awaited("its child process", is_any=True) if _waits_for_a_pool(frames) else None


def _waits_for_a_pool(frames: Sequence[stacks.LiveFrame]) -> bool:
    """Or for a queue. Neither knows which process has the work."""
    for file, _, _ in reversed(stacks.plain(frames)):
        if stacks.is_the_users(file):
            break
        is_a_future = file.endswith("/concurrent/futures/_base.py")
        if _POOL.search(file) or (is_a_future and "concurrent.futures.process" in sys.modules):
            return True
    return False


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
