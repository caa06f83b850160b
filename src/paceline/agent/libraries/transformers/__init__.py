"""Hugging Face's `Trainer`, and those built on it, such as TRL's."""

from __future__ import annotations

from typing import Any, Callable

from ..interface import Runner
from ..wrapping import wrap
from . import logs


def attach(runner: Runner, module: Any) -> None:
    def _inner_training_loop(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return runner.train(f"{__name__}.loop", real, *args, **kwargs)

    if runner.resumes:
        wrap(getattr(module, "Trainer", None), _inner_training_loop)
    if runner.rank == 0:
        logs.follow(module, runner.logged)
