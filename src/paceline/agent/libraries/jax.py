"""JAX."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable

from .interface import Runner
from .torch.hooks import await_listener
from .wrapping import wrap

_LONGEST_WAIT = 20.0


def attach(runner: Runner, module: Any) -> None:
    def initialize(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner.meeting(False)
        if runner.rank:  # gRPC would sleep for a second after a refusal
            address = (os.environ.get("MASTER_ADDR", ""), int(os.environ["MASTER_PORT"]))
            await_listener(*address, _LONGEST_WAIT)
        result = real(*args, **kwargs)
        runner.meeting(True)
        return result

    def collectives(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """JAX's gloo ignores the variable, and resolves the host's name."""
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        if interface and not args and kwargs.keys() == {"distributed_client"}:
            kwargs["interface"] = interface
        return real(*args, **kwargs)

    def on_a_compilation(event: str, *_: object, **__: object) -> None:
        if "compile" in event:
            runner.computes()

    runner.after_a_failure.append(functools.partial(_leave_without_waiting, runner))
    monitoring = sys.modules.get("jax._src.monitoring")
    if runner.resumes and hasattr(monitoring, "register_event_duration_secs_listener"):
        module.monitoring.register_event_duration_secs_listener(on_a_compilation)
    if runner.framework == "jax":
        wrap(getattr(sys.modules.get("jax._src.distributed"), "State", None), initialize)
        native = sys.modules.get("jaxlib._jax") or sys.modules.get("jaxlib.xla_extension")
        wrap(native, collectives, "make_gloo_tcp_collectives")


def _leave_without_waiting(runner: Runner) -> None:
    """At exit JAX waits for all ranks, and the others will never come."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state and runner.size > 1:
        state.shutdown = lambda: None
        if client := getattr(state, "client", None):
            _keep_for_ever(client, getattr(state, "service", None))
            runner.flush_open_files()  # JAX aborts the process as soon as rank 0 is gone


def _keep_for_ever(*objects: object) -> None:
    """Their destructors would wait."""
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))
