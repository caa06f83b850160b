"""Tells since when the main thread has run no Python, as when CUDA spins behind a dead peer."""

from __future__ import annotations

import sys
import time

from .. import stacks
from . import sigterm

_asked_at: set[float] = set()
"""The main thread empties it before its next instruction."""


def since(main: int) -> float | None:
    """None if it may be doing something of worth. A stack cannot tell a long call from a loop."""
    frames = stacks.of_thread(sys._current_frames().get(main))
    is_in_a_handler = any(file == sigterm.__file__ for file, _, _ in frames)
    if (is_in_a_handler and "-packages/" not in frames[-1][0]) or stacks.is_another_at_work(main):
        return None
    if not _asked_at and (ctypes := sys.modules.get("ctypes")):  # every framework imports it
        _asked_at.add(time.monotonic())
        # A callback in Python would swallow what a signal's handler raises inside it.
        api = ctypes.pythonapi
        if api.Py_AddPendingCall(api.PySet_Clear, ctypes.py_object(_asked_at)):
            _asked_at.clear()
    return min(_asked_at, default=None)
