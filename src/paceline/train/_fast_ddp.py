"""Data parallelism with one all-reduce for a step, and no work for each parameter in backward."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_torch: Any = torch

_ONE_SHOT_BYTES = 2 << 20


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in dataclasses.fields(value)])


def _all_reduce(flat: Tensor) -> None:
    """gloo's ring takes several round trips, which for a small buffer cost more than its bytes.

    So all ranks get all copies at once, and each adds them up in the same order.
    """
    world = dist.get_world_size()
    if flat.device.type != "cpu" or flat.nbytes * world > _ONE_SHOT_BYTES:
        dist.all_reduce(flat)
        return
    copies = flat.new_empty(world, len(flat))
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(copies.view(-1), flat)
    flat.copy_(copies[0])
    for copy in copies[1:]:
        flat.add_(copy)


def _laid_out_like(parameter: Tensor, piece: Tensor) -> Tensor:
    """A fused optimiser pairs a weight with its gradient by their places in memory."""
    dense = torch.empty_like(parameter, device="meta")
    return piece.as_strided(dense.shape, dense.stride())


class _Bucket:
    """The gradients of one dtype, side by side, and after them a mark for each that exists."""

    def __init__(self, parameters: list[Tensor], wire: torch.dtype | None) -> None:
        self._parameters, self._wire = parameters, wire
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = parameters[0].new_zeros(sum(sizes) + len(sizes))
        *pieces, self._marks = self._flat.split([*sizes, len(sizes)])  # type: ignore[no-untyped-call]
        self._views = [_laid_out_like(p, piece) for piece, p in zip(pieces, parameters)]

    def average(self) -> None:
        targets, sources, missing = [], [], []
        for at, (parameter, view) in enumerate(zip(self._parameters, self._views)):
            gradient = parameter.grad
            if gradient is None:
                missing.append(at)
            elif gradient is not view:  # else backward has added to it in place
                if gradient.is_sparse:
                    raise RuntimeError("fast_ddp takes no sparse gradients. Use ddp")
                targets.append(view)
                sources.append(gradient)
                parameter.grad = view
        if sources:
            _torch._foreach_copy_(targets, sources)
        self._marks.fill_(1)
        if missing:
            _torch._foreach_zero_([self._views[at] for at in missing])
            self._marks[missing] = 0
        self._flat.div_(dist.get_world_size())  # first, so that a half-precision sum stays finite
        sent = (
            self._flat.to(self._wire)
            if self._wire and self._flat.is_floating_point()
            else self._flat
        )
        _all_reduce(sent)
        if sent is not self._flat:
            self._flat.copy_(sent)
        # One that no rank used keeps None, so that the optimiser passes it over.
        for at, used in zip(missing, self._marks[missing].tolist() if missing else ()):
            if used:
                self._parameters[at].grad = self._views[at]


class FastDdp:
    """Hooks on the model itself. The outputs' hooks ask autograd to call back when it is done."""

    def __init__(self, model: nn.Module, wire: torch.dtype | None) -> None:
        self._wire = wire
        self._parameters: list[Tensor] = list(model.parameters())  # a tied weight comes once
        self._with_buffers = [
            m for m in model.modules() if next(m.buffers(False), None) is not None
        ]
        self._layout: list[tuple[int, ...] | None] = []
        self._buckets: list[_Bucket] = []
        self._syncing = True
        self._queued_in = -1
        _broadcast([*self._parameters, *model.buffers()])
        model.register_forward_hook(_torch.compiler.disable(self._after_forward))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def _after_forward(self, model: nn.Module, inputs: object, outputs: object) -> None:
        if not (self._syncing and torch.is_grad_enabled()):
            return
        tensors = list(_tensors(outputs))
        if not tensors:
            raise TypeError(
                f"fast_ddp finds no tensor in the model's {type(outputs).__name__}. Return them in "
                "a tuple, list, dict or dataclass"
            )
        for tensor in tensors:
            if tensor.grad_fn is not None:  # a leaf would keep a hook from every step
                tensor.register_hook(self._in_backward)  # type: ignore[no-untyped-call]

    def _in_backward(self, _: Tensor) -> None:
        if (task := _torch._C._current_graph_task_id()) != self._queued_in:
            self._queued_in = task
            _torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        layout = [p.stride() if p.requires_grad else None for p in self._parameters]
        with torch.no_grad():
            if layout != self._layout:  # the first step, or layers were frozen, thawed or converted
                chosen = [p for p in self._parameters if p.requires_grad]
                self._buckets = [_Bucket(group, self._wire) for group in _by_dtype(chosen)]
                self._layout = layout
            for bucket in self._buckets:
                bucket.average()
        _broadcast([x for module in self._with_buffers for x in module.buffers(False)])


def _by_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
    groups: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())


def _broadcast(tensors: list[Tensor]) -> None:
    """Rank 0's values, past autograd, which may still hold these tensors for another backward."""
    for group in _by_dtype([tensor.data for tensor in tensors]):
        flat = torch.cat([tensor.reshape(-1) for tensor in group])
        dist.broadcast(flat, 0)
        pieces = flat.split([tensor.numel() for tensor in group])  # type: ignore[no-untyped-call]
        _torch._foreach_copy_(group, [x.view(tensor.shape) for x, tensor in zip(pieces, group)])
