"""Sharded tensors outside the model, such as an average of FSDP 2's weights.

Each rank stores its own shards of those. For another number of ranks they are cut anew.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from paceline.train._changes import MisfitError


def shards_in(nest: Any) -> list[DTensor]:
    return [x for x in tree_leaves(nest) if isinstance(x, DTensor)]


def for_this_rank(by_rank: Sequence[Any], model: torch.nn.Module) -> Any:
    """Rank 0's value, with shards for the model's mesh in place of its own."""
    stored = [shards_in(x) for x in by_rank]
    meshes = {x.device_mesh.ndim: x.device_mesh for x in shards_in([*model.parameters()])}
    is_alike = len({tuple(x.shape for x in shards) for shards in stored}) == 1
    if not (is_alike and all(x.device_mesh.ndim in meshes and _is_simple(x) for x in stored[0])):
        raise MisfitError(
            f"it has sharded tensors outside the model, which cannot be cut anew. Use "
            f"{len(by_rank)} ranks, or another folder"
        )
    parts = zip(*stored)

    def recut(first: DTensor) -> DTensor:
        mesh = meshes[first.device_mesh.ndim]
        return distribute_tensor(_whole(next(parts)), mesh, first.placements, src_data_rank=None)

    return tree_map_only(DTensor, recut, by_rank[0])


def _is_simple(tensor: DTensor) -> bool:
    return [type(x) for x in tensor.placements if not x.is_replicate()] in ([], [Shard])


def _whole(by_rank: Sequence[DTensor]) -> torch.Tensor:
    first = by_rank[0]
    for axis, placement in enumerate(first.placements):
        if isinstance(placement, Shard):
            ranks = first.device_mesh.mesh.movedim(axis, -1).flatten()
            holders = ranks[: first.device_mesh.mesh.shape[axis]].tolist()
            return torch.cat([by_rank[x].to_local() for x in holders], placement.dim).detach()
    return first.to_local().detach()
