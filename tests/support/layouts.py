"""Data, tensor and pipeline parallel jobs with one fault, as programs and as simulated ranks."""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from paceline.agent.decisions.diagnosis import Evidence
from paceline.agent.formats.reports import (
    FailureKind,
    FailureReport,
    Position,
    RankSnapshot,
    RankState,
)
from paceline.agent.formats.traffic import Call, Traffic, to_spans

FAULTS = ("stall", "skip", "repeat", "swap", "size", "type", "fewer steps", "stuck device")
STALL, STUCK_DEVICE = Call("stall"), Call("stuck device")


class Layout(NamedTuple):
    data: int
    tensor: int
    pipeline: int

    @property
    def size(self):
        return self.data * self.tensor * self.pipeline

    def groups(self):
        """Their members, by name. A rank is `(stage * data + replica) * tensor + shard`."""
        found = {"world": range(self.size)}
        stride = self.data * self.tensor
        for first in range(0, self.size, self.tensor):
            found[f"tensor {first}"] = range(first, first + self.tensor)
        for stage, shard in itertools.product(range(self.pipeline), range(self.tensor)):
            first = stage * stride + shard
            found[f"data {first}"] = range(first, first + stride, self.tensor)
        return found

    def step(self, rank):
        """The calls of one rank in one step."""
        stride = self.data * self.tensor
        tensor = f"tensor {rank - rank % self.tensor}"
        data = f"data {rank - rank % stride + rank % self.tensor}"
        before = [rank - stride] if rank >= stride else []
        after = [rank + stride] if rank + stride < self.size else []

        def call(name, group, length, peer=None):
            return [Call(name, group, shape=[length], dtype="float32", peer=peer)]

        def transfer(name, peers):
            return call(name, "world", 16, peers[0]) if peers else []

        return [
            *transfer("recv", before),
            *(call("all_gather", tensor, 8) if self.tensor > 1 else []),
            *transfer("send", after),
            *transfer("recv", after),
            *(call("all_reduce", tensor, 8) if self.tensor > 1 else []),
            *transfer("send", before),
            *(call("all_reduce", data, 32) if self.data > 1 else []),
            *call("all_reduce", "world", 1),
        ]

    def program(self, rank, steps=2):
        return [*self.step(rank) * steps, Call("barrier", "world")]

    def faulty_program(self, rank, fault, at, steps=2):
        """`at`: any number; it picks the call."""
        calls = self.program(rank, steps)
        at %= len(calls) - 1
        call = calls[at]
        calls[at : at + 2] = {
            "stall": [STALL],
            "stuck device": [STUCK_DEVICE, call, calls[at + 1]],
            "skip": [calls[at + 1]],
            "repeat": [call, call, calls[at + 1]],
            "swap": [calls[at + 1], call],
            "size": [call._replace(shape=[call.shape[0] * 3]), calls[at + 1]],
            "type": [call._replace(dtype="float64"), calls[at + 1]],
        }.get(fault, calls[at : at + 2])
        return self.program(rank, steps - 1) if fault == "fewer steps" else calls


def simulate(layout, programs):
    """As under NCCL: a call ends once all its members have made the same. None if all finish."""
    groups = layout.groups()
    spans = {name: to_spans(members) for name, members in groups.items()}
    queues = [_numbered(program, spans) for program in programs]
    reached, finished = [0] * layout.size, [{} for _ in programs]
    arrived, runnable = defaultdict(dict), list(range(layout.size))
    for rank in runnable:
        call = queues[rank][reached[rank]] if reached[rank] < len(queues[rank]) else STALL
        if call in (STALL, STUCK_DEVICE):
            continue
        ends = (rank, call.peer) if call.name == "send" else (call.peer, rank)
        present = arrived[ends if call.is_a_transfer else call.group, call.number]
        present[rank] = call
        if len(present) < (2 if call.is_a_transfer else len(groups[call.group])):
            continue
        if len({(x.is_a_transfer or x.name, *x.shape, x.dtype) for x in present.values()}) == 1:
            for member, made in present.items():
                finished[member][made.series] = made.number
                reached[member] += 1
                runnable.append(member)

    snapshots, reports = {}, {}
    for rank, (queue, at) in enumerate(zip(queues, reached, strict=True)):
        if at == len(queue):
            transfers = {x.series: x.number for x in queue if x.is_a_transfer}
            traffic = Traffic(finished=transfers)
            snapshots[rank] = RankSnapshot(rank, state=RankState.FINISHED, traffic=traffic)
            reports[rank] = FailureReport(FailureKind.DONE, rank, 0, exit_code=0)
            continue
        at += queue[at] == STUCK_DEVICE
        waits = [] if queue[at] == STALL else [queue[at]]
        recent = [call for call in queue[max(at - 3, 0) : at + 1] if call.number]
        place = "load_batch (train.py:9)" if queue[at] == STALL else "train (train.py:30)"
        position = Position(place=place, brief=f"Stack (most recent call last):\n  {place}")
        traffic = Traffic(True, waits, False, finished[rank], recent)
        snapshots[rank] = RankSnapshot(rank, rank // 8, position, traffic=traffic)
    return Evidence(layout.size, snapshots, reports) if len(reports) < layout.size else None


def _numbered(program, spans):
    counts, queue = Counter(), []
    for call in program:
        if call.group:
            call = call._replace(backend="nccl", members=spans[call.group])
            counts[call.series] += 1
            call = call._replace(number=counts[call.series])
        queue.append(call)
    return queue
