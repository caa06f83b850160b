"""Copies one GPU's tensors to the host, during the next forward and backward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import sampling

_cuda: Any = torch.cuda

Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each is a target on the host, and its source."""


def gpu_of(tensor: torch.Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def wait_for(gpu: int) -> None:
    _cuda.current_stream(gpu).synchronize()


@functools.cache
def _side_stream(gpu: int) -> Any:
    """Only one, since torch hands out 32 in turn, and NCCL's is among them."""
    return _cuda.Stream(gpu)


class GpuCopy:
    """Only the optimiser's update waits for it, and nothing stops a script from writing sooner.

    So the GPU sums all the bytes before the copy and after it, and a difference means a torn copy.
    """

    def __init__(self, gpu: int, at_once: Pairs, late: Pairs) -> None:
        self._gpu, self._late = gpu, late  # none of them may be freed while it is read
        self._versions = [source._version for _, source in late]
        self._is_held_back = self._has_changed = False
        self._delays = [self._mark()]
        for target, source in at_once:
            target.copy_(source, non_blocking=True)
        self._before = _checksums(late)
        self._delays.append(self._mark())
        _side_stream(gpu).wait_event(self._delays[-1])
        with _cuda.stream(_side_stream(gpu)):
            self._read()
            self._ended = self._mark()

    def hold_back_the_update(self) -> None:
        # A graph may not wait for what is outside it. Its capture computes nothing in any case.
        if not (self._is_held_back or _cuda.is_current_stream_capturing()):
            self._is_held_back = True
            # Weights that were swapped out and back in, as for an evaluation, have the old sums.
            self._has_changed = self._versions != [source._version for _, source in self._late]
            self._delays.append(self._mark())
            _cuda.current_stream(self._gpu).wait_event(self._ended)
            self._delays.append(self._mark())

    def wait(self) -> tuple[bool, float]:
        """Whether it is torn, and for how many seconds it held up the training's stream."""
        self._ended.synchronize()
        self._delays[-1].synchronize()
        has_changed = self._has_changed or not all(map(torch.equal, self._before, self._after))
        spans = zip(self._delays[::2], self._delays[1::2])
        return has_changed, sum(began.elapsed_time(ended) for began, ended in spans) / 1000

    def _read(self) -> None:
        for target, source in self._late:
            target.copy_(source, non_blocking=True)
        self._after = _checksums(self._late)

    def _mark(self) -> Any:
        event = _cuda.Event(enable_timing=True)
        event.record(_cuda.current_stream(self._gpu))
        return event


def _checksums(pairs: Pairs) -> list[torch.Tensor]:
    sums = [_words(source).sum(dtype=torch.int32) for _, source in pairs]
    return sampling.to_host([torch.stack(sums)] if sums else [])


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Integers, whose sum rounds nothing away."""
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    is_aligned = not (flat.nbytes % 4 or flat.storage_offset() * flat.itemsize % 4)
    return flat.view(torch.int32 if is_aligned else torch.uint8)
