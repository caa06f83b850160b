"""Runs `--setup`, once, before any worker."""

from __future__ import annotations

import os
from typing import Callable

from ..context import AgentContext, null_input
from ..formats.protocol import NodeBroken
from ..logs.output import standard_streams
from ..system.processes import children, signal_name


def run(context: AgentContext, command: str, on_end: Callable[[NodeBroken | None], None]) -> None:
    """Call back with None, or with the message that says that the node is broken."""
    env = dict(context.env)
    if context.config.python and os.sep in context.config.python:
        # `pip install` must reach the workers' environment, whether or not it is activated.
        folders = [os.path.dirname(context.config.python), *os.get_exec_path(env)]
        env["PATH"] = os.pathsep.join(folders)
    out, err = standard_streams(context.loop, context.log, "setup", context.config.columns)
    fds = [null_input(), out.child_end, err.child_end]
    pid = context.children.start(["/bin/sh", "-c", command], env, fds)
    for fd in fds:
        os.close(fd)

    def exited(code: int) -> None:
        out.drain()
        err.drain()
        # A server that the command left running lives as long as the job.
        context.children.lasting.update(children(os.getpid()))
        if code == 0:
            on_end(None)
            return
        how = f"exited with {code}" if code > 0 else f"was killed by {signal_name(-code)}"
        tail = "\n".join(err.tail.decode(errors="replace").splitlines()[-10:])
        on_end(NodeBroken(f"--setup {how}", tail, exit_code=code if code > 0 else 128 - code))

    context.children.watch(pid, exited)
