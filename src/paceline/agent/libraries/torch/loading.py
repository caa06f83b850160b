"""Copies tensors from a snapshot's mapping to their devices, with no whole copy in between.

Nothing may keep a view of a snapshot, since its pages change when the slot is written again.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .models import local
from .sampling import is_plain

_cuda: Any = torch.cuda

_THREADS = 4
"""One alone cannot map and read pages as quickly as a GPU takes them."""
_PIECE = 8 << 20
"""In bytes. Each thread pins that much. A tensor of less than an eighth is not worth a thread."""

_Piece = tuple[torch.Tensor, torch.Tensor]
"""Bytes on a GPU, and their source."""


class Uncopied:
    """A tensor that its part wraps at a capture, and gets back so, as a source for `copy_all`.

    Any other tensor, except a weight, comes back as a copy. That would double what the part only
    copies into a tensor that is there. A sharded weight comes back as one of these too.
    """

    def __init__(self, tensor: Any, shape: Any = None, device: Any = None) -> None:
        """`shape`: the whole's, if the tensor is a bare shard. `device`: where a copy would be."""
        self.tensor, self.dtype, self.device = tensor, tensor.dtype, device
        self.shape = tensor.shape if shape is None else shape


def values_of(stored: Any) -> torch.Tensor:
    """This rank's, of a tensor, a DTensor or an `Uncopied`."""
    values: torch.Tensor = local(stored.tensor if isinstance(stored, Uncopied) else stored)
    return values


def is_like(value: Any, parameter: Any) -> bool:
    """Whether `empty_like` of the parameter would give it back its shape, strides and place."""
    if not (isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape):
        return False
    own, other = local(value), local(parameter)
    return (
        is_plain(own)
        and is_plain(other)
        and (own.device, own.stride()) == (other.device, other.stride())
        and getattr(value, "placements", None) == getattr(parameter, "placements", None)
    )


def copy_all(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Each is a target on any device, and what was stored of it. All is there when this returns."""
    by_gpu: dict[int, deque[_Piece]] = {}
    for whole, stored in pairs:
        target, source = local(whole).detach(), values_of(stored)
        if target.shape != source.shape:  # `copy_` might broadcast it
            raise ValueError(f"a tensor was {list(source.shape)}, and is now {list(target.shape)}")
        gpu = _gpu_of(target)
        if gpu is not None and (pieces := _pieces(target, source)):
            by_gpu.setdefault(gpu, deque()).extend(pieces)
        else:
            target.copy_(source)
    for gpu, queue in by_gpu.items():
        _cuda.synchronize(gpu)  # a stream of the script's may still be writing the first values
        with ThreadPoolExecutor(_THREADS) as pool:
            for thread in [pool.submit(_send, gpu, queue) for _ in range(_THREADS)]:
                thread.result()


def _gpu_of(tensor: torch.Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def _pieces(target: torch.Tensor, source: torch.Tensor) -> list[_Piece]:
    """None, unless it is large, and its bytes can go as they are."""
    order = sorted(range(source.ndim), key=lambda x: -source.stride()[x])
    target, source = target.permute(order), source.permute(order)
    is_large = source.numel() * source.element_size() >= _PIECE // 8
    is_alike = target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
    if not (is_large and is_alike and source.is_cpu):
        return []
    return list(zip(*(torch.split(x.view(-1).view(torch.uint8), _PIECE) for x in (target, source))))


def _send(gpu: int, queue: deque[_Piece]) -> None:
    _cuda.set_device(gpu)  # or this thread would make a context on GPU 0
    staging = None
    with contextlib.suppress(RuntimeError):  # CUDA keeps a failure for this thread alone
        staging = _pinned()
    while True:
        try:
            target, source = queue.popleft()
        except IndexError:
            return
        if staging is not None:  # torch's own copy would start a team of threads for each of ours
            ctypes.memmove(staging.data_ptr(), source.data_ptr(), len(source))
            source = staging[: len(source)]
        target.copy_(source)  # it blocks, so the staging is free again


def _pinned() -> torch.Tensor:
    return torch.empty(_PIECE, dtype=torch.uint8, device="cpu", pin_memory=True)
