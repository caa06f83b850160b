"""The agent's side of the notices: it hands them to the courier, and never waits until its end."""

from __future__ import annotations

import contextlib
import json
import os
import select
import sys
import time
from typing import Any, Callable

from ..context import AgentContext
from ..formats import codec, events
from ..formats.agent_config import BOOT
from ..system import processes, spawning
from .selection import Notice, NoticeWriter, warning_in


class Notices:
    def __init__(self, context: AgentContext, url: str | None) -> None:
        self.writer = NoticeWriter(context.config.run_id, context.config.title)
        self.leads: Callable[[], bool] = lambda: False
        """Whether this is the coordinator's node."""
        self.pass_on: Callable[[str], None] = lambda _: None
        """Takes a warning to that node."""
        self.courier: list[int] = []
        """Its pid, once it is needed."""
        self._context = context
        self._unsent = bytearray(json.dumps([context.config.on_event, url]).encode() + b"\n")
        self._to = self._from = -1
        self._problems = b""
        self._has_complained = self._is_complaining = False
        context.log.on_event = self._follow

    def hear(self, warning: str) -> None:
        """Another node's."""
        self._send(self.writer.warning(time.time(), warning))

    def close(self, ending: events.EndingEvent | None, patience: float) -> None:
        """`ending`: if this node is the one to tell of it. The event loop has stopped."""
        if ending:
            self._send(self.writer.ending(time.time(), self._masked(ending)))
        self._context.log.on_event = lambda _: None
        deadline = time.monotonic() + patience
        while self._from >= 0 and (left := deadline - time.monotonic()) > 0:
            if not self._unsent and self._to >= 0:
                self._context.loop.on_writable(self._to, None)
                os.close(self._to)
                self._to = -1
            waiting = select.poll()
            waiting.register(self._from, select.POLLIN)
            waiting.poll(1000 * (min(left, 0.01) if self._unsent else left))
            self._flush()
            self._read()
        if self._from >= 0 and not self._has_complained:
            self._complain(f"the last notices were not delivered within {patience:g}s")
        if self.courier:
            processes.kill_descendants()

    def _follow(self, event: events.Event) -> None:
        is_a_sample = isinstance(event, (events.MetricValues, events.ProgressSample))
        if is_a_sample or self._is_complaining:
            return
        event = self._masked(event)  # before any text is cut short
        notice = self.writer.add(time.time(), event)
        if self.leads():
            self._send(notice)
        elif notice and not event.key and (text := warning_in(event)):
            self.pass_on(text)

    def _masked(self, event: Any) -> Any:
        return events.parse(self._context.log.mask.message(codec.to_json(event)))

    def _send(self, notice: Notice | None) -> None:
        if notice is None:
            return
        self._unsent += json.dumps(notice).encode() + b"\n"
        try:
            if not self.courier:
                self._start_the_courier()
        except OSError as error:
            self._complain(f"no notices can be sent: {error}")
        self._flush()

    def _start_the_courier(self) -> None:
        context = self._context
        (its_input, self._to), (self._from, its_output) = os.pipe(), os.pipe()
        fds = [its_input, its_output, os.open(os.devnull, os.O_WRONLY)]
        for fd in (self._to, self._from):
            os.set_blocking(fd, False)
        context.loop.on_readable(self._from, self._read)
        try:
            command = [sys.executable, "-I", BOOT, "notices"]
            self.courier.append(spawning.spawn(command, context.env, fds))
        finally:
            for fd in fds:
                os.close(fd)
        context.children.lasting.update(self.courier)

    def _flush(self) -> None:
        if self._to >= 0:
            self._context.loop.write_some(self._to, self._unsent, self._flush)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._from, 1 << 16)
            *lines, self._problems = (self._problems + data).split(b"\n")
            for line in lines:
                self._complain(json.loads(line))
            if not data:
                self._context.loop.on_readable(self._from, None)
                os.close(self._from)
                self._from = -1

    def _complain(self, text: str) -> None:
        """It makes no notice of its own."""
        self._has_complained = self._is_complaining = True
        self._context.log.warn_once(text)
        self._is_complaining = False
