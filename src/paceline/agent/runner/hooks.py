"""The runner as the libraries' adapters see it. It never imports a library itself."""

from __future__ import annotations

import os
from typing import Any, Callable

from ..formats.worker_messages import Meeting, RunScript, Tell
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
        self.after_a_failure: list[Callable[[], None]] = []
        self._tell = tell
        self._stepped = stepped
        self._resuming = resuming
        self._probe = probe
        self._lone_ranks = LoneRanks(self.framework, tell)

    def succeeded(self) -> None:
        self._lone_ranks.decide()
        self._resuming.succeeded()

    def failed(self) -> None:
        for callback in self.after_a_failure:
            callback()

    def warn(self, text: str) -> None:
        self._resuming.warn(text)

    def logged(self, values: Values) -> None:
        self._probe.logged(values)

    def meeting(self, met: bool) -> None:
        self._lone_ranks.met()
        self._tell(Meeting(met))

    def before_step(self, optimizer: Any) -> None:
        self._resuming.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        self._resuming.after_step(optimizer)
        self._stepped()
        self._lone_ranks.stepped()

    def replayed_a_graph(self) -> None:
        self._probe.replayed_a_graph()

    def computes(self) -> None:
        self._resuming.computes_elsewhere()

    def flush_open_files(self) -> None:
        ending.flush_open_files()

    def train(self, loop: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._resuming.train(loop, real, *args, **kwargs)
