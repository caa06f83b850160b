"""What an adapter's `attach` may ask of the runner around the script."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Callable, Protocol

from ..formats.worker_messages import FromWorker
from .logged_values import Values


class Runner(Protocol):
    rank: int
    size: int
    framework: str
    """The one that the job was started for."""
    resumes: bool
    """`--resume`."""
    store_keeper: Any
    traffic: Any
    losses: Any
    """These three are for torch alone."""
    after_a_failure: list[Callable[[], None]]
    """Called once the script has failed."""

    @property
    def tracker_runs(self) -> Any:
        """A `trackers.runs.TrackerRuns`."""

    def tell(self, message: FromWorker) -> None: ...

    def warn(self, text: str) -> None: ...

    def logged(self, values: Values) -> None: ...

    def meeting(self, met: bool) -> None:
        """The rank begins to wait for the others, or has met them."""

    def handler_is_idle(self, is_idle: bool) -> None:
        """While it is, the library's SIGTERM handler earns this rank no time after a failure."""

    def before_step(self, optimizer: Any) -> None: ...

    def after_step(self, optimizer: Any) -> None: ...

    def counting_at_most(self, steps: int) -> AbstractContextManager[None]:
        """However often an optimiser steps meanwhile."""

    def replayed_a_graph(self) -> None: ...

    def computes(self) -> None:
        """A library whose state no adapter keeps has begun to work."""

    def flush_open_files(self) -> None: ...

    def train(self, loop: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `real` through the `train` of the module that `loop` names."""


def started_for_another(runner: Runner, library: str, framework: str) -> str:
    return (
        f"the job was started for {runner.framework}, so {library} sees only one rank in each "
        f"worker. Use --framework {framework}"
    )
