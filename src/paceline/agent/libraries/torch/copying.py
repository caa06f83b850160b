"""Copies a rank's tensors into one of its slots in shared memory, or into a file."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any, Callable

import torch

from ...state.interface import Captured, Copied, Copy, Shapes, State
from ...state.store.shared_memory import Slot
from . import packing, sampling
from .packing import Layout, Pickled, view

_cuda: Any = torch.cuda
_copy_all: Any = torch._foreach_copy_

_SAMPLED = 2048
"""Tensors whose values show whether the ranks agree, and whether a copy was torn."""


class Copier:
    """Keeps what one training's snapshots have in common: the layout and the mapped slots."""

    def __init__(self) -> None:
        self._sampler = sampling.Sampler(_SAMPLED)
        self.overlaps = True
        """Whether a copy from a GPU may run on during the next forward and backward pass."""
        self.under_way: _CudaCopy | None = None
        self.buffers: dict[Slot, Buffer] = {}
        self._layouts: dict[bool, Layout] = {}
        self._shapes: tuple[Shapes, bytes] = ({}, pickle.dumps({}))

    def pack(self, state: State, shapes: Shapes, share: int, shares: int) -> Packed:
        fields = ({name: part[at] for name, part in state.items()} for at in range(3))
        pickled = Pickled(Captured(*fields))
        is_a_snapshot = bool(shapes)
        shares = 0 if pickled.has_shards else shares
        layout = self._layouts.get(is_a_snapshot)
        if layout is None or layout.shares != shares or layout.kinds != pickled.kinds:
            layout = self._layouts[is_a_snapshot] = Layout(pickled, share, shares)
        if shapes is not self._shapes[0]:
            self._shapes = shapes, pickle.dumps(shapes)
        return Packed(self, pickled, layout, packing.index(pickled, layout, self._shapes[1]))

    def sample(self, pickled: Pickled) -> list[torch.Tensor]:
        return self._sampler.of(pickled.tensors[: pickled.replicated_end], count=2)

    def before_the_update(self) -> None:
        if self.under_way:
            self.under_way.hold_back_the_update()

    def unmap(self) -> None:
        while self.buffers:
            self.buffers.popitem()[1].close()


class Packed:
    def __init__(self, copier: Copier, pickled: Pickled, layout: Layout, index: bytes) -> None:
        self.index, self.size = index, layout.size
        self.shares, self.layout = layout.shares, layout.checksum
        self.is_on_the_host = not any(tensor.is_cuda for tensor in pickled.tensors)
        self._copier, self._pickled, self._layout = copier, pickled, layout

    def reserve(self, slot: Slot, may_allocate: Callable[[], bool]) -> bool:
        buffers, layout = self._copier.buffers, self._layout
        if slot in buffers and buffers[slot].size < layout.size:
            buffers.pop(slot).close()
        if slot not in buffers:
            # State that grows, as a history does, must not cost a new mapping each time.
            size = layout.size + min(layout.size // 16, 16 << 20) + 4096
            try:
                if not may_allocate():
                    return False
                buffers[slot] = Buffer(slot, size, is_pinned=not self.is_on_the_host)
            except OSError:
                return False
        buffers[slot].lay_out(layout)
        return True

    def copy_to(self, slot: Slot) -> Copy:
        buffer = self._copier.buffers[slot]
        with torch.no_grad():
            if self.is_on_the_host:
                return _HostCopy(self._copier, buffer, self._pickled)
            self._copier.under_way = _CudaCopy(self._copier, buffer, self._pickled)
        return self._copier.under_way

    def examine(self) -> Copied:
        weights = _own_weights(self._pickled, self._layout)
        is_finite = all(bool(are_finite([tensor])) for tensor in weights)
        return Copied(is_finite, sampling.digest(self._copier.sample(self._pickled)))

    def as_bytes(self) -> Iterator[memoryview]:
        """It takes the memory of one tensor at a time."""
        end = 0
        for number in self._layout.mine:
            tensor = self._pickled.tensors[number].detach().cpu().contiguous()
            offset = self._layout.entries[number].offset
            yield memoryview(bytes(offset - end))
            yield sampling.raw(tensor)
            end = offset + tensor.numel() * tensor.element_size()


class Buffer:
    """A slot's memory, mapped once, with a view for each tensor that this rank copies."""

    def __init__(self, slot: Slot, size: int, is_pinned: bool) -> None:
        self.size = size
        self.views: list[torch.Tensor] = []
        self.weights: list[torch.Tensor] = []
        self._memory = slot.allocate(size)
        self._pinned_at = 0
        if is_pinned:
            address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
            _cuda.check_error(_cuda.cudart().cudaHostRegister(address, len(self._memory), 0))
            self._pinned_at = address

    def lay_out(self, layout: Layout) -> None:
        if getattr(self, "layout", None) is layout:
            return
        self.layout = layout
        self.views = [view(self._memory, layout.entries[number]) for number in layout.mine]
        self.weights = [
            torch.frombuffer(self._memory, dtype=span.dtype, count=span.length, offset=span.offset)
            for span in layout.weight_spans
            if span.length
        ]

    def close(self) -> None:
        if self._pinned_at:
            _cuda.cudart().cudaHostUnregister(self._pinned_at)
            self._pinned_at = 0


def are_finite(weights: list[torch.Tensor]) -> torch.Tensor:
    """A sum is one pass with no copy, and is not finite if any of its terms is not."""
    total = torch.zeros((), device=weights[0].device if weights else "cpu")
    for tensor in weights:
        total = total + tensor.detach().sum(dtype=torch.float32 if tensor.itemsize < 4 else None)
    return total.isfinite()


class _HostCopy:
    is_instant = True

    def __init__(self, copier: Copier, buffer: Buffer, pickled: Pickled) -> None:
        if buffer.views:
            _copy_all(buffer.views, [pickled.tensors[number] for number in buffer.layout.mine])
        self._copied = Copied(
            bool(are_finite(buffer.weights)), sampling.digest(copier.sample(pickled))
        )

    def wait(self) -> Copied:
        return self._copied


class _CudaCopy:
    """It runs on a stream of its own, during the next forward and backward pass.

    Only `Optimizer.step` waits for it. So it counts as torn if that was not called, or if a tensor
    changed before the call. From then on, the training's stream waits for each copy at once.
    """

    is_instant = False

    def __init__(self, copier: Copier, buffer: Buffer, pickled: Pickled) -> None:
        self._copier = copier
        self._pickled = pickled  # none of its tensors may be freed while it is read
        self._began, self._ended = (_cuda.Event(enable_timing=True) for _ in range(2))
        late, self._views = [], []
        for number, target in zip(buffer.layout.mine, buffer.views):
            if number >= pickled.replicated_end:  # the forward pass changes buffers
                target.copy_(pickled.tensors[number], non_blocking=True)
            else:
                late.append(pickled.tensors[number])
                self._views.append(target)
        weights = _own_weights(pickled, buffer.layout)
        (self._is_finite,) = sampling.to_host([are_finite([x for x in weights if x.is_cuda])])
        self._host_is_finite = bool(are_finite([x for x in weights if not x.is_cuda]))
        self._sample = sampling.to_host(copier.sample(pickled))
        self._checked = sampling.spread([n for n, x in enumerate(late) if x.is_contiguous()], 64)
        self._before = sampling.to_host(sampling.of([late[n] for n in self._checked], 64))
        self._late, self._versions = late, [x._version for x in late]
        stream = _cuda.Stream()
        stream.wait_stream(_cuda.current_stream())
        with _cuda.stream(stream):
            self._began.record()
            for target, source in zip(self._views, late):
                target.copy_(source, non_blocking=True)
            self._ended.record()
        self._is_held_back = self._is_torn = False
        if not copier.overlaps:
            self.hold_back_the_update()

    def hold_back_the_update(self) -> None:
        if not self._is_held_back:
            self._is_held_back = True
            self._is_torn = self._versions != [x._version for x in self._late]
            _cuda.current_stream().wait_event(self._ended)

    def wait(self) -> Copied:
        self._ended.synchronize()
        copied = sampling.of([self._views[number] for number in self._checked], 64)
        differs = sorted(map(repr, sampling.numbers(copied))) != sorted(
            map(repr, sampling.numbers(self._before))
        )
        is_torn = self._is_torn or differs or not self._is_held_back
        self._copier.overlaps = self._copier.overlaps and not is_torn
        self._copier.under_way = None
        return Copied(
            bool(self._is_finite) and self._host_is_finite,
            sampling.digest(self._sample),
            is_torn,
            self._began.elapsed_time(self._ended) / 1000,
        )


def _own_weights(pickled: Pickled, layout: Layout) -> list[torch.Tensor]:
    weights = (pickled.tensors[number] for number in layout.mine if number < pickled.weights_end)
    return [tensor for tensor in weights if tensor.is_floating_point() and tensor.itemsize > 1]
