"""Runs around each process of torch's `mp.spawn`, and tells the worker how that process fares.

It takes the place of the private function that such a process begins in. Without that function,
only their output shows that they are alive.
"""

from __future__ import annotations

import contextlib
import sys
import time
from importlib import import_module
from typing import Any, Callable

from ..formats.worker_messages import Ask, FromWorker, Pulse, Question, Request
from ..libraries.torch import hooks as torch_hooks
from ..system.channel import Channel
from . import ending
from .fresh_children import Call, with_our_package
from .probe import Probe
from .spawned import ChildAdvanced, ChildFailure, ChildIsARank, ChildStarted, SpawnedProcesses

MODULE = "torch.multiprocessing.spawn"

_PERIOD = 0.25
_TRACEBACK_LIMIT = 10_000  # several of them must fit into a socket's buffer


def install(spawned: SpawnedProcesses) -> None:
    module: Any = sys.modules[MODULE]
    if hasattr(module, "_wrap"):
        with contextlib.suppress(OSError, KeyError):
            module._wrap = _Entry(module._wrap, spawned.open())


class _Entry:
    def __init__(self, real: Callable[..., None], parent: Channel) -> None:
        self._real = real
        self._parent = parent

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._parent.is_open():
            return getattr, (Call(import_module, MODULE), "_wrap")
        descriptor = sys.modules["multiprocessing.reduction"].DupFd(self._parent.fd)
        return with_our_package(_in_a_fresh_interpreter, descriptor, ending.secrets).__reduce__()

    def __call__(self, function: Callable[..., Any], process: int, *rest: Any) -> None:
        child = _Child(self._parent, process)
        try:
            self._real(function, process, *rest)
        except SystemExit as request:  # torch has caught the exception, and stored its text
            child.exited(request)
            raise
        finally:
            child.probe.retire()


def _in_a_fresh_interpreter(descriptor: Any, secrets: list[str]) -> _Entry:
    ending.secrets[:] = secrets
    return _Entry(import_module(MODULE)._wrap, Channel(descriptor.detach()))


class _PulseTimer:
    """Asks a child's probe for its pulse, as the agent does a worker's."""

    def has_word(self, seconds: float) -> bool:
        return True

    def listen(self, parse: Callable[[object], Request]) -> Request:
        time.sleep(_PERIOD)
        return Ask(Question.PULSE)


class _Child:
    def __init__(self, parent: Channel, process: int) -> None:
        self._parent = parent
        self._process = process
        self._counts = (0, 0, 0)
        self._is_a_rank = False
        parent.send(ChildStarted(process))
        self.probe = vars(sys.modules["_paceline"])["probe"] = Probe(_PulseTimer(), self._on_told)
        torch_hooks.on_optimizer_step(lambda _: self.probe.stepped())
        torch_hooks.on_graph_replay(self.probe.replayed_a_graph)

    def exited(self, request: SystemExit) -> None:
        error = request.__context__
        if error is None:
            return
        found = ending.describe(error, _TRACEBACK_LIMIT)
        if torch_hooks.has_process_group() or "in init_process_group" in found.traceback:
            self._parent.send(ChildIsARank())
        self._parent.send(ChildFailure(self._process, found.message, found.traceback, found.origin))

    def _on_told(self, pulse: FromWorker) -> None:
        if not isinstance(pulse, Pulse):
            return
        if not self._is_a_rank and torch_hooks.has_process_group():
            self._is_a_rank = True
            self._parent.send(ChildIsARank())
        counts = (
            pulse.steps,
            pulse.metric_calls,
            sum(pulse.collectives.values()) + pulse.other_work,
        )
        if counts != self._counts:
            self._counts = counts
            self._parent.send(ChildAdvanced())
