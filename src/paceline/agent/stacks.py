"""A rank's stack, from its own frames or from faulthandler's dump of them."""

from __future__ import annotations

import linecache
import os
import re
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from .formats.reports import Position
from .formats.worker_messages import Occupation, Save
from .imports.module_origin import OURS

DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGPROF + 1) - 1

MULTIPROCESSING = r"/(multiprocessing|multiprocess|billiard)/"
"""The standard package and its forks. datasets uses the second."""
PROCESS_CODE = re.compile(MULTIPROCESSING + r"process\.py$")

Frame = tuple[str, int, str]

_DEEPEST = 60
_IS_A_FUNCTION = 1  # CO_OPTIMIZED
_BRIEF_OWN, _BRIEF_INNERMOST, _BRIEF_NAMES = 4, 2, 10
_HEADING = "Stack (most recent call last):"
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
_LIBRARIES = ("-packages/", "<frozen ", "<string>", os.path.dirname(os.__file__) + os.sep)
_WAITS_FOR_WORK = re.compile(MULTIPROCESSING + r"|/(selectors|threading|socket)\.py$|/loky/")
_DUMPED = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class LiveFrame(NamedTuple):
    frame: FrameType
    line: int
    """For a frame of a traceback, where the error passed, not where it has got to since."""


def parse_dump(dump: str) -> list[Frame]:
    """The frames of the thread that got the signal, outermost first.

    If that was a library's own thread, they are the main thread's, which is printed last.
    """
    blocks = [block for block in dump.split("\n\n") if _DUMPED.search(block)][::-1]
    marked = (block for block in blocks if "Current thread" in block or "Stack (" in block)
    current = next(marked, blocks[0] if blocks else "")
    return [(file, int(line), name) for file, line, name in _DUMPED.findall(current)][::-1]


def since_the_fork(frames: Sequence[Frame]) -> Sequence[Frame]:
    """A child of multiprocessing still has its parent's frames below its own."""
    starts = [at for at, x in enumerate(frames) if PROCESS_CODE.search(x[0])]
    return frames[starts[-1] + 1 :] if starts else frames


def has_a_task(frames: Sequence[Frame]) -> bool:
    """Of a process in a pool, since the fork."""
    if not frames:
        return False
    return any(is_the_users(x[0]) for x in frames) or not _WAITS_FOR_WORK.search(frames[-1][0])


def describe(frames: Sequence[Frame]) -> Position:
    """`frames` are outermost first."""
    frames = [frame for frame in frames if not frame[0].startswith((OURS, "<frozen "))]
    if not frames:
        return Position()
    own = [frame for frame in frames if is_the_users(frame[0])]
    return Position(
        stack="\n".join([_HEADING, *map(_in_full, frames[-_DEEPEST:])]),
        place=_place((own or frames)[-1]),
        line=(own or frames)[-1][1],
        in_collective=_in_collective_code(*frames[-1][:2]),
        brief=_brief(frames),
        within=_within(frames),
    )


def _within(frames: Sequence[Frame]) -> str:
    names: list[str] = []
    for file, _, name in frames:
        if is_the_users(file):
            names = []
        elif "-packages/" in file and "/torch/" not in file:
            names.append(name)
    return " > ".join(list(dict.fromkeys(names))[-3:])


def is_the_users(file: str) -> bool:
    return not file.startswith(OURS) and not any(mark in file for mark in _LIBRARIES)


def own_place(frames: Sequence[Frame]) -> str:
    own = [frame for frame in frames if is_the_users(frame[0])]
    return _place(own[-1]) if own else ""


def _place(frame: Frame) -> str:
    file, line, name = frame
    return f"{name} ({os.path.basename(file)}:{line})"


def _in_full(frame: Frame) -> str:
    file, line, name = frame
    source = linecache.getline(file, line).strip()[:200]
    return f'  File "{file}", line {line}, in {name}' + (f"\n    {source}" if source else "")


def _brief(frames: Sequence[Frame]) -> str:
    """The user's innermost frames and the very last ones. Of all others, only the functions."""
    own = [at for at, frame in enumerate(frames) if is_the_users(frame[0])][-_BRIEF_OWN:]
    shown = {*own, *range(len(frames))[-_BRIEF_INNERMOST:]}
    lines, skipped = [_HEADING], []
    for at, frame in enumerate(frames):
        if at not in shown:
            skipped.append(frame[2])
            continue
        if names := list(dict.fromkeys(skipped)):
            if len(names) > _BRIEF_NAMES:
                names[_BRIEF_NAMES // 2 : -_BRIEF_NAMES // 2] = ["..."]
            lines.append(f"  ... through {' > '.join(names)}")
        lines.append(_in_full(frame))
        skipped = []
    return "\n".join(lines)


def live(frame: FrameType | None) -> list[LiveFrame]:
    """From a thread's innermost frame; outermost first, and without ours."""
    frames = []
    while frame:
        if not frame.f_code.co_filename.startswith(OURS):
            frames.append(LiveFrame(frame, frame.f_lineno or 0))
        frame = frame.f_back
    return frames[::-1]


def of_error(error: BaseException) -> list[LiveFrame]:
    frames, entry = [], error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(OURS):
            frames.append(LiveFrame(entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return frames


def variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the copy that it is asked for, and so a step's tensors."""
    kept = frame.f_locals
    found = dict(kept)
    is_only_the_frames = sys.getrefcount(kept) == 3  # besides ours and the call's
    is_a_copy = type(kept) is dict and frame.f_code.co_flags & _IS_A_FUNCTION
    if is_a_copy and is_only_the_frames and frame.f_trace is None:  # a debugger writes it back
        kept.clear()
    return found


def plain(frames: Sequence[LiveFrame]) -> list[Frame]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def of_thread(frame: FrameType | None) -> list[Frame]:
    """From its innermost frame; outermost first."""
    frames = []
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def occupation(main: int) -> Occupation:
    frame = sys._current_frames().get(main)
    if frame is None or _SAVING in frame.f_code.co_filename:
        return Occupation.AT_WORK
    if not _in_collective_code(frame.f_code.co_filename, frame.f_lineno or 0):
        return Occupation.AT_WORK
    if is_another_at_work(main):
        return Occupation.AT_WORK
    return (
        Occupation.IN_FRAMEWORK
        if _ALSO_SAVING.search(frame.f_code.co_filename)
        else Occupation.IN_COLLECTIVE
    )


def is_another_at_work(main: int) -> bool:
    """Of the threads that Python waits for at exit. They save and upload in the background."""
    frames = sys._current_frames()
    frames.pop(main, None)
    threading: Any = sys.modules.get("threading")
    return any(
        not thread.daemon and thread.ident in frames and not _wants_work(frames[thread.ident])
        for thread in (threading.enumerate() if threading else ())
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
