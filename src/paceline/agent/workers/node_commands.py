"""Runs `--setup` and `--health-check`, while the node has no workers."""

from __future__ import annotations

import os
import signal
from typing import Callable, NamedTuple

from ..context import AgentContext, null_input
from ..formats.protocol import NodeBroken
from ..logs.output import standard_streams
from ..system import processes, spawning
from ..system.loop import Timer

OnEnd = Callable[["NodeBroken | None"], None]

_FIRST_REMINDER = 30.0
_LONGEST_HEALTH_CHECK = 600.0


class Limit(NamedTuple):
    seconds: float | None
    option: str = "--start-timeout"


def set_up(context: AgentContext, on_end: OnEnd) -> None:
    """Call back with None, or with the message that says that the node is broken."""
    config = context.config

    def ended(broken: NodeBroken | None) -> None:
        # A server that the command left running lives as long as the job.
        context.children.lasting.update(processes.children(os.getpid()))
        on_end(broken)

    limit = Limit(config.start_timeout)
    if config.start_timeout is None and config.must_join_in_time:
        limit = Limit(config.join_timeout, "--join-timeout")
    if config.setup:
        _run(context, "--setup", config.setup, limit, ended)
    else:
        on_end(None)


def check_health(context: AgentContext, on_end: OnEnd) -> None:
    config = context.config
    if config.health_check:
        limit = Limit(config.start_timeout or _LONGEST_HEALTH_CHECK)
        _run(context, "--health-check", config.health_check, limit, on_end)
    else:
        on_end(None)


def _run(context: AgentContext, option: str, command: str, limit: Limit, on_end: OnEnd) -> None:
    env, loop = dict(context.env), context.loop
    if context.config.python and os.sep in context.config.python:
        # `pip install` must reach the workers' environment, whether or not it is activated.
        folders = [os.path.dirname(context.config.python), *os.get_exec_path(env)]
        env["PATH"] = os.pathsep.join(folders)
    out, err = standard_streams(loop, context.log, "setup", context.config.columns)
    fds = [null_input(), out.child_end, err.child_end]
    pid = spawning.spawn(["/bin/sh", "-c", command], env, fds)
    for fd in fds:
        os.close(fd)
    timers = {"limit": Timer(), "reminder": Timer()}

    def end(how: str, exit_code: int) -> None:
        for timer in timers.values():
            timer.cancel()
        out.drain()
        err.drain()
        tail = "\n".join((err.tail or out.tail).decode(errors="replace").splitlines()[-10:])
        on_end(NodeBroken(f"{option} {how}", tail, exit_code, has_workers=False) if how else None)

    def exited(code: int) -> None:
        if code < 0:
            end(f"was killed by {processes.signal_name(-code)}", 128 - code)
        else:
            end(f"exited with {code}" if code else "", code)

    def give_up() -> None:
        context.children.watch(pid, lambda _: None)  # one that hangs on a GPU may never be reaped
        processes.send(-pid, signal.SIGKILL)
        end(f"did not end within {limit.option} ({limit.seconds:g}s)", 1)

    def remind(waited: float) -> None:
        awaited = f"{option} on {context.config.name}"
        context.log.note(f"waiting for {awaited}, since {waited:g}s", awaited=awaited)
        timers["reminder"] = loop.after(waited, lambda: remind(2 * waited))

    timers["reminder"] = loop.after(_FIRST_REMINDER, lambda: remind(_FIRST_REMINDER))
    if limit.seconds:
        timers["limit"] = loop.after(limit.seconds, give_up)
    context.children.watch(pid, exited)
