"""The share of a `Checkpoint`'s folder that torch's own format cannot hold.

It is made of the same parts as a snapshot, and each rank writes its own.
"""

from __future__ import annotations

from typing import Any

from ...state.interface import Captured, Restoring
from . import models
from .arrays import TorchArrays
from .loading import Uncopied
from .trainer_loop import TorchParts


def require_the_engine(model: Any, optimizer: Any) -> None:
    """Without it, the weights that were loaded would be undone by the next step."""
    marks = (hasattr(x, name) for x in model.parameters() for name in ("ds_id", "_hp_mapping"))
    is_deepspeeds = type(optimizer).__module__.startswith("deepspeed.runtime") or any(marks)
    if is_deepspeeds and not models.is_an_engine(model):
        raise TypeError("model= must be the engine that deepspeed.initialize has returned")


class OwnShards:
    def __init__(self, arrays: TorchArrays, parts: TorchParts) -> None:
        self._arrays, self._parts, self._sharding = arrays, parts, arrays.sharding
        if self._sharding.unsupported:
            raise ValueError(
                f"Checkpoint cannot save this training, since {self._sharding.unsupported}. Let "
                "the script save by itself, and use --resume-from"
            )
        self.differs_by_rank = not self._sharding.is_replicated

    def capture(self) -> dict[str, Any]:
        """Its tensors are not copies."""
        weights, moments = self._parts.weights.capture(), self._parts.moments.capture()
        whole = models.parameters(self._arrays.model)  # torch's format holds those
        frozen = {name: x for name, x in weights.replicated.items() if x.tensor is not whole[name]}
        return {
            "sharding": _plain(self._sharding.capture()),
            "weights": _plain(weights._replace(replicated=frozen)),
            "moments": _plain(moments),
        }

    def restore(self, stored: dict[str, Any]) -> None:
        """On every rank. Raises `ValueError` if it does not fit."""
        how = Restoring(is_own=True, is_asked_for=True, note=lambda _: None)
        for part in (self._sharding, self._parts.weights, self._parts.moments):
            part.restore(Captured(*stored[part.name]), how)
        self._sharding.spread()


def _plain(value: Any) -> Any:
    """A file must name none of our classes."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, Captured):
        return [_plain(item) for item in value]
    return value.tensor if type(value) is Uncopied else value
