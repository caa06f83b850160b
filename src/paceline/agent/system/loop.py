"""A one-thread event loop. asyncio would double the agent's start-up time."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import selectors
import signal
import threading
import time
from typing import Callable, TypeVar

T = TypeVar("T")
Callback = Callable[[], object]

_LONGEST_SLEEP = 3600.0  # epoll refuses timeouts of a few weeks
_SHORTEST_FREEZE, _JUST_NOW = 0.25, 2.0


class Timer:
    def __init__(self, callback: Callback | None = None) -> None:
        self.callback = callback

    @property
    def pending(self) -> bool:
        return self.callback is not None

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._tiebreak = itertools.count()
        self._signals: dict[int, Callback] = {}
        self._wakeup = -1
        self._is_to_stop = False
        self._woke_at = time.monotonic()
        self._frozen_for = self._thawed_at = 0.0

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._writers, fd, callback)

    def write_some(self, fd: int, unsent: bytearray, again: Callback) -> None:
        """Take from `unsent` what the pipe has room for, or all if its reader is gone."""
        try:
            del unsent[: os.write(fd, unsent)]
        except BlockingIOError:
            pass
        except OSError:
            unsent.clear()
        self.on_writable(fd, again if unsent else None)

    def after(self, delay: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._tiebreak), timer))
        return timer

    def in_a_thread(self, work: Callable[[], T], then: Callable[[T | None], None]) -> None:
        """For work that blocks. The loop calls `then` with its result, or None if it has raised."""
        ended, ending = os.pipe()
        results: list[T] = []

        def run() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                results.append(work())
            finally:
                os.close(ending)

        def done() -> None:
            self.on_readable(ended, None)
            os.close(ended)
            then(results[0] if results else None)

        self.on_readable(ended, done)
        threading.Thread(target=run, daemon=True).start()

    def on_signal(self, number: int, callback: Callback) -> None:
        """Call back from the loop, not from the handler, so that nothing is re-entered."""
        if self._wakeup < 0:
            self._wakeup, write_end = os.pipe()
            os.set_blocking(self._wakeup, False)
            os.set_blocking(write_end, False)
            signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
            self.on_readable(self._wakeup, self._dispatch_signals)
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)

    def run(self) -> None:
        while not self._is_to_stop:
            timeout = _LONGEST_SLEEP
            if self._timers:
                timeout = min(timeout, max(0.0, self._timers[0][0] - time.monotonic()))
            ready = self._selector.select(timeout)
            self._note_waking(timeout)
            # A death comes before the errors that it causes elsewhere.
            ready.sort(key=lambda item: item[0].fd != self._wakeup)
            for key, events in ready:
                if events & selectors.EVENT_READ and key.fd in self._readers:
                    self._readers[key.fd]()
                if events & selectors.EVENT_WRITE and key.fd in self._writers:
                    self._writers[key.fd]()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                timer = heapq.heappop(self._timers)[2]
                callback, timer.callback = timer.callback, None
                if callback:
                    callback()
        self._is_to_stop = False

    def stop(self) -> None:
        """Also before `run`, as when an agent starts and finds that it has been told to stop."""
        self._is_to_stop = True

    def recent_freeze(self) -> float:
        """For how long this process did not run, if that has only just ended. Otherwise 0."""
        return self._frozen_for if time.monotonic() - self._thawed_at < _JUST_NOW else 0.0

    def _note_waking(self, timeout: float) -> None:
        now = time.monotonic()
        late, self._woke_at = now - self._woke_at - timeout, now
        if late > max(_SHORTEST_FREEZE, self.recent_freeze()):
            self._frozen_for, self._thawed_at = late, now

    def _dispatch_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._wakeup, 4096):
                if number in self._signals:
                    self._signals[number]()

    def _watch(self, table: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        before = self._interest(fd)
        if callback:
            table[fd] = callback
        else:
            table.pop(fd, None)
        after = self._interest(fd)
        if after == before:
            return
        if not before:
            self._selector.register(fd, after)
        elif not after:
            self._selector.unregister(fd)
        else:
            self._selector.modify(fd, after)

    def _interest(self, fd: int) -> int:
        return (selectors.EVENT_READ if fd in self._readers else 0) | (
            selectors.EVENT_WRITE if fd in self._writers else 0
        )
