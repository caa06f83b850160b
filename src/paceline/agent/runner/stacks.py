"""A rank's stack, from its own frames or from faulthandler's dump of them."""

from __future__ import annotations

import linecache
import os
import re
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ..formats.reports import Position
from ..formats.worker_messages import Occupation, Save
from ..imports.module_origin import OURS

DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGPROF + 1) - 1

Frame = tuple[str, int, str]

_DEEPEST = 60
_COLLECTIVE_CODE = re.compile(
    r"-packages/(torch/(distributed|nn/parallel|autograd)|horovod|jax|tensorflow/python)/"
    r"|/torch/distributed/"
)
# These also wait for storage, so a thread that sleeps in them may be saving.
_ALSO_SAVING = re.compile(r"-packages/(jax|tensorflow)/")
_SAVING = "/torch/distributed/checkpoint/"
_SAVES = re.compile(r"_*(async_)?(save|dump)(z|_(?!for_).*)?|_*(write|store)_checkpoint")
# mpi4py's calls are native, so the innermost frame is the caller's.
_MPI_CALL = re.compile(
    r"(?i)\.(barrier|bcast|(all)?(reduce|gather)v?|alltoall[vw]?|(reduce_)?scatterv?|(send)?recv)\("
)
_LIBRARIES = ("-packages/", "<frozen ", os.path.dirname(os.__file__) + os.sep)
_DUMPED = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def parse_dump(dump: str) -> list[Frame]:
    """The frames of the thread that got the signal, outermost first."""
    blocks = reversed(dump.split("\n\n"))
    current = next((b for b in blocks if "Current thread" in b or "Stack (" in b), "")
    return [(file, int(line), name) for file, line, name in _DUMPED.findall(current)][::-1]


def describe(frames: Sequence[Frame]) -> Position:
    """`frames` are outermost first."""
    frames = [frame for frame in frames if not frame[0].startswith((OURS, "<frozen "))][-_DEEPEST:]
    lines = ["Stack (most recent call last):"] if frames else []
    for file, line, name in frames:
        lines.append(f'  File "{file}", line {line}, in {name}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source[:200]}")
    own = [frame for frame in frames if not any(mark in frame[0] for mark in _LIBRARIES)]
    innermost = frames[-1] if frames else ("", 0, "")
    file, line, name = (own or frames or [("", 0, "")])[-1]
    return Position(
        stack="\n".join(lines),
        place=f"{name} ({os.path.basename(file)}:{line})" if file else "",
        line=line,
        in_collective=_in_collective_code(*innermost[:2]),
    )


def of_thread(frame: FrameType | None) -> list[Frame]:
    """From its innermost frame; outermost first."""
    frames = []
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def occupation(main: int) -> Occupation:
    frames = sys._current_frames()
    frame = frames.pop(main, None)
    if frame is None or _SAVING in frame.f_code.co_filename:
        return Occupation.AT_WORK
    if not _in_collective_code(frame.f_code.co_filename, frame.f_lineno or 0):
        return Occupation.AT_WORK
    # Python would wait for these at exit. They write checkpoints and upload in the background.
    threading: Any = sys.modules.get("threading")
    for thread in threading.enumerate() if threading else ():
        if not thread.daemon and thread.ident in frames and not _wants_work(frames[thread.ident]):
            return Occupation.AT_WORK
    return (
        Occupation.IN_FRAMEWORK
        if _ALSO_SAVING.search(frame.f_code.co_filename)
        else Occupation.IN_COLLECTIVE
    )


def save_under_way(main: int) -> Save:
    found = Save.NONE
    for thread, innermost in sys._current_frames().items():
        names = (name for file, _, name in of_thread(innermost) if not file.startswith(OURS))
        if not any(map(_SAVES.fullmatch, names)):
            continue
        file, line = innermost.f_code.co_filename, innermost.f_lineno or 0
        waits_for_storage = _SAVING in file or _ALSO_SAVING.search(file)
        if _in_collective_code(file, line) and not waits_for_storage:
            found = Save.IN_A_COLLECTIVE if found is Save.NONE else found
        elif thread == main:
            found = Save.WRITING
        elif not _is_idle(innermost):
            return Save.IN_BACKGROUND
    return found


def _is_idle(frame: FrameType) -> bool:
    """A thread such as `save_loop` spends its life waiting for work, or in a sleep of its own."""
    return _wants_work(frame) or "sleep(" in linecache.getline(
        frame.f_code.co_filename, frame.f_lineno
    )


def _wants_work(frame: FrameType) -> bool:
    """Whether a thread is idle in a pool, or waits on a queue or an event."""
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    if file.endswith("/concurrent/futures/thread.py"):
        return name == "_worker"
    return file.endswith("/threading.py") and name == "wait"


def _in_collective_code(file: str, line: int) -> bool:
    in_mpi = "mpi4py" in sys.modules and _MPI_CALL.search(linecache.getline(file, line))
    return bool(in_mpi or _COLLECTIVE_CODE.search(file))
