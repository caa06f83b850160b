"""torch's `ZeroRedundancyOptimizer`, under which each parameter is updated by one rank alone.

That rank stores the parameter and its moments, and sends the parameter to the others again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ....state.interface import Captured, Restoring
from ..models import Inventory, optimized_by
from .base import Sharding, laid_out


class ZeroRedundancy(Sharding):
    is_replicated = is_in_torchs_format = False

    def __init__(self, optimizers: Sequence[Any], inventory: Inventory) -> None:
        self._optimizers, self._parameters = optimizers, inventory.parameters
        if inventory.handles:
            self.unsupported = "ZeroRedundancyOptimizer under FSDP is not covered"
        elif any(optimizer._overlap_with_ddp for optimizer in optimizers):
            self.unsupported = "ZeroRedundancyOptimizer with overlap_with_ddp is not covered"
        if self.unsupported:
            self._optimizers = []

    @property
    def layout(self) -> str:  # type: ignore[override]
        """It changes if the script adds a group."""
        owners = [[x._param_to_rank[y] for y in optimized_by(x)] for x in self._optimizers]
        return laid_out("ZeroRedundancyOptimizer", owners)

    def derived(self) -> Collection[int]:
        own = {id(x) for optimizer in self._optimizers for x in optimized_by(optimizer.optim)}
        return {id(x) for optimizer in self._optimizers for x in optimized_by(optimizer)} - own

    def spread(self) -> None:
        for optimizer in self._optimizers:
            optimizer._sync_params()

    def capture(self) -> Captured:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        groups = [
            [[names.get(id(x)) for x in group["params"]] for group in optimizer.param_groups]
            for optimizer in self._optimizers
        ]
        return Captured(own={"layout": self.layout, "groups": groups})

    def restore(self, saved: Captured, how: Restoring) -> None:
        """The groups that the script has added come first, since each is divided as it comes."""
        for optimizer, groups in zip(self._optimizers, saved.own.get("groups", ())):
            for names in groups[len(optimizer.param_groups) :]:
                if self._parameters.keys() >= set(names):
                    optimizer.add_param_group({"params": [self._parameters[x] for x in names]})
        super().restore(saved, how)
