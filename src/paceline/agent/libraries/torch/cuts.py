"""Where in the whole tensor each of a rank's DTensor shards lies. A snapshot's index holds that."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .ranks import world_size


class Cut(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole."""
    dim: int | None
    """None if every rank has the whole."""
    start: int = 0
    length: int = 0

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(self.length if dim == self.dim else x for dim, x in enumerate(self.shape))


def of(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Cut | None:
    """None unless one dimension at most is cut, and only once, as FSDP 2 does it."""
    cutting = [x for x in placements if not x.is_replicate()]
    if not cutting:
        return Cut(tuple(shape), None)
    helpers = sys.modules.get("torch.distributed.tensor._utils")
    locate = getattr(helpers, "compute_local_shape_and_global_offset", None)
    if locate is None or [type(x).__name__ for x in cutting] != ["Shard"]:
        return None
    dim = cutting[0].dim % len(shape)
    with torch.device("cpu"):
        sizes, offsets = locate(shape, mesh, placements)
    return Cut(tuple(shape), dim, offsets[dim], sizes[dim])


def of_a_state(
    tensors: Sequence[torch.Tensor], wholes: Mapping[int, Any], replicated_end: int
) -> dict[int, Cut]:
    """By the number of the tensor. Empty if another number of ranks could not use the state.

    `wholes`: the DTensors, by the id of their shard.
    """
    meshes = {whole.device_mesh for whole in wholes.values()}
    if [mesh.size() for mesh in meshes] != [world_size()]:
        return {}
    found = {}
    for number, tensor in enumerate(tensors):
        if (whole := wholes.get(id(tensor))) is not None:
            cut = of(whole.shape, whole.device_mesh, whole.placements)
            if cut is None or cut.local_shape != tensor.shape or not tensor.is_contiguous():
                return {}
            found[number] = cut
        elif number < replicated_end and tensor.numel() > 1:  # it may be a shard of another kind
            return {}
    return found
