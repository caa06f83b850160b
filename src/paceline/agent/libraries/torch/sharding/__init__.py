"""One adapter for each way to divide a training's state between the ranks.

FSDP 2 needs none, since its parameters and moments are DTensors, which `packing` stores as shards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import models
from .base import Sharding
from .deepspeed import DeepSpeed
from .flat_parameters import FlatParameters
from .zero_redundancy import ZeroRedundancy

__all__ = ["Sharding", "of"]


def of(wrapped: Any, optimizers: Sequence[Any]) -> Sharding:
    """`wrapped`: the model, inside DeepSpeed's engine or FSDP's wrapper if it has one."""
    if models.is_an_engine(wrapped):
        return DeepSpeed(wrapped)
    inventory = models.Inventory(models.unwrap(wrapped))
    divided = [x for x in optimizers if models.local_optimizer(x) is not x]
    if divided:
        return ZeroRedundancy(divided, inventory)
    return FlatParameters(inventory.handles) if inventory.handles else Sharding()
