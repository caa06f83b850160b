"""Quick facts about tensors of any size, found on the device that holds them."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import Tensor

from paceline.agent.libraries.torch import models

_CHUNK = 1 << 22
_SAMPLE = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local(tensor: Any) -> Tensor:
    """This rank's part."""
    part: Tensor = models.local(tensor)
    return part.detach()


def is_readable(value: Any) -> bool:
    """FSDP 1's sharded tensors, lazy ones and a quantiser's own kinds are not."""
    is_known = type(value) in (Tensor, torch.nn.Parameter) or hasattr(value, "to_local")
    return is_known and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def shard(tensor: Any) -> tuple[int, ...]:
    """Ranks for which this is equal are taken by torch to hold the same values."""
    if not hasattr(tensor, "to_local"):
        return ()
    coordinates = tensor.device_mesh.get_coordinate() or ()
    return tuple(at for at, how in zip(coordinates, tensor.placements) if not how.is_replicate())


def digest(tensor: Tensor) -> int:
    """The sum of the bits shows a change of any value, and a sample shows another order."""
    part = local(tensor)
    flat = (torch.view_as_real(part) if part.is_complex() else part).reshape(-1).contiguous()
    bits = flat.view(_INTEGERS[flat.element_size()])
    sums = [bits[at : at + _CHUNK].sum(dtype=torch.int64) for at in range(0, len(bits), _CHUNK)]
    sample = bits[:: len(bits) // _SAMPLE + 1].long()
    numbers = torch.cat([sample, *(x[None] for x in sums)]).tolist()
    return zlib.crc32(repr((list(part.shape), part.dtype, numbers)).encode())


def is_finite(tensor: Tensor, may_be_infinite: bool = False) -> bool:
    part = local(tensor)
    part = torch.view_as_real(part) if part.is_complex() else part
    if not (part.is_floating_point() and part.numel()):
        return True
    ends = torch.stack(torch.aminmax(part.float() if part.element_size() == 1 else part))
    return not ends.isnan().any() if may_be_infinite else bool(ends.isfinite().all())
