"""FSDP 1, which joins the parameters of each unit into a flat one, and gives each rank a piece.

Between two steps, the model's parameters are those pieces, or views of them. So they and the
optimiser's plain state are stored as any others are, by each rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .base import Sharding, laid_out


class FlatParameters(Sharding):
    is_replicated = False

    def __init__(self, handles: Sequence[Any]) -> None:
        self._handles = handles
        flat = [handle.flat_param for handle in handles]
        self.layout = laid_out("FSDP 1", [(x._fqns, x._shard_param_infos) for x in flat])

    def spread(self) -> None:
        """After an evaluation the root keeps its gathered weights, and would use them again."""
        for handle in self._handles:
            if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
                handle.reshard(free_unsharded_flat_param=True)
