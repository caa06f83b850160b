"""Keeps CUDA out of the template, and finds in one build all imports that would start it.

CUDA does not survive a fork, and only its first caller leaves a trace. An import that merely
counts the devices, as `torch.cuda.is_available()` does, gets its answer from a child process.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from typing import Any, Callable

from ..imports.module_origin import namespace
from .call_tracing import CallTracer
from .journal import REDO, ImportJournal

_STARTS_CUDA = "starts CUDA at import, which does not survive a fork"
_COUNTERS = {
    "torch._C": ("_cuda_getDeviceCount",),
    "torch.cuda": ("_device_count_nvml", "_device_count_amdsmi"),
}
# The second does the work. The first is for the callers that find it done.
_STARTERS = {"torch.cuda": ("_lazy_init",), "torch._C": ("_cuda_init",)}
_DRIVER_CALLS = ("cuInit", "cudaGetDeviceCount", "hipInit", "hipGetDeviceCount")


class CudaWatch:
    def __init__(self, journal: ImportJournal, tracer: CallTracer) -> None:
        self.started = False
        self._journal = journal
        self._tracer = tracer
        self._counts: dict[tuple[object, ...], int | None] = {}
        self._in_child = False
        self.on_loaded("ctypes")

    def on_loaded(self, name: str) -> None:
        module = sys.modules.get(name)
        if name == "ctypes" and module:
            self._watch_driver(module.CDLL)
        for function in _STARTERS.get(name, ()):
            if function in namespace(module):
                self._tracer.before(module, function, self._on_start)
        for function in _COUNTERS.get(name, ()):
            if function in namespace(module):
                real = getattr(module, function)
                self._tracer.instead(module, function, functools.partial(self._count, real))

    def _on_start(self, *_: object) -> None:
        if self._journal.stack:
            self.started = True
            self._journal.mark_unsafe(_STARTS_CUDA)

    def _watch_driver(self, library_class: Any) -> None:
        look_up = library_class.__getitem__

        def after_call(_: object, __: object, arguments: object) -> object:
            self._on_start()
            return arguments  # tells ctypes to return the result as it is

        def __getitem__(library: object, name: object) -> Any:
            function = look_up(library, name)
            if name in _DRIVER_CALLS:
                function.errcheck = after_call
            return function

        self._tracer.replace(library_class, "__getitem__", __getitem__)

    def _count(self, real: Callable[[], int]) -> int:
        if self.started or self._in_child:
            return real()
        self._tracer.read_all("counts the GPUs")
        question = (real, *self._tracer.variables.changes.items())
        if question not in self._counts:
            self._counts[question] = self._ask_a_child(real)
        count = self._counts[question]
        if count is None:
            self._on_start()
            return real()
        self._journal.add(REDO, functools.partial(_count_again, real, count))
        return count

    def _ask_a_child(self, real: Callable[[], int]) -> int | None:
        """None: it failed."""
        read_end, write_end = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                self._in_child = True
                os.write(write_end, json.dumps(real()).encode())
            finally:
                os._exit(0)
        os.close(write_end)
        with open(read_end, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(pid, 0)
        return int(answer) if answer else None


def _count_again(real: Callable[[], int], count: int) -> str | None:
    """This also starts the driver when a cold worker would, which fixes its visible devices."""
    return None if real() == count else "counted another number of GPUs when it was preloaded"
