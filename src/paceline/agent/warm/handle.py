"""The agent's side of one template process."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Sequence
from typing import Callable

from .. import processes
from ..host import Host, null_input
from ..loop import Timer
from ..output import standard_streams
from ..wire import Connection, Message

_PADDING = {"PACELINE_TEMPLATE": "x" * 2048}  # see `rebirth`
_SLOWEST_IMPORT = 300.0


class Template:
    """`on_answer` gets each of its answers, or `died` once if it ends without one."""

    def __init__(
        self, host: Host, order: Message, on_answer: Callable[[Template, Message], None]
    ) -> None:
        self.summary: Message = {}
        """Its `built` answer."""
        self.loading = ""
        self._host = host
        self._on_answer = on_answer
        self._timer = Timer()
        self._streams = standard_streams(host.loop, host.log, "warm", host.orders.columns)
        ours, theirs = socket.socketpair()
        self._carrier, carried = socket.socketpair()
        fds = [null_input(), *(stream.child_end for stream in self._streams), null_input()]
        fds += [theirs.detach(), carried.detach()]
        self._channel = Connection(host.loop, ours, self._receive, self._died, limit=64 << 20)
        self._pid = 0
        try:
            self._pid = host.children.start(host.command(), {**host.env, **_PADDING}, fds)
            host.children.lasting.add(self._pid)
            host.children.watch(self._pid, self._exited)
        except OSError:
            pass  # the channel closes; a cold worker will then report the same error properly
        finally:
            for fd in fds:
                os.close(fd)
        self._channel.send(order)

    def fork(self, workers: Sequence[Sequence[int]]) -> None:
        self._channel.send({"type": "fork", "count": len(workers)})
        self._carrier.settimeout(10)
        try:
            for fds in workers:
                socket.send_fds(self._carrier, [b"."], list(fds))
        except OSError:
            self._host.loop.after(0, lambda: self._died(""))
        self._expect_an_answer()

    def close(self) -> None:
        self._timer.cancel()
        if self._pid:
            processes.send(-self._pid, signal.SIGKILL)
        self._channel.close()
        self._carrier.close()
        for stream in self._streams:
            stream.close()

    def _receive(self, message: Message) -> None:
        self._timer.cancel()
        if message["type"] == "loading":
            self.loading = message["module"]
            self._expect_an_answer()
            return
        if message["type"] == "built":
            self.summary, self.loading = message, ""
        self._on_answer(self, message)

    def _expect_an_answer(self) -> None:
        self._timer = self._host.loop.after(_SLOWEST_IMPORT, lambda: self._died(""))

    def _exited(self, _: int) -> None:
        self._pid = 0
        self._channel.drain()
        if not self._channel.closed:  # a process that an import started holds it open
            self._died("")

    def _died(self, _: str) -> None:
        if self._carrier.fileno() >= 0:
            self._on_answer(self, {"type": "died"})
