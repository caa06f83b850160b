"""The runner as the libraries' adapters see it. It never imports a library itself."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any, Callable

from ..formats.worker_messages import FromWorker, HandlerSet, Meeting, RunScript, Tell
from ..libraries.logged_values import Values
from ..libraries.torch.lone_ranks import LoneRanks
from ..libraries.torch.store import StoreKeeper
from . import ending
from .probe import Probe
from .resuming import Resuming


class Hooks:
    def __init__(
        self,
        greeting: RunScript,
        tell: Tell,
        stepped: Callable[[], None],
        resuming: Resuming,
        probe: Probe,
    ) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ["WORLD_SIZE"])
        self.framework = greeting.framework
        self.resumes = resuming.options.is_on
        self.store_keeper = StoreKeeper(greeting.is_on_one_machine)
        self.traffic = probe.whereabouts.traffic
        self.losses = probe.losses.reader
        self.after_a_failure: list[Callable[[], None]] = []
        self._tell = tell
        self._stepped = stepped
        self._resuming = resuming
        self._probe = probe
        self._lone_ranks = LoneRanks(self.framework, tell)
        self._steps_left = math.inf
        self._has_failed = False

    @functools.cached_property
    def tracker_runs(self) -> Any:
        from ..libraries.trackers.runs import TrackerRuns

        steps = self._probe.steps
        return TrackerRuns(self._resuming, self.rank, lambda: steps.count, lambda: self._has_failed)

    def tell(self, message: FromWorker) -> None:
        self._tell(message)

    def succeeded(self) -> None:
        self._lone_ranks.decide()
        self._resuming.succeeded()

    def failed(self) -> None:
        self._has_failed = True
        for callback in self.after_a_failure:
            callback()

    def warn(self, text: str) -> None:
        self._resuming.warn(text)

    def logged(self, values: Values) -> None:
        self._probe.logged(values)

    def meeting(self, met: bool) -> None:
        self._lone_ranks.met()
        self._tell(Meeting(met))

    def handler_is_idle(self, is_idle: bool) -> None:
        self._tell(HandlerSet(cooperative=is_idle))

    def before_step(self, optimizer: Any) -> None:
        if self._counts(optimizer):
            self._resuming.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._counts(optimizer):
            self._steps_left -= 1
            self._resuming.after_step(optimizer)
            self._stepped()
            self._lone_ranks.stepped()

    @contextlib.contextmanager
    def counting_at_most(self, steps: int) -> Iterator[None]:
        self._steps_left = steps
        try:
            yield
        finally:
            self._steps_left = math.inf

    def replayed_a_graph(self) -> None:
        self._probe.replayed_a_graph()

    def computes(self) -> None:
        self._resuming.computes_elsewhere()

    def flush_open_files(self) -> None:
        ending.flush_open_files()

    def train(self, loop: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._resuming.train(loop, real, *args, **kwargs)

    def _counts(self, optimizer: Any) -> bool:
        """`ZeroRedundancyOptimizer` steps an optimiser of its own, and that one is counted."""
        return self._steps_left > 0 and not hasattr(optimizer, "_overlap_with_ddp")
