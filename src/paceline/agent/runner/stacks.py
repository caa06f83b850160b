"""A rank's stack, from its own frames or from faulthandler's dump of them."""

from __future__ import annotations

import linecache
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

from .places import OURS

DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGPROF + 1) - 1

Frame = tuple[str, int, str]

_DEEPEST = 60
_WAITING_ROOMS = re.compile(
    r"-packages/(torch/(distributed|nn/parallel|autograd)|horovod|jax|tensorflow/python)/"
    r"|/torch/distributed/"
)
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


def describe(frames: Sequence[Frame]) -> dict[str, Any]:
    """`frames` are outermost first."""
    frames = [frame for frame in frames if not frame[0].startswith((OURS, "<frozen "))][-_DEEPEST:]
    lines = ["Stack (most recent call last):"] * bool(frames)
    for file, line, name in frames:
        lines.append(f'  File "{file}", line {line}, in {name}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source[:200]}")
    own = [frame for frame in frames if not any(mark in frame[0] for mark in _LIBRARIES)]
    innermost = frames[-1] if frames else ("", 0, "")
    in_mpi = "mpi4py" in sys.modules and _MPI_CALL.search(linecache.getline(*innermost[:2]))
    file, line, name = (own or frames or [("", 0, "")])[-1]
    return {
        "stack": "\n".join(lines),
        "place": f"{name} ({os.path.basename(file)}:{line})" if file else "",
        "line": line,
        "in_collective": bool(in_mpi or _WAITING_ROOMS.search(innermost[0])),
    }
