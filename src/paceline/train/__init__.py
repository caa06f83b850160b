"""Optional helpers inside a training script. They also work under plain Python and torchrun."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.train._metric import metric

if TYPE_CHECKING:
    from paceline.train._checkpoint import Checkpoint
    from paceline.train._distribute import distribute

__all__ = ["Checkpoint", "distribute", "metric"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # these need torch, and `metric` does not
        return getattr(import_module(f"{__name__}._{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
