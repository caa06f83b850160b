"""Takes a state apart into a small index and its tensors, and puts it together again.

The index is a pickle of plain types, so that it names none of our classes. In it, a number stands
for each tensor, and an `Entry` of that number says where the tensor's bytes are.
"""

from __future__ import annotations

import io
import math
import pickle
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...state.finding import OWN
from ...state.interface import Captured, Shapes
from . import cuts
from .loading import Uncopied, copy_all, values_of
from .sampling import PLAIN

_ALIGNMENT = 64


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    device: str
    share: int
    offset: int


def stored_tensor(*_: object) -> Any:
    """Stands in the pickle for a tensor. `Unpickler` puts its own function in its place."""
    raise TypeError("a snapshot's index must be read by `unpack`")


def stored_uncopied(*_: object) -> Any:
    """The same for an `Uncopied`."""
    raise TypeError("a snapshot's index must be read by `unpack`")


def stored_shard(*_: object) -> Any:
    """The same for a DTensor."""
    raise TypeError("a snapshot's index must be read by `unpack`")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.tensors: list[torch.Tensor] = []
        self.sources: list[torch.Tensor] = []
        """The same, as they were given."""
        self.wholes: dict[int, Any] = {}
        """The DTensors, by the id of their shard."""
        self._uncopied: dict[int, tuple[object, ...]] = {}
        """Their places, by id. Another part may hold the same tensor bare."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN and value.layout is torch.strided and not value.is_quantized:
            return stored_tensor, self._uncopied.get(id(value)) or self._add(value)
        if kind is Uncopied and type(value.tensor) in PLAIN:
            place = self._uncopied[id(value.tensor)] = self._add(value.tensor)
            return stored_uncopied, place
        if kind is Uncopied:
            return self._add_shard(value.tensor, Uncopied(values_of(value)))
        if kind.__name__ == "DTensor":
            return self._add_shard(value, values_of(value))
        return NotImplemented

    def _add_shard(self, whole: Any, local: object) -> Any:
        self.wholes[id(values_of(local))] = whole
        mesh = describe(whole.device_mesh)
        return stored_shard, (local, mesh, whole.placements, whole.shape, whole.stride())

    def _add(self, tensor: torch.Tensor) -> tuple[object, ...]:
        """A fused optimiser pairs elements by their place in memory, so strides are kept."""
        self.tensors.append(tensor)
        self.sources.append(tensor)
        if tensor.ndim < 4 and tensor.is_contiguous():
            return (len(self.tensors) - 1,)
        strides = tensor.stride()
        in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=lambda x: -strides[x]))
        if not in_memory_order.is_contiguous():  # it has gaps, or repeats itself
            return (len(self.tensors) - 1,)
        self.tensors[-1] = in_memory_order
        return len(self.tensors) - 1, tuple(tensor.shape), strides


class Pickled:
    """Its tensors are the training's own: first the weights, then the optimiser's and the rest."""

    def __init__(self, state: Captured) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        self.tensors, self.sources, self.wholes = pickler.tensors, pickler.sources, pickler.wholes
        pickler.dump(state.weights)
        self.weights_end = len(self.tensors)
        pickler.dump(state.replicated)
        self.replicated_end = len(self.tensors)
        self.has_shards = bool(self.wholes)
        pickler.dump(state.own)
        self.pickles = file.getvalue()
        self.kinds = [(tensor.shape, tensor.dtype) for tensor in self.tensors]


class Span(NamedTuple):
    """Weights of one type that lie side by side."""

    dtype: torch.dtype
    offset: int
    length: int


class Layout:
    """Where each tensor goes. The ranks of a node work out the same shares without a word."""

    def __init__(self, packed: Pickled, share: int, shares: int) -> None:
        self.kinds = packed.kinds
        self.shares = shares
        self.mine: list[int] = []
        """The numbers of the tensors that this rank copies, by offset."""
        self.weight_spans: list[Span] = []
        entries: dict[int, Entry] = {}
        ends = [0] * max(shares, 1)
        own_share = share if shares else 0
        by_type = sorted(range(packed.weights_end), key=lambda x: str(packed.tensors[x].dtype))
        for number in [*by_type, *range(packed.weights_end, len(packed.tensors))]:
            tensor = packed.tensors[number]
            is_replicated = bool(shares) and number < packed.replicated_end
            holder = ends.index(min(ends)) if is_replicated else own_share
            alignment = tensor.element_size() if number < packed.weights_end else _ALIGNMENT
            offset = -(-ends[holder] // alignment) * alignment
            ends[holder] = offset + tensor.numel() * tensor.element_size()
            dtype = str(tensor.dtype).removeprefix("torch.")
            where = holder if is_replicated else OWN
            entries[number] = Entry(dtype, tuple(tensor.shape), tensor.device.type, where, offset)
            if holder == own_share:
                self.mine.append(number)
                if number < packed.weights_end:
                    self._add_weight(tensor, offset)
        self.entries = [entries[number] for number in range(len(entries))]
        self.size = ends[own_share]
        self.stored_entries = pickle.dumps([tuple(entry) for entry in self.entries])
        found = cuts.of_a_state(packed.sources, packed.wholes, packed.replicated_end)
        self.stored_cuts = pickle.dumps({number: tuple(cut) for number, cut in found.items()})
        replicated = self.entries[: packed.replicated_end] if shares else []
        self.checksum = zlib.crc32(repr(replicated).encode())

    def _add_weight(self, tensor: torch.Tensor, offset: int) -> None:
        spans = self.weight_spans
        if spans and spans[-1].dtype == tensor.dtype:
            spans[-1] = spans[-1]._replace(length=spans[-1].length + tensor.numel())
        elif tensor.dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
            spans.append(Span(tensor.dtype, offset, tensor.numel()))


def index(packed: Pickled, layout: Layout, stored_shapes: bytes) -> bytes:
    return pickle.dumps((stored_shapes, layout.stored_entries, packed.pickles, layout.stored_cuts))


def contents(index: memoryview) -> tuple[list[Entry], bytes, dict[int, cuts.Cut]]:
    """An earlier release's index has no cuts."""
    _, entries, pickles, *stored = pickle.loads(index)
    found = {number: cuts.Cut(*cut) for x in stored for number, cut in pickle.loads(x).items()}
    return [Entry(*x) for x in pickle.loads(entries)], pickles, found


def shapes_in(index: memoryview) -> Shapes:
    return dict(pickle.loads(pickle.loads(index)[0]))


def view(data: Any, entry: Entry) -> torch.Tensor:
    dtype, count = getattr(torch, entry.dtype), math.prod(entry.shape)
    if not count:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype, count=count, offset=entry.offset).view(entry.shape)


def unpack(
    index: memoryview, data: Mapping[int, memoryview], model: torch.nn.Module | None
) -> Captured:
    """`data`: by share, and under `OWN` that of the part whose index this is.

    The weights are views of `data`, and so is an `Uncopied`. The rest is copied to its device.
    With no model it only looks: nothing is copied, and shards are left out.
    """
    entries, pickles, _ = contents(index)
    return Unpickler(pickles, entries, data, model).load_all()


class Unpickler(pickle.Unpickler):
    def __init__(
        self,
        pickles: bytes,
        entries: Sequence[Entry],
        data: Mapping[int, memoryview],
        model: torch.nn.Module | None,
    ) -> None:
        super().__init__(io.BytesIO(pickles))
        self.copies = False
        self._entries = entries
        self._data = data
        self._model = model
        gpus = (x.device for x in (model.parameters() if model is not None else ()) if x.is_cuda)
        # A script need not have made its model's GPU the current one.
        self._gpu = next(gpus, "cuda" if torch.cuda.is_available() else "cpu")

    def load_all(self) -> Captured:
        weights = self.load()
        self.copies = self._model is not None
        saved = Captured(weights, self.load(), self.load())
        self.memo.clear()  # its methods are in there, so all would live until a collection
        return saved

    def find_class(self, module: str, name: str) -> Any:
        if name == stored_tensor.__name__:
            return self._tensor
        if name == stored_uncopied.__name__:
            return self._uncopied
        if name == stored_shard.__name__:
            return self._shard
        return super().find_class(module, name)

    def _view(self, number: int, shape: Any = None, strides: Any = None) -> torch.Tensor:
        entry = self._entries[number]
        tensor = view(self._data[entry.share], entry)
        return tensor if shape is None else tensor.as_strided(shape, strides)

    def _tensor(self, number: int, *layout: Any) -> torch.Tensor:
        source = self._view(number, *layout)
        if not self.copies:
            return source
        copy = torch.empty_like(source, device=self._device(number))
        copy_all([(copy, source)])
        return copy

    def _uncopied(self, number: int, *layout: Any) -> Uncopied:
        return Uncopied(self._view(number, *layout), device=self._device(number))

    def _device(self, number: int) -> Any:
        return "cpu" if self._entries[number].device == "cpu" else self._gpu

    def _shard(self, local: Any, described: str, placements: Any, shape: Any, stride: Any) -> Any:
        if self._model is None:
            return None
        meshes = (getattr(parameter, "device_mesh", None) for parameter in self._model.parameters())
        mesh = next(x for x in meshes if x is not None and describe(x) == described)
        if isinstance(local, Uncopied) or not self.copies:  # a DTensor would move it to the GPU
            return Uncopied(values_of(local), shape)
        sharded = sys.modules["torch.distributed.tensor"].DTensor
        return sharded.from_local(local, mesh, placements, shape=shape, stride=stride)


def describe(mesh: Any) -> str:
    return f"{mesh.mesh_dim_names} {mesh.shape}"
