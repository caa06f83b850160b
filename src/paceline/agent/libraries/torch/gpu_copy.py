"""Copies one GPU's tensors to the host, during the next forward and backward pass."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import torch

from . import sampling

_cuda: Any = torch.cuda
_copy_all: Any = torch._foreach_copy_

_PIECE = 128 << 20
"""Memory is pinned and copied in pieces, since the script's own calls wait for one to end."""
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each is a target on the host, and its source."""


def gpu_of(tensor: torch.Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def wait_for(gpu: int) -> None:
    _cuda.current_stream(gpu).synchronize()


def mark(gpu: int) -> Any:
    """An event, at the end of what the training has queued so far."""
    event = _cuda.Event(enable_timing=True)
    event.record(_cuda.current_stream(gpu))
    return event


@contextlib.contextmanager
def beside_the_training(gpus: Iterable[int]) -> Iterator[None]:
    """For a thread whose work must not queue behind a collective that never ends."""
    with contextlib.ExitStack() as stack:
        for gpu in gpus:
            _cuda.set_device(gpu)  # or this thread would make a context on GPU 0
            stack.enter_context(_cuda.stream(_side_streams(gpu)[1]))
        yield


def pieces(address: int, size: int) -> Iterator[tuple[int, int]]:
    """The address and the size of each. CUDA refuses a copy that spans two pinned ranges."""
    end = address + size
    while address < end:
        size = min(end - address, _PIECE - address % _PIECE)
        yield address, size
        address += size


def in_a_thread(work: Callable[[], None], gpu: int | None) -> threading.Thread:
    def run() -> None:
        if gpu is not None:
            _cuda.set_device(gpu)  # or this thread would make a context on GPU 0
        if gpu is not None and torch.version.cuda:  # and not ROCm
            # Or its calls would spoil a CUDA graph that the script captures meanwhile.
            mode = ctypes.byref(ctypes.c_int(_RELAXED))
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(mode)
        with contextlib.suppress(RuntimeError):  # the script will meet a GPU's failure itself
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


@functools.cache
def _side_streams(gpu: int) -> tuple[Any, Any]:
    """Made once, since torch hands out 32 in turn, and NCCL's is among them."""
    return _cuda.Stream(gpu), _cuda.Stream(gpu)


class GpuCopy:
    """Only the optimiser's update waits for it, and nothing stops a script from writing sooner.

    So the GPU sums each tensor's bytes before and after its copy. A difference means a torn copy.
    """

    def __init__(self, gpu: int, at_once: Pairs, late: Pairs) -> None:
        self._gpu, self._late = gpu, late  # none of them may be freed while it is read
        self._versions = [source._version for _, source in late]
        self._is_held_back = self._is_whole = False
        self._delays = [mark(self._gpu)]
        for targets, sources, _ in _by_piece(at_once):
            _copy_all(targets, sources, non_blocking=True)
        self._before = _on_the_host([checksum(source) for _, source in late])
        self._delays.append(mark(self._gpu))
        self._thread = in_a_thread(self._read, gpu)

    def hold_back_the_update(self) -> None:
        if not (self._is_held_back or _cuda.is_current_stream_capturing()):  # that computes nothing
            self._is_held_back = True
            self._delays.append(mark(self._gpu))
            self.join()
            self._delays.append(mark(self._gpu))

    def join(self) -> None:
        """Until nothing more is written to the host."""
        self._thread.join()

    def wait(self) -> tuple[bool, float]:
        """Whether it is torn, and for how many seconds it held up the training's stream."""
        self.join()
        self._delays[-1].synchronize()
        spans = zip(self._delays[::2], self._delays[1::2])
        delay = sum(began.elapsed_time(ended) for began, ended in spans) / 1000
        return not self._is_whole, delay

    def _read(self) -> None:
        """One piece at a time. With more in the queue, `loss.item()` would wait for them all."""
        copying, summing = _side_streams(self._gpu)
        sums: list[torch.Tensor] = []
        self._delays[1].synchronize()
        with _cuda.stream(copying):
            for targets, sources, finished in _by_piece(self._late):
                copying.synchronize()
                _copy_all(targets, sources, non_blocking=True)
                summing.wait_stream(copying)
                with _cuda.stream(summing):
                    sums += map(checksum, finished)
        with _cuda.stream(summing):
            after = _on_the_host(sums)
        summing.synchronize()
        # Weights that were swapped out and back in, as for an evaluation, have the old sums.
        is_unwritten = self._versions == [source._version for _, source in self._late]
        self._is_whole = is_unwritten and all(map(torch.equal, self._before, after))


def _by_piece(pairs: Pairs) -> Iterator[tuple[list[Any], list[Any], list[Any]]]:
    """The targets and the sources in each, and the whole sources that end there."""
    targets: list[Any] = []
    sources: list[Any] = []
    finished: list[Any] = []
    for target, source in pairs:
        sizes = [size // target.itemsize for _, size in pieces(target.data_ptr(), target.nbytes)]
        parts = [(target, source)]
        if len(sizes) > 1:
            parts = list(zip(*(torch.split(x.reshape(-1), sizes) for x in (target, source))))
        for part, of_the_source in parts:
            if targets and part.data_ptr() // _PIECE != targets[0].data_ptr() // _PIECE:
                yield targets, sources, finished
                targets, sources, finished = [], [], []
            targets.append(part)
            sources.append(of_the_source)
        finished.append(source)
    if targets:
        yield targets, sources, finished


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of integers, so that nothing is rounded away."""
    if tensor.itemsize == 4:
        return tensor.view(torch.int32).sum(dtype=torch.int32)
    raw = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    start = -raw.storage_offset() % 4
    end = start + (len(raw) - start) // 4 * 4
    if end <= start:
        return raw.sum(dtype=torch.int32)
    total = raw[start:end].view(torch.int32).sum(dtype=torch.int32)
    if end - start < len(raw):  # to sum all as bytes would first make a copy of four times the size
        total += torch.cat([raw[:start], raw[end:]]).sum(dtype=torch.int32)
    return total


def _on_the_host(sums: list[torch.Tensor]) -> list[torch.Tensor]:
    return sampling.to_host([torch.stack(sums)] if sums else [])
