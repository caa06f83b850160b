"""What the ranks tell each other about snapshots, on the CPU, beside the script's collectives."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...state.interface import Transfers

T = TypeVar("T")

_LARGEST_MESSAGE = 1 << 28
_SMALL = 4096

_groups: dict[object, Any] = {}
"""Ours, by the script's default group. A script that trains many times needs only one."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def nccl_is_healthy() -> bool:
    """Its watchdog notes an error before it aborts a call. False if this torch cannot tell."""
    c10d: Any = dist.distributed_c10d
    groups = (x for x in c10d._world.pg_map if "nccl" in str(dist.get_backend_config(x)))
    backends = [group._get_backend(torch.device("cuda")) for group in groups]
    return all(hasattr(x, "get_error") and x.get_error().name == "SUCCESS" for x in backends)


def _messages(transfers: Transfers) -> Iterator[tuple[int, int, torch.Tensor]]:
    """With the other rank, and a tag that counts that rank's."""
    counts: Counter[int] = Counter()
    for rank, data in transfers:
        for start in range(0, len(data), _LARGEST_MESSAGE):
            counts[rank] += 1
            piece = data[start : start + _LARGEST_MESSAGE]
            yield rank, counts[rank], torch.frombuffer(piece, dtype=torch.uint8)


class TorchRanks:
    """Make it on every rank."""

    def __init__(self) -> None:
        self.size = world_size()
        self.rank = 0
        self.group = None
        """Only for the script's main thread, since all ranks must call it in one order."""
        self._ballot = torch.empty(0, device="cpu")
        self._work: Any = None
        if self.size > 1:
            self.rank = dist.get_rank()
            default = dist.group.WORLD
            if default not in _groups:
                _groups.clear()
                _groups[default] = dist.new_group(backend="gloo")
            self.group = _groups[default]
            atexit.register(self._finish)

    def gather(self, value: T) -> list[T]:
        """Small values take one round. `all_gather_object` takes two, and a resume has dozens."""
        values = [value] * self.size
        if not self.group:
            return values
        data = pickle.dumps(value)
        data = data if len(data) <= _SMALL else b""
        own = torch.frombuffer(bytearray(data.ljust(_SMALL, b"\0")), dtype=torch.uint8)
        rooms = [bytearray(_SMALL) for _ in values]
        dist.all_gather([torch.frombuffer(x, dtype=torch.uint8) for x in rooms], own, self.group)
        if all(room[0] for room in rooms):
            return [pickle.loads(room) for room in rooms]
        dist.all_gather_object(values, value, self.group)
        return values

    def exchange(self, sent: Transfers, received: Transfers) -> None:
        works = [dist.irecv(x, rank, self.group, tag) for rank, tag, x in _messages(received)]
        works += [dist.isend(x, rank, self.group, tag) for rank, tag, x in _messages(sent)]
        for work in filter(None, works):
            work.wait()

    def vote(self, numbers: Sequence[int]) -> None:
        """It waits for nobody. By the next step the others have voted too."""
        self._ballot = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        if self.group:
            self._work = dist.all_reduce(self._ballot, dist.ReduceOp.MAX, self.group, True)

    def count_votes(self) -> list[int]:
        """The highest of each number."""
        work, self._work = self._work, None
        if work:
            work.wait()
        return self._ballot.tolist()

    def another(self) -> TorchRanks:
        return TorchRanks()

    def _finish(self) -> None:
        """gloo's thread aborts the process if it still holds a tensor as Python ends."""
        if self._work:
            with contextlib.suppress(RuntimeError):
                self._work.wait(datetime.timedelta(seconds=1))
        self._work = self.group = None
        _groups.clear()
