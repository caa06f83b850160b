"""Optional helpers inside a training script. They also work under plain Python and torchrun."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from paceline.train._metric import metric

if TYPE_CHECKING:
    from paceline.train._checkpoint import Checkpoint

__all__ = ["Checkpoint", "metric"]


def __getattr__(name: str) -> Any:
    if name == "Checkpoint":  # it needs torch, and `metric` does not
        from paceline.train._checkpoint import Checkpoint

        return Checkpoint
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
