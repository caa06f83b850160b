"""Copies a rank's tensors into one of its slots in shared memory, or into a file."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch

from ...state.store.shared_memory import Slot
from .packing import Layout, Packed, view

_cuda: Any = torch.cuda
_copy_all: Any = torch._foreach_copy_


class Copied(NamedTuple):
    is_finite: bool
    background_seconds: float = 0.0


class Copy(Protocol):
    is_instant: bool
    """It has ended by the time that the script goes on."""

    def hold_back_the_update(self) -> None:
        """The optimiser is about to change the tensors."""

    def wait(self) -> Copied: ...


class Buffer:
    """A slot's memory, mapped once, with a view for each tensor that this rank copies."""

    def __init__(self, slot: Slot, layout: Layout, packed: Packed) -> None:
        self.layout = layout
        self._memory = slot.allocate(layout.size)
        self.views = [view(self._memory, layout.entries[number]) for number in layout.mine]
        self.weights = [
            torch.frombuffer(self._memory, dtype=span.dtype, count=span.length, offset=span.offset)
            for span in layout.weight_spans
            if span.length
        ]
        self.is_for_cuda = any(tensor.is_cuda for tensor in packed.tensors)
        self._pinned_at = 0
        if self.is_for_cuda:
            address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
            _cuda.check_error(_cuda.cudart().cudaHostRegister(address, len(self._memory), 0))
            self._pinned_at = address

    def start_copy(self, packed: Packed) -> Copy:
        return _CudaCopy(self, packed) if self.is_for_cuda else _HostCopy(self, packed)

    def close(self) -> None:
        if self._pinned_at:
            _cuda.cudart().cudaHostUnregister(self._pinned_at)
            self._pinned_at = 0


def _are_finite(weights: list[torch.Tensor]) -> torch.Tensor:
    """A sum is one pass with no copy, and is not finite if any of its terms is not."""
    total = torch.zeros((), device=weights[0].device if weights else "cpu")
    for tensor in weights:
        total = total + tensor.sum(dtype=torch.float32 if tensor.itemsize < 4 else None)
    return total.isfinite()


class _HostCopy:
    is_instant = True

    def __init__(self, buffer: Buffer, packed: Packed) -> None:
        if buffer.views:
            _copy_all(buffer.views, [packed.tensors[number] for number in buffer.layout.mine])
        self._is_finite = bool(_are_finite(buffer.weights))

    def hold_back_the_update(self) -> None:
        pass

    def wait(self) -> Copied:
        return Copied(self._is_finite)


class _CudaCopy:
    """It runs on a stream of its own, during the next forward and backward pass."""

    is_instant = False

    def __init__(self, buffer: Buffer, packed: Packed) -> None:
        self._packed = packed  # none of its tensors may be freed while it is read
        self._began, self._ended = (_cuda.Event(enable_timing=True) for _ in range(2))
        self._is_finite = torch.ones((), dtype=torch.bool, device="cpu").pin_memory()
        pairs = list(zip(buffer.layout.mine, buffer.views))
        for number, target in pairs:
            if number >= packed.replicated_end:  # the forward pass changes buffers
                target.copy_(packed.tensors[number], non_blocking=True)
        weights = _own_weights(packed, buffer.layout)
        self._is_finite.copy_(_are_finite([x for x in weights if x.is_cuda]), non_blocking=True)
        stream = _cuda.Stream()
        stream.wait_stream(_cuda.current_stream())
        with _cuda.stream(stream):
            self._began.record()
            for number, target in pairs:
                if number < packed.replicated_end:
                    target.copy_(packed.tensors[number], non_blocking=True)
            self._ended.record()

    def hold_back_the_update(self) -> None:
        _cuda.current_stream().wait_event(self._ended)

    def wait(self) -> Copied:
        self._ended.synchronize()
        return Copied(bool(self._is_finite), self._began.elapsed_time(self._ended) / 1000)


def _own_weights(packed: Packed, layout: Layout) -> list[torch.Tensor]:
    weights = (packed.tensors[number] for number in layout.mine if number < packed.weights_end)
    return [tensor for tensor in weights if tensor.is_floating_point() and tensor.itemsize > 1]


def has_finite_weights(packed: Packed, layout: Layout) -> bool:
    return all(bool(_are_finite([tensor])) for tensor in _own_weights(packed, layout))


def as_bytes(packed: Packed, layout: Layout) -> Iterator[memoryview]:
    """This rank's data for a file. It takes the memory of one tensor at a time."""
    end = 0
    for number in layout.mine:
        tensor, offset = packed.tensors[number].cpu().contiguous(), layout.entries[number].offset
        size = tensor.numel() * tensor.element_size()
        yield memoryview(bytes(offset - end))
        if size:  # torch itself gives its bytes only through numpy
            yield memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")
        end = offset + size
