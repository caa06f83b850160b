"""The pure parts: which snapshot is chosen, how often one is taken, and where its tensors go."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.agent.formats.snapshot_header import Header
from paceline.agent.libraries.torch import copying, packing
from paceline.agent.libraries.torch.state import State
from paceline.agent.state.cadence import Cadence
from paceline.agent.state.choice import choose
from paceline.agent.system import free_memory


def parts(step, ranks, shares=2, world=4, trusted=True, writer="a"):
    """Of those ranks, where each node has two."""
    return [
        Header(0, step, writer, step - 1, 1, rank, world, rank % 2, shares, 0, 0, 0, 0, trusted)
        for rank in ranks
    ]


def chosen(*nodes):
    choice = choose([headers for headers in nodes for _ in range(2)])
    return choice and (choice.header.step, choice.is_exact, choice.holders)


def test_the_newest_step_that_every_rank_has_finished():
    first = [*parts(7, [0, 1]), *parts(8, [0, 1])]
    assert chosen(first, [*parts(7, [2, 3]), *parts(8, [2, 3])]) == (8, True, [0, 1, 2, 3])
    assert chosen(first, [*parts(7, [2, 3]), *parts(8, [2])]) == (7, True, [0, 1, 2, 3])


def test_a_lost_or_new_node_costs_no_step_of_replicated_state():
    first = [*parts(7, [0, 1]), *parts(8, [0, 1])]
    assert chosen(first) == (8, False, [0, 1])
    assert chosen([], first) == (8, False, [2, 3])


def test_a_step_that_a_lost_rank_is_not_known_to_have_reached_is_never_used():
    first = [*parts(7, [0, 1]), *parts(8, [0, 1], trusted=False)]
    assert chosen(first, []) == (7, False, [0, 1])


def test_the_parts_of_two_attempts_are_never_mixed():
    assert chosen([*parts(8, [0], world=2), *parts(8, [1], world=2, writer="b")]) is None


def test_sharded_state_needs_every_rank():
    first, second = parts(8, [0, 1], shares=0), parts(8, [2, 3], shares=0)
    assert chosen(first, second) == (8, True, [0, 1, 2, 3])
    assert chosen(first, []) is None and chosen(first) is None


@given(st.floats(1e-4, 10), st.floats(1e-4, 10))
def test_snapshots_come_as_often_as_two_percent_of_the_time_allow(step, cost):
    cadence = Cadence()
    for _ in range(5):
        cadence.note_step(step)
        cadence.note_cost(cost)
    interval = cadence.interval()
    assert cost <= 0.02 * step * interval
    assert interval == 1 or cost > 0.012 * step * (interval - 1)


def test_a_slow_first_snapshot_does_not_put_off_the_next():
    cadence, intervals = Cadence(), []
    for cost in (0.075, 0.004, 0.003):
        cadence.note_step(0.1)
        cadence.note_cost(cost)
        intervals.append(cadence.interval())
    assert intervals == [1, 1, 4]


TENSORS = st.builds(
    lambda shape, dtype: (
        (torch.rand(shape) * 100).to(dtype).mT
        if len(shape) > 1
        else (torch.rand(shape) * 100).to(dtype)
    ),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.uint8, torch.bool]),
)


@given(st.lists(st.lists(TENSORS, max_size=5), min_size=3, max_size=3), st.integers(0, 3))
def test_any_tensors_come_back_from_any_number_of_shares(tensors, shares):
    packed = packing.Packed(State(*tensors))
    layouts = [packing.Layout(packed, share, shares) for share in range(max(shares, 1))]
    data = {}
    for share, layout in enumerate(layouts):
        pieces = [bytes(piece) for piece in copying.as_bytes(packed, layout)]
        data[share] = memoryview(bytearray(b"".join(pieces)))
        assert len(data[share]) == layout.size
    index = memoryview(packing.index(packed, layouts[0], pickle.dumps({})))
    loaded = packing.unpack(index, {**data, packing.OWN: data[0]}, torch.nn.Identity())
    torch.testing.assert_close(list(loaded), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "group, files",
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "inactive_file 100",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/docker/x",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 400},
        ),
    ],
)
def test_a_containers_limit_counts_as_well_as_the_machines(tmp_path, group, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/meminfo": "MemAvailable: 8 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_memory.available(str(tmp_path)) == 8192
    (tmp_path / "proc/self").mkdir()
    (tmp_path / "proc/self/cgroup").write_text(f"{group}\n")
    assert free_memory.available(str(tmp_path)) == 500
