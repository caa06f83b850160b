"""A thread that tells the agent how far the script is, also while the script is blocked."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from typing import Callable, Protocol

from .. import stacks
from ..emit import COMPILE, STRATEGY
from ..formats.worker_messages import (
    Ask,
    Metrics,
    Occupied,
    Paced,
    Pulse,
    Question,
    Reached,
    Request,
    Rescuing,
    Tell,
    Value,
    WarnUser,
    parse_request,
)
from ..libraries.torch import flight_recorder
from ..libraries.torch import hooks as torch_hooks
from . import caught, counters, stillness
from .loss_history import LossHistory
from .pace import Pace, PhaseSampler
from .resuming import Resuming
from .spawned import SpawnedProcesses
from .whereabouts import Whereabouts

_MOST_NAMES = 1000
_TOLD_AT_ONCE = frozenset({1, 2, 4, 8, 16, 32, 64})
"""These steps, since an attempt may be over before its first pulse."""
# Uneven, so that the samples do not fall in step with the script.
_FIRST_SAMPLES = 200
_SAMPLE_PAUSES = (0.031, 0.067, 0.043, 0.059, 0.037, 0.071, 0.047)


class Requests(Protocol):
    def has_word(self, seconds: float) -> bool: ...

    def listen(self, parse: Callable[[object], Request]) -> Request | None: ...


class Probe:
    def __init__(self, channel: Requests, tell: Tell) -> None:
        self.steps = Pace()
        self.spawned = SpawnedProcesses(tell)
        self.awaits_distribute = STRATEGY in os.environ or COMPILE in os.environ
        self.given_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.resuming: Resuming | None = None
        """None in a process of `mp.spawn`."""
        self.last_checks: list[Callable[[], None]] = []
        """Called once the script has ended well. One that raises makes it fail."""
        self.losses = LossHistory(tell, lambda: self._step() + 1)
        self._channel = channel
        self._tell = tell
        self._main = _thread.get_ident()
        self.whereabouts = Whereabouts(self._main, self.steps)
        self._graph_replays = 0
        self._metrics: dict[str, float | None] = {}
        self._own_names: set[str] = set()
        self._metric_calls = Pace()
        self._phases = PhaseSampler()
        self._modules = len(sys.modules)
        self._was_importing = False
        self._alone = os.environ.get("WORLD_SIZE", "1") == "1"
        later = itertools.cycle([4 * x for x in _SAMPLE_PAUSES])  # each takes the script's GIL
        first = itertools.islice(itertools.cycle(_SAMPLE_PAUSES), _FIRST_SAMPLES)
        self._pauses = itertools.chain(first, later)
        self._lock = _thread.allocate_lock()
        self._retired = False
        self._store_in_use = _thread.allocate_lock()
        self._store_in_use.acquire()
        self._has_too_many_names = False
        # A signal that landed on this thread would not wake the script from a sleep.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._serve, ())  # unlike `threading`, unseen by the script
        except RuntimeError:  # no thread to be had; output is then the progress
            self._release_the_store()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def metric(self, values: dict[str, float | None]) -> None:
        """Only the latest value of each is sent, with the next pulse."""
        self._metric_calls.tick()
        caught.note_progress()
        if len(self._own_names) >= _MOST_NAMES and values.keys() - self._own_names:
            values = {name: x for name, x in values.items() if name in self._own_names}
            if not self._has_too_many_names:
                self._has_too_many_names = True
                self._tell(
                    WarnUser(
                        f"metrics with new names are dropped, since there are {_MOST_NAMES} already"
                    )
                )
        self.losses.logged(values, self._step() or self._metric_calls.count)
        self._own_names.update(values)
        self._metrics.update(values)
        if self._metric_calls.count == 1:
            self._send_pace()
        if self._metric_calls.count in _TOLD_AT_ONCE and not self.steps.begun:
            self.tell_how_far(stacks.live(sys._getframe()))

    def logged(self, values: dict[str, float | None]) -> None:
        """By a library. That is no step, and gives way to the script's own `metric` of a name."""
        self.losses.logged(values, max(self._step(), 1))
        self._metrics.update({name: x for name, x in values.items() if name not in self._own_names})

    def _step(self) -> int:
        """How many are done: over all attempts, if that is known."""
        known = self.resuming.step if self.resuming else None
        return self.steps.count if known is None else known

    def stepped(self) -> None:
        self.steps.tick()
        caught.note_progress()
        if not self._alone:
            self._phases.stepped()
        if self.steps.count in _TOLD_AT_ONCE:
            self._send_pace()
            self.tell_how_far(stacks.live(sys._getframe()))

    def tell_how_far(self, frames: Sequence[stacks.LiveFrame]) -> None:
        step = self.resuming.step if self.resuming else None
        self._tell(counters.read(frames)._replace(step=step))

    def replayed_a_graph(self) -> None:
        self._graph_replays += 1

    def check_for_distribute(self) -> None:
        """At the first step, or else at the end."""
        if self.awaits_distribute:
            self.awaits_distribute = False
            text = "--strategy and --compile do nothing here: call paceline.train.distribute(model)"
            self._tell(WarnUser(text))

    def deliver(self, what: str, part: int, parts: int, data: str) -> None:
        """A part of what the function of a `paceline.call` returned or raised."""
        self._tell(Value(what, part, parts, data))

    def retire(self) -> None:
        """Stay out of torch from now on: a thread in it as Python ends aborts the process."""
        with self._lock:
            self._retired = True
        self._send_pace()
        self._flush_metrics()

    def wait_for_release(self, timeout: float) -> bool:
        """Until no rank needs the store. -1 stands for no timeout."""
        return self._store_in_use.acquire(timeout=timeout)

    def _serve(self) -> None:
        while (request := self._next_request()) is not None:
            if isinstance(request, Ask):
                with self._lock, contextlib.suppress(Exception):
                    if not self._retired:
                        self._answer(request.question)
            else:
                self._release_the_store()
        self._release_the_store()

    def _release_the_store(self) -> None:
        if self._store_in_use.locked():
            self._store_in_use.release()

    def _answer(self, question: Question) -> None:
        if question is Question.OCCUPATION:
            occupation, save = stacks.occupation(self._main), stacks.save_under_way(self._main)
            self._tell(Occupied(occupation, save, self.steps.count, stillness.since(self._main)))
            return
        if question is Question.RESCUE:
            rescue = self.resuming.rescue if self.resuming else None
            if rescue and (seconds := rescue.begin()):
                self._tell(Rescuing(seconds))
                rescue.wait()
            self._tell(Rescuing(0.0))
            return
        self.spawned.catch_up()
        pulse = Pulse(
            steps=self.steps.count,
            collectives=torch_hooks.collectives(),
            metric_calls=self._metric_calls.count,
            spawned=self.spawned.advances,
            other_work=self._other_work(),
            importing=self._has_been_importing(),
            is_blocked_in_clean_up=self.whereabouts.is_blocked_in_clean_up(),
        )
        self._tell(pulse)
        self._send_pace()
        self._flush_metrics()
        if question is Question.POSITION:
            self._tell(self.whereabouts.position()._replace(is_importing=pulse.importing))
            self._tell(self.whereabouts.current_traffic())  # last, since CUDA may block it

    def _other_work(self) -> int:
        transfers = self.whereabouts.traffic.transfers.count
        recorded = flight_recorder.activity() if torch_hooks.has_process_group() else 0
        return transfers + recorded + self._graph_replays

    def _next_request(self) -> Request | None:
        while self._phases.known and not self._channel.has_word(next(self._pauses)):
            with self._lock:
                if self._retired:
                    break
                self._phases.sample()
        return self._channel.listen(parse_request)

    def _has_been_importing(self) -> bool:
        """At any time since the last pulse."""
        frames = stacks.of_thread(sys._current_frames().get(self._main))
        importing = any(file.startswith("<frozen importlib") for file, _, _ in frames)
        lately = importing or self._was_importing or len(sys.modules) != self._modules
        self._was_importing, self._modules = importing, len(sys.modules)
        return lately

    def _send_pace(self) -> None:
        """Where no optimiser can be seen, a call of `metric` stands for a step."""
        pace = self.steps if self.steps.begun else self._metric_calls
        if pace.begun:
            self._tell(Paced(pace.reading(), self._phases.take()))
        if self.resuming and self.resuming.step is not None:
            self._tell(Reached(self.resuming.step))

    def _flush_metrics(self) -> None:
        values, self._metrics = self._metrics, {}
        if values:
            self._tell(Metrics(values, self.steps.count))
