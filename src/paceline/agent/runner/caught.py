"""Finds the exception that a wrapper, such as Hydra's or click's, has turned into `sys.exit`."""

from __future__ import annotations

import sys
import traceback

from . import sigterm

_SURVIVED = "_paceline_survived"


def note_progress() -> None:
    """A script that trains on inside an `except` block has got over that exception."""
    error = sys.exc_info()[1]
    if error is not None:
        # Marked and not kept: its frames may hold the tensors that ran the device out of memory.
        vars(error)[_SURVIVED] = True


def survived(error: BaseException) -> bool:
    return _SURVIVED in vars(error)


def behind(request: SystemExit) -> BaseException | None:
    """The exception that the script was handling when it asked to exit, if that is the reason."""
    error: BaseException | None = request
    seen = set()
    while error is not None and _asks_to_exit(error):
        if id(error) in seen or _came_from_sigterm(error):
            return None
        seen.add(id(error))
        error = _held_by_click(error) or error.__cause__ or error.__context__
    if error is None or survived(error):
        return None
    return error


def _asks_to_exit(error: BaseException) -> bool:
    """click and Typer exit by way of an exception of their own."""
    return isinstance(error, SystemExit) or type(error).__name__ == "Exit"


def _held_by_click(request: BaseException) -> BaseException | None:
    """click 8.5 exits after its `except` block, of which it keeps the exception's `show` method."""
    for frame, _ in traceback.walk_tb(request.__traceback__):
        if frame.f_globals.get("__name__") == "click.core":
            error = getattr(frame.f_locals.get("report"), "__self__", None)
            if isinstance(error, BaseException):
                return error
    return None


def _came_from_sigterm(error: BaseException) -> bool:
    """A handler runs wherever the signal finds the script, which may be in an `except` block."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals is vars(sigterm) for frame, _ in frames)
