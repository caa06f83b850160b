"""The agent's side of one template process, and of the spare workers forked from it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from typing import Callable

from ..context import AgentContext, null_input
from ..logs.output import standard_streams
from ..system import processes
from ..system.connection import Connection, Message
from ..system.loop import Timer
from ..template import after_fork

_PADDING = {after_fork.PADDING: "x" * 2048}
_SLOWEST_IMPORT = 300.0


class Template:
    """`on_answer` gets each of its answers, or `died` once if it ends without one."""

    def __init__(
        self, context: AgentContext, order: Message, on_answer: Callable[[Template, Message], None]
    ) -> None:
        self.summary: Message = {}
        """Its `built` answer."""
        self.loading = ""
        self._context = context
        self._on_answer = on_answer
        self._timer = Timer()
        self._lines: list[socket.socket] = []
        self._spares: list[int] = []
        self._wanted: Sequence[Sequence[int]] = ()
        self._retried = False
        self._streams = standard_streams(context.loop, context.log, "warm", context.config.columns)
        ours, theirs = socket.socketpair()
        self._carrier, carried = socket.socketpair()
        fds = [null_input(), *(stream.child_end for stream in self._streams), null_input()]
        fds += [theirs.detach(), carried.detach()]
        self._channel = Connection(context.loop, ours, self._receive, self._died, limit=64 << 20)
        self._pid = 0
        try:
            command = context.command_line(context.config.command)
            self._pid = context.children.start(command, {**context.env, **_PADDING}, fds)
            context.children.lasting.add(self._pid)
            context.children.watch(self._pid, self._exited)
        except OSError:
            pass  # the channel closes; a cold worker will then report the same error properly
        finally:
            for fd in fds:
                os.close(fd)
        self._channel.send(order)

    def fork_spares(self) -> None:
        """Fork the next workers ahead of need: a fork is a third of a restart."""
        if self._lines or self._channel.closed:
            return
        self._channel.send({"type": "fork", "count": self._context.procs})
        self._carrier.settimeout(10)
        try:
            for _ in range(self._context.procs):
                ours, theirs = socket.socketpair()
                self._lines.append(ours)
                with theirs:
                    socket.send_fds(self._carrier, [b"."], [theirs.fileno()])
        except OSError:
            self._context.loop.after(0, lambda: self._died(""))

    def request(self, workers: Sequence[Sequence[int]]) -> None:
        """Make workers with these descriptors, if the template is still fresh."""
        self._wanted = workers
        self.fork_spares()
        self._channel.send({"type": "check"})
        self._expect_an_answer()

    def close(self) -> None:
        self._timer.cancel()
        if self._pid:
            processes.send(-self._pid, signal.SIGKILL)
        self._channel.close()
        self._carrier.close()
        self._release_spares()
        for stream in self._streams:
            stream.close()

    def _receive(self, message: Message) -> None:
        kind = message["type"]
        if kind == "forked":
            self._spares = message["pids"]
            self._context.children.lasting.update(self._spares)
            return
        self._timer.cancel()
        if kind == "loading":
            self.loading = message["module"]
            self._expect_an_answer()
        elif kind == "fresh":
            self._hand_over()
        else:
            if kind == "built":
                self.summary, self.loading = message, ""
            self._on_answer(self, message)

    def _hand_over(self) -> None:
        pids = self._spares
        # A spare that someone killed has closed its line.
        if len(pids) == len(self._wanted) and not any(map(_is_closed, self._lines)):
            for line, fds in zip(self._lines, self._wanted):
                with contextlib.suppress(OSError):  # it is then reported as a worker's death
                    socket.send_fds(line, [b"."], list(fds))
            self._context.children.lasting.difference_update(pids)
            self._release_spares()
            self._retried = False
            self._on_answer(self, {"type": "workers", "pids": pids})
        elif self._retried:
            self._on_answer(self, {"type": "refused", "reason": "the template could not fork"})
        else:
            self._retried = True
            self._release_spares()
            self.request(self._wanted)

    def _release_spares(self) -> None:
        """One that has no descriptors yet exits when its line closes."""
        self._spares = []
        while self._lines:
            self._lines.pop().close()

    def _expect_an_answer(self) -> None:
        self._timer = self._context.loop.after(_SLOWEST_IMPORT, lambda: self._died(""))

    def _exited(self, _: int) -> None:
        self._pid = 0
        self._channel.drain()
        if not self._channel.closed:  # a process that an import started holds it open
            self._died("")

    def _died(self, _: str) -> None:
        if self._carrier.fileno() >= 0:
            self._on_answer(self, {"type": "died"})


def _is_closed(line: socket.socket) -> bool:
    try:
        return not line.recv(1, socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
