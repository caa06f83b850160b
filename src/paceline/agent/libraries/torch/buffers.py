"""A slot's memory, mapped once, with a view for each tensor that this rank copies."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import torch

from ...state.store.shared_memory import Slot
from . import gpu_copy
from .packing import Layout, view

_cuda: Any = torch.cuda

_SMALL = 64 << 20
"""In bytes. That much is ready so soon that training waits for it."""
_POPULATE_WRITE = 23  # before Linux 5.14 it fails, and the first copy maps the pages


class Buffer:
    """A thread prepares it, since to allocate and pin a large one takes many seconds."""

    def __init__(self, slot: Slot, size: int, gpu: int | None, at_once: bool) -> None:
        self.size, self._gpu = size, gpu
        self.views: list[torch.Tensor] = []
        self.weights: list[torch.Tensor] = []
        self._layout: Layout | None = None
        self._memory: mmap.mmap | None = None
        self._pinned: list[int] = []
        self._is_closed = False
        self._thread = gpu_copy.in_a_thread(lambda: self._prepare(slot, gpu is not None), gpu)
        if size <= _SMALL or at_once:
            self._thread.join()

    @property
    def has_served(self) -> bool:
        return self._layout is not None

    @property
    def is_being_prepared(self) -> bool:
        return self._thread.is_alive()

    def lay_out(self, layout: Layout) -> bool:
        """False if the system has refused the memory."""
        if self._memory is not None and self._layout is not layout:
            self._layout = layout
            self.views = [view(self._memory, layout.entries[number]) for number in layout.mine]
            self.weights = [
                torch.frombuffer(self._memory, dtype=x.dtype, count=x.length, offset=x.offset)
                for x in layout.weight_spans
                if x.length
            ]
        return self._memory is not None

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()
        if self._pinned:
            gpu_copy.in_a_thread(self._unpin, self._gpu).join()

    def _unpin(self) -> None:
        while self._pinned:
            _cuda.cudart().cudaHostUnregister(self._pinned.pop())

    def _prepare(self, slot: Slot, pins: bool) -> None:
        """Piece by piece, since the script's own calls to the kernel and to CUDA wait meanwhile."""
        try:
            self._memory = slot.allocate(self.size)
        except OSError:
            return
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        advise = ctypes.CDLL(None).madvise  # mmap's own holds the GIL
        for address, size in gpu_copy.pieces(start, self.size):
            if self._is_closed:
                return
            advise(ctypes.c_void_p(address), ctypes.c_size_t(size), _POPULATE_WRITE)
            # CUDA keeps a failure for this thread alone, and copies to unpinned memory still work.
            if pins and not int(_cuda.cudart().cudaHostRegister(address, size, 0)):
                self._pinned.append(address)
