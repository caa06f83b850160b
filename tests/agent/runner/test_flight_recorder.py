"""Entries in the shape of NCCL's, which only a GPU can record."""

import pickle
import sys
import types

import pytest

from paceline.agent.libraries.torch import flight_recorder
from paceline.agent.libraries.torch.traffic import TrafficReader
from paceline.agent.libraries.torch.transfers import Last, Way


class Group:
    """A key of torch's tables."""


def entry(name, number=0, group="0", state="scheduled"):
    return {
        "process_group": (group, "undefined"),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "input_sizes": [[4, 2]],
        "input_dtypes": ["BFloat16"],
        "state": state,
        "retired": False,
        "frames": [
            {"filename": "/site-packages/torch/distributed/c.py", "line": 1, "name": "all_reduce"},
            {"filename": "/job/train.py", "line": 7, "name": "train"},
        ],
    }


@pytest.fixture
def read(monkeypatch):
    """As rank 6, which is second in its pipeline."""
    groups = {Group(): ("0", range(12)), Group(): ("pipeline", [2, 6, 10])}
    world = types.SimpleNamespace(
        pg_names={group: name for group, (name, _) in groups.items()},
        pg_group_ranks={group: dict.fromkeys(ranks) for group, (_, ranks) in groups.items()},
    )
    c10d = types.SimpleNamespace(_world=world)
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)

    def read(*entries, reader=None):
        timed = [{**x, "time_created_ns": at * 10**9} for at, x in enumerate(entries, 1)]
        status = {"0": {"last_enqueued_collective": len(entries), "last_started_collective": -1}}
        dump = pickle.dumps({"entries": timed, "pg_status": status})
        native = types.SimpleNamespace(_dump_nccl_trace=lambda **_: dump)
        monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", native)
        return (reader or TrafficReader()).read([], (0.5, 1.5), has_failed=False)

    return read


def test_a_rank_waits_in_its_oldest_unfinished_call(read):
    done = entry("all_reduce", 1, state="completed")
    traffic = read(done, entry("all_reduce", 2), entry("all_reduce_barrier", 1, "pipeline"))
    (call,) = traffic.waits
    assert (call.name, call.number, call.shape, call.dtype) == ("all_reduce", 2, [4, 2], "bfloat16")
    assert call.place == "train (train.py:7)" and call.is_in_every_step
    assert traffic.finished == {"0 nccl": 1, "pipeline nccl": 0}
    assert flight_recorder.activity() == 3


def test_the_parts_of_a_coalesced_call_end_with_it(read):
    parts = [entry("_broadcast_oop", 1), entry("_broadcast_oop", 1)]
    assert not read(*parts, entry("coalesced", 1, state="completed")).waits


def test_a_batch_of_transfers_waits_for_all_its_peers(read):
    batch = [entry(name, group="pipeline") for name in ("send 1->2", "recv 1<-0", "coalesced")]
    done = [*batch[:2], {**batch[2], "state": "completed"}]
    assert not read(*done).waits
    reader = TrafficReader()
    for way in (Way("pipeline", "send", 2), Way("pipeline", "recv", 0)):
        reader.transfers.last[way] = Last(3, (4, 2), "torch.bfloat16", 0)
    traffic = read(*done, *batch, *batch, reader=reader)
    assert [(x.name, x.peer, x.number) for x in traffic.waits] == [("send", 10, 2), ("recv", 2, 2)]
    assert traffic.finished == {"pipeline send 10": 1, "pipeline recv 2": 1}
