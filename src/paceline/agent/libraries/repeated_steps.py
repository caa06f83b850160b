"""Lets a step that is taken again find its work on the disk already done.

A script that keeps one checkpoint deletes the last as it writes the next. Back at an earlier step,
it would fail for good over a file that it has deleted itself, or a folder that it has made.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Callable

from ..state import identity

_CALLS = (
    (os, "remove", FileNotFoundError),
    (os, "unlink", FileNotFoundError),
    (shutil, "rmtree", FileNotFoundError),
    (os, "mkdir", FileExistsError),
)
_GO_BETWEENS = ("os", "pathlib")


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Only the script's own calls are forgiven. A library may count on the error."""
    with contextlib.ExitStack() as stack:
        for module, name, error in _CALLS:
            real = getattr(module, name)
            stack.callback(setattr, module, name, real)
            setattr(module, name, _forgiven(real, error))
        yield


def _forgiven(real: Callable[..., Any], error: type[OSError]) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except error:
            caller: FrameType | None = sys._getframe(1)
            while caller and caller.f_globals.get("__name__", "").partition(".")[0] in _GO_BETWEENS:
                caller = caller.f_back
            if not (caller and identity.is_the_scripts(caller.f_code.co_filename)):
                raise
        return None

    return call
