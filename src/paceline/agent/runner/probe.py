"""A thread that tells the agent how far the script is, also while the script is blocked."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
from typing import Any, Callable

from ..emit import COMPILE, STRATEGY
from . import stacks, torch_hooks
from .channel import Channel


class Probe:
    def __init__(self, channel: Channel, tell: Callable[..., None]) -> None:
        self.steps = 0
        self.awaits_distribute = STRATEGY in os.environ or COMPILE in os.environ
        self._channel = channel
        self._tell = tell
        self._main = _thread.get_ident()
        self._metrics: dict[str, float] = {}
        self._metric_calls = 0
        self._lock = _thread.allocate_lock()
        self._retired = False
        # A signal that landed on this thread would not wake the script from a sleep.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(RuntimeError):  # no thread to be had; output is then the progress
            _thread.start_new_thread(self._serve, ())  # unlike `threading`, unseen by the script
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def metric(self, values: dict[str, float]) -> None:
        """Only the latest value of each is sent, with the next pulse."""
        self._metric_calls += 1
        self._metrics.update(values)

    def check_for_distribute(self) -> None:
        """At the first step, or else at the end."""
        if self.awaits_distribute:
            self.awaits_distribute = False
            text = "--strategy and --compile do nothing here: call paceline.train.distribute(model)"
            self._tell("warning", text=text)

    def deliver(self, what: str, part: int, parts: int, data: str) -> None:
        """A part of what the function of a `paceline.call` returned or raised."""
        self._tell("value", what=what, part=part, parts=parts, data=data)

    def retire(self) -> None:
        """Stay out of torch from now on: a thread in it as Python ends aborts the process."""
        with self._lock:
            self._retired = True
        self._flush_metrics()

    def _serve(self) -> None:
        while request := self._channel.listen():
            with self._lock, contextlib.suppress(Exception):
                if self._retired:
                    return
                counts = {"steps": self.steps, "collectives": torch_hooks.collectives()}
                self._tell("pulse", **counts, metric_calls=self._metric_calls)
                self._flush_metrics()
                if request["type"] == "where":
                    self._tell("position", position=self._position())

    def _flush_metrics(self) -> None:
        values, self._metrics = self._metrics, {}
        if values:
            self._tell("metrics", values=values, step=self.steps)

    def _position(self) -> dict[str, Any]:
        frames = []
        frame = sys._current_frames().get(self._main)
        while frame:
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        return stacks.describe(frames[::-1])
