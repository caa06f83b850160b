"""The replicated state between one step and the next update, and the evidence that it is whole."""

from __future__ import annotations

import copy
import pickle
import threading
import time
from collections.abc import Iterable
from typing import Any, Callable

import torch

from ...formats.origin import Witness
from ...state.finding import OWN
from ...state.interface import Captured, RescuedPart, Shapes, State
from ...state.store.shared_memory import Slot
from . import gpu_copy, packing, ranks, sampling
from .copying import TensorCopier, by_field
from .loading import Uncopied
from .packing import Layout, Pickled
from .steps import StepWatch

_LARGEST_BOOKMARK = 32 << 20
_SAMPLED = 48
"""Tensors. With their versions, they show a write outside the update."""


class TorchStandstill:
    """The training's thread makes it and tells it of the update. Another thread copies it.

    On a GPU the script runs ahead, and queues an update that waits for a dead peer for ever. So an
    event shows whether the update has begun, and what the host holds is set aside before it.
    """

    def __init__(
        self,
        state: State,
        own: bytes,
        sampler: sampling.Sampler,
        copier: TensorCopier,
        steps: StepWatch,
    ) -> None:
        self.own = own
        self.seconds = 0.0
        """What it has cost so far."""
        self._state = by_field(state)._replace(own=torch.empty(0, device="cpu"))
        self._copier, self._steps = copier, steps
        self._values = _leaves(self._state[:2], [])
        self._tensors = [x for x in self._values if type(x) in sampling.PLAIN]
        self._versions = [x._version for x in self._tensors]
        self.gpus = {x for x in map(gpu_copy.gpu_of, self._tensors) if x is not None}
        self._sampled = [*filter(self._stays_in_place, self._tensors)]
        self.digest = sampling.digest(sampler.of(self._sampled, count=2))  # it waits for the GPU
        self._lock = threading.Lock()
        self._pickled: Pickled | None = None
        self._update: list[Any] | None = None
        """Once the script has come to it: on each GPU, an event just before it."""
        self._is_spoilt = False
        self._made_at = time.perf_counter()
        steps.begin_an_opening()

    def before_the_update(self) -> None:
        began = time.thread_time()
        with self._lock:
            if self._update is None:
                self._is_spoilt = not (self.gpus and self._is_unwritten())
                if not self._is_spoilt:
                    self._set_aside()
                self._update = [gpu_copy.mark(gpu) for gpu in self.gpus]
        self.seconds += time.thread_time() - began

    def wait_for_the_step(self) -> float:
        """Return its whole cost. Without the wait, the next batch would be loaded meanwhile."""
        began = time.perf_counter()
        for gpu in self.gpus:
            gpu_copy.wait_for(gpu)
        loading = max(self._steps.opened_at - self._made_at, 0.0)
        return self.seconds + min(time.perf_counter() - began, loading)

    def is_whole(self) -> bool:
        with self._lock:
            if self._update is None:
                return not self._is_spoilt and self._is_unwritten()
            return not (self._is_spoilt or any(event.query() for event in self._update))

    def opening(self) -> Witness | None:
        steps = self._steps
        opening = steps.opening if steps.passes >= steps.passes_in_a_step else None
        witness = opening.result() if opening and opening.is_ready() else None
        return witness if witness and witness.losses else None

    def copy_to(
        self, slot: Slot, shapes: Shapes, share: int, shares: int, own: bytes
    ) -> RescuedPart | None:
        with self._lock:
            pickled = copy.copy(self._set_aside())
        bookmark = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        pickled.tensors = [*pickled.tensors[:-1], bookmark]
        pickled.kinds = [*pickled.kinds[:-1], (bookmark.shape, bookmark.dtype)]
        layout = Layout(pickled, share, shares)
        index = packing.index(pickled, layout, pickle.dumps(shapes))
        with gpu_copy.beside_the_training(self.gpus):
            is_finite = self._copier.copy_at_once(pickled, layout, index, slot)
            digest = sampling.digest(sampling.of(self._sampled, _SAMPLED, count=2))
        if not (is_finite and digest == self.digest and self.is_whole()):
            return None
        return RescuedPart(layout.checksum ^ digest, len(index), layout.size)

    def _stays_in_place(self, tensor: torch.Tensor) -> bool:
        return not self.gpus or gpu_copy.gpu_of(tensor) is not None

    def _is_unwritten(self) -> bool:
        is_the_same = [*map(id, _leaves(self._state[:2], []))] == [*map(id, self._values)]
        return is_the_same and [x._version for x in self._tensors] == self._versions

    def _set_aside(self) -> Pickled:
        if self._pickled is None:
            self._pickled = pickled = Pickled(self._state)
            pickled.tensors = [x if self._stays_in_place(x) else x.clone() for x in pickled.tensors]
        return self._pickled


class Bookmarker:
    def __init__(self, copier: TensorCopier) -> None:
        """`copier`: that of the snapshots."""
        self._copier, self._own_copier = copier, TensorCopier()
        self._sampler = sampling.Sampler(_SAMPLED)
        self._gpus: set[int] = set()

    def stand_still(self, capture: Callable[[], State], steps: StepWatch) -> TorchStandstill | None:
        """None if this rank's own state is too large to copy after every step, or is in doubt."""
        for gpu in self._gpus:
            gpu_copy.wait_for(gpu)
        began, state = time.thread_time(), capture()
        own = {name: Captured(own=part.own) for name, part in state.items()}
        packed = self._own_copier.pack(own, {}, 0, 1)
        if packed.size + len(packed.index) > _LARGEST_BOOKMARK:
            return None
        data = bytearray()
        for piece in packed.as_bytes():
            data += piece
        bookmark = pickle.dumps((packed.index, data))
        found = TorchStandstill(state, bookmark, self._sampler, self._copier, steps)
        found.seconds, self._gpus = time.thread_time() - began, found.gpus
        # When NCCL aborts a call, the GPU goes on with whatever the gradients hold. gloo raises.
        return found if not found.gpus or ranks.nccl_is_healthy() else None


def unpack_own(bookmark: torch.Tensor, model: torch.nn.Module | None) -> Any:
    index, data = pickle.loads(sampling.raw(bookmark))
    return packing.unpack(index, {OWN: memoryview(data)}, model).own


def _leaves(nest: Iterable[Any], found: list[Any]) -> list[Any]:
    for value in nest:
        if isinstance(value, dict):
            _leaves(value.values(), found)
        elif type(value) is list:
            _leaves(value, found)
        else:
            found.append(value.tensor if type(value) is Uncopied else value)
    return found
