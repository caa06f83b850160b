"""Copies a rank's tensors into one of its slots in shared memory, or into a file."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any, Callable

import torch

from ...state.interface import Captured, Copied, Copy, Room, Shapes, State
from ...state.store.shared_memory import Slot
from . import gpu_copy, packing, sampling
from .buffers import Buffer
from .packing import Layout, Pickled

_copy_all: Any = torch._foreach_copy_

_SAMPLED = 2048
"""Tensors whose values show whether the ranks agree."""


class TensorCopier:
    """Keeps what one training's snapshots have in common: the layout and the mapped slots."""

    def __init__(self) -> None:
        self._sampler = sampling.Sampler(_SAMPLED)
        self.overlaps = True
        """Whether a copy from a GPU may run on during the next forward and backward pass."""
        self.under_way: _OverlappedCopy | None = None
        self.gpus: set[int] = set()
        """Those that held some of the last state."""
        self.buffers: dict[Slot, Buffer] = {}
        self._layouts: dict[bool, Layout] = {}
        self._shapes: tuple[Shapes, bytes] = ({}, pickle.dumps({}))

    def pack(self, state: State, shapes: Shapes, share: int, shares: int) -> TorchPacked:
        pickled = Pickled(by_field(state))
        self.gpus = {x for x in map(gpu_copy.gpu_of, pickled.tensors) if x is not None}
        is_a_snapshot = bool(shapes)
        shares = 0 if pickled.has_shards else shares
        layout = self._layouts.get(is_a_snapshot)
        if layout is None or layout.shares != shares or layout.kinds != pickled.kinds:
            layout = self._layouts[is_a_snapshot] = Layout(pickled, share, shares)
        if shapes is not self._shapes[0]:
            self._shapes = shapes, pickle.dumps(shapes)
        return TorchPacked(self, pickled, layout, packing.index(pickled, layout, self._shapes[1]))

    def sample(self, pickled: Pickled) -> list[torch.Tensor]:
        return self._sampler.of(pickled.tensors[: pickled.replicated_end], count=2)

    def copy_at_once(self, pickled: Pickled, layout: Layout, index: bytes, slot: Slot) -> bool:
        """Into any rank's slot, from any thread. Return whether it is there, and is finite."""
        if under_way := self.under_way:
            under_way.join()
        slot.clear()
        slot.write_index(index)
        buffer = self.buffers.get(slot)
        if buffer is None or buffer.size < layout.size or buffer.is_being_prepared:
            buffer = Buffer(slot, layout.size, None, at_once=True)
        with torch.no_grad():
            return buffer.lay_out(layout) and _fill(buffer, pickled, layout)

    def unmap(self) -> None:
        while self.buffers:
            self.buffers.popitem()[1].close()


class TorchPacked:
    def __init__(
        self, copier: TensorCopier, pickled: Pickled, layout: Layout, index: bytes
    ) -> None:
        self.index, self.size = index, layout.size
        self.shares, self.layout = layout.shares, layout.checksum
        self.is_on_the_host = not copier.gpus
        self._copier, self._pickled, self._layout = copier, pickled, layout

    def reserve(self, slot: Slot, may_allocate: Callable[[], bool]) -> Room:
        buffers, layout = self._copier.buffers, self._layout
        grows_quickly = False
        if slot in buffers and buffers[slot].size < layout.size:
            grows_quickly = not buffers[slot].has_served  # so the next would be too late as well
            buffers.pop(slot).close()
        if slot not in buffers:
            if not may_allocate():
                return Room.NONE
            # State that grows, as a history does, must not cost a new mapping each time.
            size = layout.size + min(layout.size // 16, 16 << 20) + 4096
            buffers[slot] = Buffer(slot, size, min(self._copier.gpus, default=None), grows_quickly)
        if buffers[slot].is_being_prepared:
            return Room.SOON
        return Room.READY if buffers[slot].lay_out(layout) else Room.NONE

    def copy_to(self, slot: Slot) -> Copy:
        copier = self._copier
        with torch.no_grad():
            if self.is_on_the_host:
                return _HostCopy(copier, copier.buffers[slot], self._pickled, self._layout)
            copy = _OverlappedCopy(copier, copier.buffers[slot], self._pickled, self._layout)
        copier.under_way = copy
        return copy

    def examine(self) -> Copied:
        is_finite = all(are_finite(_own_weights(self._pickled, self._layout)))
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


def by_field(state: State) -> Captured:
    return Captured(*({name: part[at] for name, part in state.items()} for at in range(3)))


def _fill(buffer: Buffer, pickled: Pickled, layout: Layout) -> bool:
    """Return whether the weights are finite."""
    if buffer.views:
        _copy_all(buffer.views, [pickled.tensors[number] for number in layout.mine])
    return all(are_finite(buffer.weights))


def are_finite(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """For each device. A sum is one pass, and is not finite if any of its terms is not."""
    sums: dict[object, list[torch.Tensor]] = {}
    for x in weights:
        total = x.detach().sum(dtype=torch.float32 if x.itemsize < 4 else None)
        sums.setdefault(x.device, []).append(total)
    return [torch.stack(group).isfinite().all() for group in sums.values()]


class _HostCopy:
    def __init__(
        self, copier: TensorCopier, buffer: Buffer, pickled: Pickled, layout: Layout
    ) -> None:
        is_finite = _fill(buffer, pickled, layout)
        self._copied = Copied(is_finite, sampling.digest(copier.sample(pickled)))

    def wait(self) -> Copied:
        return self._copied


class _OverlappedCopy:
    """Once one has been torn, the training's stream waits for each at once."""

    def __init__(
        self, copier: TensorCopier, buffer: Buffer, pickled: Pickled, layout: Layout
    ) -> None:
        self._copier = copier
        self._is_finite = sampling.to_host(are_finite(_own_weights(pickled, layout)))
        self._sample = sampling.to_host(copier.sample(pickled))
        by_gpu: dict[int, tuple[list[Any], list[Any]]] = {gpu: ([], []) for gpu in copier.gpus}
        for number, target in zip(layout.mine, buffer.views):
            source = pickled.tensors[number].detach()
            if (gpu := gpu_copy.gpu_of(source)) is None:
                target.copy_(source)
            else:  # the forward pass changes buffers, so those cannot be late
                is_late = copier.overlaps and number < pickled.replicated_end
                by_gpu[gpu][is_late].append((target, source))
        self._copies = [gpu_copy.GpuCopy(gpu, *pairs) for gpu, pairs in by_gpu.items()]

    def hold_back_the_update(self) -> None:
        for copy in self._copies:
            copy.hold_back_the_update()

    def join(self) -> None:
        for copy in self._copies:
            copy.join()

    def wait(self) -> Copied:
        torn, delays = zip(*(copy.wait() for copy in self._copies))
        self._copier.overlaps = self._copier.overlaps and not any(torn)
        self._copier.under_way = None
        return Copied(all(self._is_finite), sampling.digest(self._sample), any(torn), max(delays))


def _own_weights(pickled: Pickled, layout: Layout) -> list[torch.Tensor]:
    weights = (pickled.tensors[number] for number in layout.mine if number < pickled.weights_end)
    return [tensor for tensor in weights if tensor.is_floating_point() and tensor.itemsize > 1]
