"""Tells the agent when the script's own SIGTERM handler begins, since that earns it --grace."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable

from ..emit import COOPERATIVE

_SIGTERM = 15


class _Announced:
    def __init__(self, handler: Callable[..., Any], announce: Callable[[], None]) -> None:
        self.handler = handler
        self._announce = announce

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        self._announce()
        return self.handler(number, frame)


def _plain(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Announced) else handler


def watch(tell: Callable[..., None]) -> None:
    """The script still gets its own handlers back from `signal.signal` and `getsignal`."""
    module: Any = sys.modules["_signal"]
    set_handler, get_handler = module.signal, module.getsignal

    def signal(number: int, handler: Any) -> Any:
        if number == _SIGTERM:
            tell("handler", cooperative=getattr(handler, COOPERATIVE, False) is True)
            if callable(handler):
                handler = _Announced(handler, lambda: tell("handling"))
        return _plain(set_handler(number, handler))

    module.signal = signal
    module.getsignal = lambda number: _plain(get_handler(number))
