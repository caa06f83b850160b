"""Gives a child that is a fresh interpreter the hooks that a forked child inherits."""

from __future__ import annotations

import contextlib
import faulthandler
import operator
import os
import sys
from typing import Any, Callable

from .. import stacks
from ..imports.module_origin import OURS
from ..libraries.wrapping import wrap
from .locks import LockWatch

MODULES = (
    *("multiprocessing.spawn", "multiprocess.spawn", "billiard.spawn"),
    "joblib.externals.loky.backend.spawn",
)

# As `boot.py` does it, since a fresh interpreter has nothing of ours on its path.
_LOAD_PACKAGE = """
import sys
sys.modules.setdefault("_paceline", type(sys)("_paceline")).__path__ = [folder]
"""


class Call:
    """Unpickles as what the call returns."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._recipe = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def with_our_package(function: Callable[..., Any], *args: object) -> Call:
    load = Call(exec, _LOAD_PACKAGE, {"folder": OURS.rstrip("/")})
    return Call(operator.getitem, (load, Call(function, *args)), 1)


def equip(module: str, faults: int, locks: str) -> None:
    """Once that one of `MODULES` is loaded. `faults`: the descriptor that the agent reads."""
    set_up = with_our_package(_set_up, f"/proc/{os.getpid()}/fd/{faults}", locks)

    def get_preparation_data(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return {**real(*args, **kwargs), "paceline": set_up}

    wrap(sys.modules[module], get_preparation_data)


def _set_up(faults: str, locks: str) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(faults, os.O_WRONLY | os.O_NONBLOCK)
        faulthandler.register(stacks.DUMP_SIGNAL, fd, all_threads=False)
    LockWatch(locks)
