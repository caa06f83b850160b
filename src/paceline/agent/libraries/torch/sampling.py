"""A few values of each tensor, at a cost that does not grow with its size."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from .models import local

T = TypeVar("T")

PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_plain(tensor: Any) -> bool:
    """Whether its bytes are simply its values, and are there."""
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def spread(items: Sequence[T], most: int) -> list[T]:
    """With the last few, since a new head comes last."""
    if len(items) <= most:
        return list(items)
    return [*items[:: -(-len(items) // (most - 4))], *items[-4:]]


def view_of(tensor: Any, count: int) -> torch.Tensor | None:
    """Values from its first to its last. None if it has none that can be read."""
    tensor = local(tensor)
    if not (is_plain(tensor) and tensor.numel() and tensor.untyped_storage().size()):
        return None
    size = tensor.numel()
    if not tensor.is_contiguous():
        size = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
    count = min(count, size)
    step = (size - 1) // max(count - 1, 1)
    if step > 1 and not step % 2:  # or it might stay in one column
        step -= 1
    last = tensor.storage_offset() + size - 1
    view: torch.Tensor = tensor.detach().as_strided((count,), (step,), last - (count - 1) * step)
    return view


def gather(views: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    """Copies, one for each device and type. It waits for no device."""
    return [torch.cat(group) for group in _grouped(views)]


def _grouped(views: Iterable[torch.Tensor | None]) -> list[list[torch.Tensor]]:
    groups: dict[object, list[torch.Tensor]] = {}
    for view in views:
        if view is not None:
            groups.setdefault((view.device, view.dtype), []).append(view)
    return list(groups.values())


def of(tensors: Sequence[Any], most: int, count: int = 4) -> list[torch.Tensor]:
    return gather(view_of(tensor, count) for tensor in spread(tensors, most))


class Sampler:
    """For the same tensors again and again. To make their views is most of the cost."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._places: list[object] = []
        self._groups: list[list[torch.Tensor]] = []

    def of(self, tensors: Sequence[Any], count: int) -> list[torch.Tensor]:
        chosen = [local(tensor) for tensor in spread(tensors, self._most)]
        places: list[object] = [(x.data_ptr(), x.shape) if is_plain(x) else None for x in chosen]
        if places != self._places:
            self._places, self._groups = places, _grouped(view_of(x, count) for x in chosen)
        return [torch.cat(group) for group in self._groups]


def to_host(sample: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """From a GPU they are there only once its stream has come this far."""
    return [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in sample]


def raw(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the host, which must outlive it. torch's own way needs numpy."""
    size = tensor.numel() * tensor.element_size()
    if not size:
        return memoryview(b"")
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")


def digest(sample: Iterable[torch.Tensor]) -> int:
    checksum = 0
    for tensor in sample:
        on_the_host = tensor.cpu().contiguous()
        checksum = zlib.crc32(raw(on_the_host), checksum)
    return checksum


def numbers(sample: Iterable[torch.Tensor]) -> list[float]:
    return [
        x for tensor in sample if not tensor.is_complex() for x in tensor.cpu().double().tolist()
    ]
