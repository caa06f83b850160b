"""The pure parts: which snapshot is chosen, how often one is taken, and where its tensors go."""

import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.agent.formats.origin import Origin, Witness
from paceline.agent.formats.snapshot_header import SnapshotHeader
from paceline.agent.libraries.torch import packing
from paceline.agent.libraries.torch.copying import TensorCopier
from paceline.agent.state import reach, resume
from paceline.agent.state.cadence import FOR_A_LOOP, FOR_A_TRAINER, Cadence
from paceline.agent.state.finding import OWN, Finder
from paceline.agent.state.interface import Captured
from paceline.agent.state.steps import PLAIN_LOOP, StepMarks
from paceline.agent.state.store import files, shared_memory
from paceline.agent.system import free_memory


def parts(step, ranks, shares=2, world=4, trusted=True, writer="a", witness=Witness()):  # noqa: B008
    """Of those ranks, where each node has two."""
    common = (Origin("0", 0), step, writer, step - 1, 1)
    return [
        SnapshotHeader(*common, rank, world, rank % 2, shares, 0, 0, 0, 0, trusted, witness=witness)
        for rank in ranks
    ]


def chosen(*nodes, wants_a_witness=True):
    found = {x.as_a_candidate(): x for x in reach.snapshots([x for x in nodes for _ in range(2)])}
    choice = resume.choose(list(found), wants_a_witness, takes_incomplete=False)
    return choice and (choice.step, choice.is_exact, found[choice].holders)


def test_a_snapshot_with_no_witness_gives_way_to_the_one_before_unless_the_script_was_edited():
    node = [*parts(7, [0, 1], world=2), *parts(8, [0, 1], world=2, witness=None)]
    assert chosen(node)[0] == 7 and chosen(node, wants_a_witness=False)[0] == 8


def test_all_ranks_go_on_at_one_cadence_though_a_kill_came_between_their_notes_of_it(tmp_path):
    first, second = parts(8, [0, 1], world=2)
    headers = (first._replace(interval=3), second)
    on_disk = [files.write(str(tmp_path), header, b"", []) for header in headers]
    for rank in (0, 1):
        ranks = SimpleNamespace(rank=rank, size=2, gather=lambda x: [x, x])
        finder = Finder(None, SimpleNamespace(ranks=ranks), on_disk)
        assert finder.fetch(finder.reachable()[0]).header.interval == 3


def test_no_rank_stands_in_for_one_whose_weights_differ():
    other = [header._replace(layout=1) for header in parts(8, [2, 3])]
    assert chosen(parts(8, [0, 1]), other) == (8, True, [0, 1, 2, 3])
    assert chosen(parts(8, [0, 1]), other, []) is None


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


def test_shards_serve_wherever_they_lie_and_for_any_number_of_ranks():
    own, copied = parts(8, [0, 1], shares=0), parts(8, [2, 3], shares=0)
    newer = parts(9, [0, 1], shares=0)
    assert chosen([*own, *newer, *copied], []) == (8, True, [0, 1])
    assert chosen([], [*own, *copied]) == (8, True, [2, 3])
    assert chosen([*own, *copied])[:2] == (8, False)
    [found] = reach.snapshots([[*own, *copied]] * 2 + [[]] * 2)
    assert found.suppliers == [0, 1, 0, 1]


@given(st.floats(1e-4, 10), st.floats(1e-4, 10))
def test_a_trainers_snapshots_come_as_often_as_one_percent_of_the_time_allows(step, cost):
    cadence = Cadence(FOR_A_TRAINER)
    for _ in range(5):
        cadence.note_step(step)
        cadence.note_cost(cost)
    interval = cadence.interval()
    assert cost <= 0.01 * step * interval
    assert interval == 1 or cost > 0.005 * step * (interval - 1)


@pytest.mark.parametrize(("cost", "expected"), [(0.0005, range(1000, 1001)), (0.005, range(4, 15))])
def test_bookmarks_follow_every_step_or_hardly_any(cost, expected):
    cadence, count = Cadence(FOR_A_TRAINER), 0
    for _ in range(1000):
        cadence.note_step(0.1)
        if cadence.affords_a_bookmark():
            cadence.note_bookmark(cost)
            count += 1
    assert count in expected


def test_the_search_keeps_to_its_own_share_of_the_time():
    cadence = Cadence(FOR_A_LOOP)
    for _ in range(5):
        cadence.note_step(0.1)
        cadence.note_search(0.003)
        cadence.note_cost(0.004)
    assert cadence.interval() == 8


def test_a_slow_first_snapshot_does_not_put_off_the_next():
    cadence, intervals = Cadence(FOR_A_LOOP), []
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
    state = {"part": Captured(*tensors)}
    packed = [
        TensorCopier().pack(state, {"a": "b"}, share, shares) for share in range(max(shares, 1))
    ]
    data = {}
    for share, each in enumerate(packed):
        data[share] = memoryview(bytearray(b"".join(map(bytes, each.as_bytes()))))
        assert len(data[share]) == each.size
    index = memoryview(packed[0].index)
    loaded = [x["part"] for x in packing.unpack(index, {**data, OWN: data[0]}, torch.nn.Identity())]
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    for found, expected in zip(sum(loaded, []), sum(tensors, []), strict=True):  # noqa: RUF017
        assert found.stride() == expected.stride() or expected.is_contiguous()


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


def test_no_training_erases_the_step_that_another_has_reached():
    memory, keys = shared_memory.create(), [5, 5 + 61, PLAIN_LOOP, 60]
    first, second = StepMarks(memory), StepMarks(memory)
    for step, key in enumerate(keys, 10):
        assert first.begin(key, 0) is None
        first.reach(key, step)
    assert [second.begin(key, 0).step for key in keys] == [10, 11, 12, 13]
    os.close(memory)
