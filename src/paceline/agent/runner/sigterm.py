"""Tells the agent when the script's own SIGTERM handler begins, since that earns it --grace.

The same place keeps a SIGCHLD handler from raising once the script is over.
"""

from __future__ import annotations

import os
import sys
from signal import SIGCHLD
from types import FrameType
from typing import Any, Callable

from .. import stacks
from ..emit import COOPERATIVE
from ..formats.worker_messages import HandlerBegan, HandlerSet, Tell
from ..libraries.torch import loaders
from ..system.channel import Channel
from . import script

_SIGTERM = 15


class _Announced:
    def __init__(self, handler: Callable[..., Any], channel: Channel, tell: Tell) -> None:
        self.handler = handler
        self._channel = channel
        self._tell = tell
        self._owner = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner and _is_in_a_loader(frame):
            os._exit(0)  # as it would a moment later, with the handler that torch gives it
        self._tell(HandlerBegan())
        self._channel.between_messages(lambda: self.handler(number, frame))


def _is_in_a_loader(frame: FrameType | None) -> bool:
    """A loader's process that has only just been forked still has the script's handler."""
    return any(file.endswith(loaders.SOURCE) for file, _, _ in stacks.of_thread(frame))


class _WhileTheScriptRuns:
    """torch's SIGCHLD handler raises wherever a loader's death finds us, also in our own report."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except RuntimeError as error:
            if any(file == script.__file__ for file, _, _ in stacks.of_thread(frame)):
                # Without our frame, since Python itself prints what is raised in a `__del__`.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise


def _plain(handler: Any) -> Any:
    return handler.handler if isinstance(handler, (_Announced, _WhileTheScriptRuns)) else handler


def watch(channel: Channel, tell: Tell) -> None:
    """The script still gets its own handlers back from `signal.signal` and `getsignal`."""
    module: Any = sys.modules["_signal"]
    set_handler, get_handler = module.signal, module.getsignal

    def signal(number: int, handler: Any) -> Any:
        if number == _SIGTERM:
            tell(HandlerSet(cooperative=getattr(handler, COOPERATIVE, False) is True))
            if callable(handler):
                handler = _Announced(handler, channel, tell)
        elif number == SIGCHLD and callable(handler):
            handler = _WhileTheScriptRuns(handler)
        return _plain(set_handler(number, handler))

    module.signal = signal
    module.getsignal = lambda number: _plain(get_handler(number))
