"""The agent's process: `boot.py agent ORDERS [LAUNCHER_FD]`."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys

from . import devices, guard, processes
from .coordinator import Rules
from .frameworks import torch
from .host import Host
from .log import Log
from .loop import Loop
from .masking import Mask
from .node import Node
from .orders import SIGNALS, STOP, STOP_AT_ONCE, TOKEN_VARIABLE, Orders
from .server import Server

_EXIT_CODES = {"succeeded": 0, "failed": 70, "stopped": 143}
_FDS_PER_WORKER = 12


def main(arguments: list[str]) -> None:
    orders = Orders.read(arguments[0])
    launcher = int(arguments[1]) if arguments[1:] else None
    _keep_descriptors_to_ourselves()
    guard_pipe = guard.split(SIGNALS)
    adopts_orphans = processes.adopt_orphans()

    loop = Loop()
    token = os.environ.pop(TOKEN_VARIABLE)
    env = {**os.environ, **orders.env}
    log = Log(loop, orders.log, launcher, Mask(env.get(name, "") for name in orders.secrets))
    if orders.python and orders.python != sys.executable:
        log.note(f"the workers' Python is {orders.python}")
    procs = _count_workers(orders, env, log)
    env.update(torch.job_variables(orders, procs, env))
    for name in torch.varying(env):
        env.pop(name, None)
    host = Host(loop, log, processes.Children(loop), orders, procs, env, adopts_orphans)
    _make_room_for(procs)

    server = Server(loop, Rules(1, orders.max_restarts, orders.time_limit), token)
    node = Node(host, server.address, token)
    _listen(loop, node, guard_pipe, launcher)
    try:
        loop.run()
    finally:
        processes.kill_descendants()
    assert node.verdict
    log.event(**node.verdict)
    log.close()
    sys.exit(_EXIT_CODES[node.verdict["state"]])


def _keep_descriptors_to_ourselves() -> None:
    for name in os.listdir("/dev/fd"):
        if int(name) > 2:
            with contextlib.suppress(OSError):
                os.set_inheritable(int(name), False)


def _make_room_for(procs: int) -> None:
    """Raise the open-file limit only when we must, since the workers inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 64 + procs * _FDS_PER_WORKER
    if 0 <= soft < needed:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
        )


def _count_workers(orders: Orders, env: dict[str, str], log: Log) -> int:
    found = devices.visible(env)
    count = len(found.ids)
    if orders.procs is None:
        return max(count, 1)
    if 0 < count < orders.procs:
        log.warn(
            f"{orders.procs} workers, but only {count} GPU{'s' * (count > 1)} ({found.source}). "
            f"Use --procs {count} unless the script shares devices on purpose"
        )
    return orders.procs


def _listen(loop: Loop, node: Node, guard_pipe: int, launcher: int | None) -> None:
    loop.on_signal(STOP, lambda: node.stop("asked by the user"))
    loop.on_signal(STOP_AT_ONCE, lambda: node.stop("asked by the user", at_once=True))
    loop.on_signal(signal.SIGTERM, lambda: node.stop("the agent got SIGTERM"))
    loop.on_signal(signal.SIGUSR1, lambda: node.pass_on(signal.SIGUSR1))
    loop.on_signal(signal.SIGUSR2, lambda: node.pass_on(signal.SIGUSR2))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def abandon_when_closed(fd: int, reason: str) -> None:
        def closed() -> None:
            loop.on_readable(fd, None)
            node.abandon(reason)

        loop.on_readable(fd, closed)

    abandon_when_closed(guard_pipe, "the agent's guard was killed")
    if launcher is not None:
        abandon_when_closed(launcher, "the launcher was killed")
