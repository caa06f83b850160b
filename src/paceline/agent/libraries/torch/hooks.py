"""What the runner does once the script has loaded torch. It never imports torch itself.

Parts of this rest on torch's private names. Where one is missing, we do without.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any, Callable

from ...formats.traffic import Endpoint
from ..interface import Runner
from ..wrapping import wrap
from . import flight_recorder
from .replicas import ReplicaSampler

_LONGEST_WAIT = 20.0


def attach(runner: Runner, torch: Any) -> None:
    on_optimizer_step(runner.before_step, "pre")
    on_optimizer_step(runner.after_step)
    _watch_rendezvous(runner)
    on_graph_replay(runner.replayed_a_graph)
    runner.traffic.transfers.watch()
    runner.losses.follow()
    if runner.size > 1:
        replicas = ReplicaSampler(runner)
        replicas.follow()
        on_optimizer_step(replicas.before_step, "pre")
    flight_recorder.turn_on(str(getattr(torch, "__version__", "")))


def on_optimizer_step(callback: Callable[[Any], None], moment: str = "post") -> None:
    """The callback gets the optimiser. `moment` is `pre` or `post`."""
    torch: Any = sys.modules["torch"]
    register = getattr(
        sys.modules.get("torch.optim.optimizer"), f"register_optimizer_step_{moment}_hook", None
    )
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
    if register is None or is_compiling is None:
        return

    def stepped(optimizer: Any, *_: object) -> None:
        if not is_compiling():  # tracing into our callback would break the graph
            callback(optimizer)

    register(stepped)


def on_graph_replay(callback: Callable[[], None]) -> None:
    """A CUDA graph can hold a whole step, and its replay runs no hook and moves no counter."""

    def replay(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback()
        return real(*args, **kwargs)

    wrap(getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None), replay)


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def has_process_group() -> bool:
    return getattr(_world(), "default_pg", None) is not None


def collectives() -> dict[str, int]:
    """How many this rank has begun in each of its process groups."""
    counts = {}
    for group, name in list(getattr(_world(), "pg_names", {}).items()):
        with contextlib.suppress(AttributeError, RuntimeError):
            counts[str(name)] = int(group._get_sequence_number_for_group())
    return counts


def world_collectives() -> int | None:
    """How many it has begun in the group of all ranks."""
    try:
        return int(_world().default_pg._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def leave_operators_registered() -> None:
    """To take them back at exit saves nothing, and is most of what a restart would wait for."""
    unregister = getattr(sys.modules.get("torch.library"), "_del_library", None)
    finalize = getattr(sys.modules.get("weakref"), "finalize", None)
    for entry in list(getattr(finalize, "_registry", {}).values()):
        if entry.func is unregister:
            entry.atexit = False


def _watch_rendezvous(runner: Runner) -> None:
    """Tell the runner when the rank begins to wait for the others, and once all have met.

    Also connect as soon as rank 0 listens. torch's client sleeps for about half a second after a
    refusal, which is several times all the rest of a warm restart.
    """
    module, keeper = sys.modules.get("torch.distributed.rendezvous"), runner.store_keeper
    ours = (os.environ.get("MASTER_PORT"), str(runner.size))

    def _create_c10d_store(
        real: Callable[..., Any],
        hostname: str,
        port: int,
        rank: int,
        size: int,
        *args: Any,
        **kw: Any,
    ) -> Any:
        runner.traffic.note_endpoint(Endpoint(str(hostname), int(port), int(rank), int(size)))
        is_for_all, is_ours = size >= runner.size, (str(port), str(size)) == ours
        if is_for_all:
            runner.meeting(False)
            keeper.store = None  # a second group must not meet the keys of the first
        if is_ours and rank != 0:
            timeout = args[0].total_seconds() if args else _LONGEST_WAIT
            await_listener(hostname, port, min(timeout, _LONGEST_WAIT))
        # A group that is larger than the job has members elsewhere.
        serves_us_alone = rank == 0 and size <= runner.size
        private = keeper.kept_private(module, hostname, port)
        with private if serves_us_alone else contextlib.nullcontext():
            store = real(hostname, port, rank, size, *args, **kw)
        if is_ours and rank == 0 and size > 1:
            keeper.store = store
        if is_for_all:
            runner.meeting(True)
        return store

    wrap(module, _create_c10d_store)


def await_listener(hostname: str, port: int, timeout: float) -> None:
    import socket

    began = time.monotonic()
    while (waited := time.monotonic() - began) < timeout:
        try:
            socket.create_connection((hostname, port), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(min(0.001 + waited / 20, 0.05))
        except OSError:
            return
        else:
            return
