"""TensorBoard, where a run is a folder. It serves torch's `SummaryWriter`."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import socket
import sys
import time
import weakref
from typing import Any, Callable

from ..interface import Runner
from ..wrapping import wrap
from .runs import TrackerRun, TrackerRuns

NAME = "TensorBoard"

_MONTHS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_MOMENT = re.compile(rf"({_MONTHS})?\d\d+([-_:.T/]\d\d+){{2,}}|\d{{6,}}([-_.T]\d+)?")
_DATES = ("%b%d", "%m%d", "%m-%d", "%m_%d", "%m.%d", "%m/%d", "%d-%m", "%d.%m", "%d%m")
_HOUR = 3600
_FRAME = 16
"""The bytes around each event in a file."""
_LARGEST_KEPT = 1024


class _File:
    def __init__(self, run: TrackerRun) -> None:
        self.run, self.size = run, 0
        """Once all that it has been given is written."""
        self.is_catching_up = False
        """It is being given what an earlier attempt logged, and did not get to write."""


def attach(runner: Runner, module: Any) -> None:
    runs: TrackerRuns = runner.tracker_runs
    files: weakref.WeakKeyDictionary[Any, _File] = weakref.WeakKeyDictionary()
    folders: dict[str, str] = {}

    def __init__(
        real: Callable[..., None], writer: Any, logdir: Any, *args: Any, **kw: Any
    ) -> None:
        if not runs.is_the_script:
            return real(writer, logdir, *args, **kw)
        asked = str(logdir) if "://" in str(logdir) else os.path.abspath(logdir)
        place = _MOMENT.sub("", asked.replace(socket.gethostname(), ""))
        folder = folders[asked] = folders.get(asked) or _choose(runs, asked, place)
        run, entries = runs.get(NAME, folder), []
        if run is None:
            run = runs.open(NAME, folder, place)
            entries = _unwritten(run)
        file = files[writer] = _File(run)
        real(writer, logdir if folder == asked else folder, *args, **kw)
        file.is_catching_up = True
        for data in entries:
            writer.add_event(module.event_pb2.Event.FromString(base64.b64decode(data)))
        file.is_catching_up = False
        return None

    def add_event(real: Callable[..., None], writer: Any, event: Any) -> None:
        file = files.get(writer)
        if file is None or not isinstance(event, module.event_pb2.Event):
            return real(writer, event)
        tags = [value.tag for value in event.summary.value] if runs.is_the_script else []
        position = file.run.position(tags) if tags and not file.is_catching_up else None
        if file.run.is_repeated(position):
            return None
        real(writer, event)
        size = event.ByteSize()
        file.size += size + _FRAME
        if tags:
            data = base64.b64encode(event.SerializeToString()) if size <= _LARGEST_KEPT else b""
            path = os.path.basename(getattr(writer, "_file_name", ""))
            file.run.journal.add(position, [path, file.size, data.decode()] if data else None)
        return None

    wrap(getattr(module, "EventFileWriter", None), __init__)
    wrap(getattr(module, "EventFileWriter", None), add_event)


def _choose(runs: TrackerRuns, asked: str, place: str) -> str:
    """A name that the user has chosen stays."""
    is_typed = any(os.path.basename(asked) in word for word in sys.argv[1:])
    if is_typed or not _is_named_after_the_time(asked) or runs.was_open(NAME, asked):
        return asked
    earlier = runs.to_continue(NAME, place)
    if not (earlier and os.path.isdir(earlier)):
        return asked
    with contextlib.suppress(OSError):  # the script may put other files there
        os.makedirs(asked, exist_ok=True)
    runs.note(f"TensorBoard's run goes on in {earlier}")
    return earlier


def _is_named_after_the_time(folder: str) -> bool:
    moments = [time.time(), time.time() - _HOUR]  # the script may have made the name a while ago
    days = [clock(x) for x in moments for clock in (time.localtime, time.gmtime)]
    signs = [time.strftime(form, day) for form in _DATES for day in days]
    signs += [str(int(x))[:6] for x in moments]
    return any(sign in found[0] for found in _MOMENT.finditer(folder) for sign in signs)


def _unwritten(run: TrackerRun) -> list[str]:
    """The events that an earlier attempt gave to its writer, and that its file lacks."""
    entries, sizes = list(run.journal.entries), {}
    for name in {name for name, _, _ in entries}:
        with contextlib.suppress(OSError):
            sizes[name] = os.path.getsize(os.path.join(run.journal.owner.id, name))
    run.journal.entries.clear()
    run.journal.write()
    return [data for name, end, data in entries if end > sizes.get(name, end)]
