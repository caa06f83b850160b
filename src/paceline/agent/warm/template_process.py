"""The agent's side of one template process, and of the spare workers forked from it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from typing import Callable, NamedTuple, Union

from ..context import AgentContext, null_input
from ..formats.worker_messages import BecomeTemplate
from ..logs.output import standard_streams
from ..system import processes, spawning
from ..system.connection import Connection
from ..system.loop import Timer
from ..template import after_fork, messages

_PADDING = {after_fork.PADDING: "x" * 2048}
_SLOWEST_IMPORT, _SLOWEST_CHECK = 300.0, 60.0
_TIME_TO_EXIT = 2.0


class WorkersForked(NamedTuple):
    pids: list[int]


class Died(NamedTuple):
    """It ended, or fell silent, with no answer."""

    loading: str
    """The module to blame, if any."""
    killed: bool = False
    """From outside."""


Answer = Union[messages.Result, WorkersForked, Died]


class Template:
    def __init__(
        self,
        context: AgentContext,
        build: messages.Build,
        on_answer: Callable[[Template, Answer], None],
    ) -> None:
        self.modules = 0
        """How many it has preloaded."""
        self._loading = ""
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
        self._channel = Connection(
            context.loop,
            ours,
            messages.parse_from_template,
            self._receive,
            self._on_closed,
            limit=64 << 20,
        )
        self._pid = 0
        try:
            command = context.command_line(context.script.command)
            self._pid = spawning.spawn(command, {**context.env, **_PADDING}, fds)
            context.children.lasting.add(self._pid)
            context.children.watch(self._pid, self._exited)
        except OSError:
            pass  # the channel closes; a cold worker will then report the same error properly
        finally:
            for fd in fds:
                os.close(fd)
        self._channel.send(BecomeTemplate())
        self._channel.send(build)

    def fork_spares(self) -> None:
        """Fork the next workers ahead of need: a fork is a third of a restart."""
        if self._lines or self._channel.closed:
            return
        self._context.children.forking.add(self)
        self._channel.send(messages.Fork(self._context.procs))
        self._carrier.settimeout(10)
        try:
            for _ in range(self._context.procs):
                ours, theirs = socket.socketpair()
                self._lines.append(ours)
                with theirs:
                    socket.send_fds(self._carrier, [b"."], [theirs.fileno()])
        except OSError:
            self._context.loop.after(0, self._died)

    def request(self, workers: Sequence[Sequence[int]]) -> None:
        """Make workers with these descriptors, if the template is still fresh."""
        self._wanted = workers
        self.fork_spares()
        for pid in filter(None, (self._pid, *self._spares)):
            processes.send(pid, signal.SIGCONT)  # someone may have stopped it
        self._channel.send(messages.CheckFreshness())
        self._expect_an_answer(_SLOWEST_CHECK)

    def withdraw_request(self) -> None:
        self._wanted = ()

    def close(self) -> None:
        self._context.children.forking.discard(self)
        self._timer.cancel()
        if self._pid:
            processes.send(-self._pid, signal.SIGKILL)
        self._channel.close()
        self._carrier.close()
        self._release_spares()
        for stream in self._streams:
            stream.close()

    def _receive(self, message: messages.FromTemplate) -> None:
        if isinstance(message, messages.Forked):
            self._spares = message.pids
            self._context.children.lasting.update(self._spares)
            self._context.children.forking.discard(self)
            return
        self._timer.cancel()
        if isinstance(message, messages.Loading):
            self._loading = message.module
            self._expect_an_answer(_SLOWEST_IMPORT)
        elif isinstance(message, messages.Fresh):
            if self._wanted:
                self._hand_over()
        else:
            if isinstance(message, messages.Built):
                self.modules, self._loading = message.modules, ""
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
            self._wanted = ()
            self._on_answer(self, WorkersForked(pids))
        elif self._retried:
            self._on_answer(self, messages.Refusal("the template could not fork"))
        else:
            self._retried = True
            self._release_spares()
            self.request(self._wanted)

    def _release_spares(self) -> None:
        """One that has no descriptors yet exits when its line closes."""
        self._spares = []
        while self._lines:
            self._lines.pop().close()

    def _expect_an_answer(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._context.loop.after(seconds, self._died)

    def _on_closed(self, _: str) -> None:
        """Its exit status is about to come, and tells whether an import is to blame."""
        self._expect_an_answer(_TIME_TO_EXIT if self._pid else 0)

    def _exited(self, code: int) -> None:
        self._pid = 0
        self._channel.drain()
        self._context.children.forking.discard(self)
        self._died(killed=-code in (signal.SIGKILL, signal.SIGTERM))

    def _died(self, killed: bool = False) -> None:
        is_closed = self._carrier.fileno() < 0
        if not is_closed:
            self._on_answer(self, Died("" if killed else self._loading, killed))


def _is_closed(line: socket.socket) -> bool:
    try:
        return not line.recv(1, socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
