"""A slot's memory, mapped once, with a view for each tensor that this rank copies."""

from __future__ import annotations

import ctypes
import mmap
import threading
from typing import Any

import torch

from ...state.store.shared_memory import Slot
from .packing import Layout, view

_cuda: Any = torch.cuda

_SMALL = 64 << 20
"""In bytes. That much is ready so soon that training waits for it."""
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Buffer:
    """A thread prepares it, since to allocate and pin a large one takes many seconds."""

    def __init__(self, slot: Slot, size: int, gpu: int | None) -> None:
        self.size = size
        self.views: list[torch.Tensor] = []
        self.weights: list[torch.Tensor] = []
        self._layout: Layout | None = None
        self._memory: mmap.mmap | None = None
        self._pinned_at = 0
        self._thread = threading.Thread(target=self._prepare, args=(slot, gpu), daemon=True)
        self._thread.start()
        if size <= _SMALL:
            self._thread.join()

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
        self._thread.join()
        if self._pinned_at:
            _cuda.cudart().cudaHostUnregister(self._pinned_at)
            self._pinned_at = 0

    def _prepare(self, slot: Slot, gpu: int | None) -> None:
        try:
            self._memory = slot.allocate(self.size)
        except OSError:
            return
        if gpu is None:
            return
        _cuda.set_device(gpu)  # or this thread would make a context on GPU 0
        # Or it would spoil a CUDA graph that the script captures meanwhile.
        mode = ctypes.byref(ctypes.c_int(_RELAXED))
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(mode)
        address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        # CUDA keeps a failure for this thread alone, and copies to unpinned memory still work.
        if not int(_cuda.cudart().cudaHostRegister(address, len(self._memory), 0)):
            self._pinned_at = address
