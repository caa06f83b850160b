"""DeepSpeed, which steps its inner optimiser once for each group, and once as it sets up."""

from __future__ import annotations

from typing import Any, Callable

from .interface import Runner
from .wrapping import wrap


def attach(runner: Runner, module: Any) -> None:
    def _configure_optimizer(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with runner.counting_at_most(0):
            return real(*args, **kwargs)

    def _take_model_step(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with runner.counting_at_most(1):
            return real(*args, **kwargs)

    for wrapper in (_configure_optimizer, _take_model_step):
        wrap(getattr(module, "DeepSpeedEngine", None), wrapper)
