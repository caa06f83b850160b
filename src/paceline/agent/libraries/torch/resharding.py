"""Puts a snapshot of FSDP 2 together for another number of ranks.

Each old rank's part is read by one new rank, which sends each of the others only the overlap with
that one's shards. What is no shard comes from the first part, as it does for a new rank of DDP.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple

import torch

from ...state.interface import Captured, Ranks
from . import cuts, packing, sampling
from .cuts import Cut
from .packing import Entry


class _OldPart(NamedTuple):
    reader: int
    shards: list[tuple[int, Cut]]
    """With the number of each one's tensor."""
    entries: list[Entry]


class _Overlap(NamedTuple):
    old_rank: int
    in_the_old: int
    in_the_new: int
    length: int


def prepare(
    ranks: Ranks, parts: Mapping[int, tuple[memoryview, memoryview]], model: Callable[[], Any]
) -> TorchResharded | None:
    """`parts`: the index and data of those that this rank reads, by their rank."""
    read, first = {}, None
    for old_rank, (index, data) in parts.items():
        entries, pickles, found = packing.contents(index)
        read[old_rank] = _OldPart(ranks.rank, list(found.items()), entries)
        if old_rank == 0 and found:
            plain = {at: packing.view(data, x) for at, x in enumerate(entries) if at not in found}
            first = pickles, {at: bytes(sampling.raw(x)) for at, x in plain.items()}
    everyone = ranks.gather((read, first))
    by_rank = {rank: part for its_parts, _ in everyone for rank, part in its_parts.items()}
    first = next((x for _, x in everyone if x), None)
    old = _aligned([by_rank[rank] for rank in sorted(by_rank)])
    if first is None or old is None:
        return None
    return TorchResharded(
        ranks, old, {rank: data for rank, (_, data) in parts.items()}, *first, model
    )


def _aligned(parts: Sequence[_OldPart]) -> list[_OldPart] | None:
    """With their shards in the order of the first part's. None unless they make whole tensors.

    A part may lack an empty shard, since the search for state never sees one change.
    """

    def by_kind(part: _OldPart) -> dict[object, list[int]]:
        places: dict[object, list[int]] = {}
        for at, (number, cut) in enumerate(part.shards):
            if cut.dim is None or cut.length or part is parts[0]:
                places.setdefault((cut.shape, cut.dim, part.entries[number].dtype), []).append(at)
        return places

    wanted, aligned = by_kind(parts[0]), []
    for part in parts:
        shards = [(-1, Cut(cut.shape, cut.dim)) for _, cut in parts[0].shards]
        for kind, places in by_kind(part).items():
            if len(places) != len(wanted.get(kind, ())):
                return None
            for there, here in zip(wanted[kind], places):
                shards[there] = part.shards[here]
        aligned.append(part._replace(shards=shards))
    for pieces in zip(*(part.shards for part in aligned)):
        shape, dim = pieces[0][1][:2]
        if dim is None and min(number for number, _ in pieces) < 0:
            return None
        if dim is not None and sum(x.length for x in {cut for _, cut in pieces}) != shape[dim]:
            return None
    return aligned


class TorchResharded:
    def __init__(
        self,
        ranks: Ranks,
        old: Sequence[_OldPart],
        data: Mapping[int, memoryview],
        pickles: bytes,
        plain: Mapping[int, bytes],
        model: Callable[[], Any],
    ) -> None:
        self._ranks, self._old, self._data = ranks, old, data
        self._pickles, self._plain, self._model = pickles, plain, model

    def unpack(self, looks: bool) -> Captured:
        """The shards travel only now, since a trainer cuts its model late."""
        first, model = self._old[0], None if looks else self._model()
        tensors = {
            at: packing.view(bytearray(values), first.entries[at]._replace(offset=0))
            for at, values in self._plain.items()
        }
        mesh = None if model is None else _mesh_of(model)
        shards = [torch.empty(0) for _ in first.shards] if looks else self._exchange(mesh)
        tensors.update(zip((at for at, _ in first.shards), shards))
        return _Unpickler(self._pickles, first, tensors, model, mesh).load_all()

    def _exchange(self, mesh: Any) -> list[torch.Tensor]:
        ranks, first = self._ranks, self._old[0]
        by_rank = ranks.gather([_cut_anew(cut, mesh) for _, cut in first.shards])
        shards = []
        for at, own in enumerate(by_rank[ranks.rank]):
            dtype = getattr(torch, first.entries[first.shards[at][0]].dtype)
            shards.append(torch.empty(own.local_shape, dtype=dtype, device="cpu"))
            self._fill(at, shards[-1], [new[at] for new in by_rank])
        return shards

    def _fill(self, at: int, shard: torch.Tensor, new: Sequence[Cut]) -> None:
        """One tensor at a time, so that little is in flight."""
        me, dim = self._ranks.rank, new[0].dim
        old = [part.shards[at][1] for part in self._old]
        sent, received, places = [], [], []
        for rank in range(len(new)) if self._data else [me]:
            for overlap in _overlaps(old, new[rank], rank):
                reader = self._old[overlap.old_rank].reader
                if reader == me:
                    part = self._old[overlap.old_rank]
                    stored = self._data[overlap.old_rank], part.entries[part.shards[at][0]]
                    whole = packing.view(*stored).view(old[overlap.old_rank].local_shape)
                    source = _narrow(whole, dim, overlap.in_the_old, overlap.length)
                if rank == me:
                    place = _narrow(shard, dim, overlap.in_the_new, overlap.length)
                if reader == rank == me:
                    place.copy_(source)
                elif reader == me:
                    sent.append((rank, source.contiguous()))
                elif rank == me:
                    places.append(place)
                    received.append((reader, place.contiguous()))
        self._ranks.exchange(
            [(rank, sampling.raw(values)) for rank, values in sent],
            [(rank, sampling.raw(values)) for rank, values in received],
        )
        for place, (_, values) in zip(places, received):
            place.copy_(values)


def _overlaps(old: Sequence[Cut], new: Cut, rank: int) -> Iterator[_Overlap]:
    """They cover the new cut once, also where several old ranks had the same shard."""
    if new.dim is None:
        yield _Overlap(rank % len(old), 0, 0, 0)
        return
    start, end = new.start, new.start + new.length
    while start < end:
        having = [at for at, x in enumerate(old) if x.start <= start < x.start + x.length]
        at = having[rank % len(having)]
        length = min(end, old[at].start + old[at].length) - start
        yield _Overlap(at, start - old[at].start, start - new.start, length)
        start += length


def _narrow(tensor: torch.Tensor, dim: int | None, start: int, length: int) -> torch.Tensor:
    return tensor if dim is None else tensor.narrow(dim, start, length)


def _mesh_of(model: Any) -> Any:
    """None if it is no longer sharded, as trainers have it on one rank."""
    meshes = {x.device_mesh for x in model.parameters() if hasattr(x, "device_mesh")}
    if len(meshes) > 1:
        raise ValueError("the model's parameters are now sharded in several ways")
    return next(iter(meshes), None)


def _placements(dim: int | None, mesh: Any) -> list[Any]:
    """FSDP 2 cuts along a mesh's last dimension, and replicates along the other."""
    kinds = sys.modules["torch.distributed.tensor"]
    last = kinds.Replicate() if dim is None else kinds.Shard(dim)
    return [*[kinds.Replicate()] * (mesh.ndim - 1), last]


def _cut_anew(old: Cut, mesh: Any) -> Cut:
    if mesh is None:
        return old._replace(start=0, length=0 if old.dim is None else old.shape[old.dim])
    new = cuts.of(old.shape, mesh, _placements(old.dim, mesh))
    if new is None:
        raise ValueError("this version of torch does not tell where a shard lies")
    return new


class _Unpickler(packing.Unpickler):
    def __init__(
        self,
        pickles: bytes,
        first: _OldPart,
        tensors: Mapping[int, torch.Tensor],
        model: Any,
        mesh: Any,
    ) -> None:
        super().__init__(pickles, first.entries, {}, model)
        self._tensors, self._mesh = tensors, mesh
        self._shards = {at for at, _ in first.shards}

    def _view(self, number: int, shape: Any = None, strides: Any = None) -> torch.Tensor:
        tensor = self._tensors[number]
        is_final = shape is None or number in self._shards
        return tensor if is_final else tensor.as_strided(shape, strides)

    def _shard(self, local: Any, described: str, placements: Any, shape: Any, stride: Any) -> Any:
        if self._mesh is None:
            return None if self._model is None else local
        dim = next((x.dim for x in placements if not x.is_replicate()), None)
        here = packing.describe(self._mesh)
        return super()._shard(local, here, _placements(dim, self._mesh), shape, stride)
