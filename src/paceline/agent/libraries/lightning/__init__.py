"""Lightning, under either of its package names."""

from __future__ import annotations

from typing import Any, Callable

from ..interface import Runner
from ..wrapping import wrap
from .logs import LogReader
from .sigterm import AgreedSigterm


def attach(runner: Runner, module: Any) -> None:
    def _fit_impl(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return runner.train(f"{__name__}.loop", real, *args, **kwargs)

    if runner.resumes:
        wrap(getattr(module, "Trainer", None), _fit_impl)
    AgreedSigterm(runner).follow(module.__name__.removesuffix(".trainer.trainer"))
    if runner.rank == 0:
        LogReader(runner.logged).follow(getattr(module, "_LoggerConnector", None))
