"""The analysis of who waits for whom, on simulated ranks."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paceline.agent.decisions import diagnosis
from paceline.agent.decisions.diagnosis import Evidence
from paceline.agent.formats.reports import (
    Awaited,
    Clue,
    FailureKind,
    FailureReport,
    Position,
    RankSnapshot,
)
from paceline.agent.formats.traffic import (
    JOINING,
    Call,
    Endpoint,
    Traffic,
    members_of,
    to_spans,
)
from support.layouts import FAULTS, Layout, simulate

SIZES = st.integers(1, 4)


def with_a_fault(layout, rank, fault, at):
    programs = [layout.program(other) for other in range(layout.size)]
    programs[rank] = layout.faulty_program(rank, fault, at)
    return simulate(layout, programs)


@settings(max_examples=1500)
@given(st.builds(Layout, SIZES, SIZES, SIZES), st.sampled_from(FAULTS), st.data())
def test_one_fault_is_named_or_suspected_and_no_innocent_rank_is_named(layout, fault, data):
    rank, at = data.draw(st.integers(0, layout.size - 1)), data.draw(st.integers(0, 16))
    evidence = with_a_fault(layout, rank, fault, at)
    assume(evidence and layout.size > 1)
    cause = diagnosis.of_a_hang(evidence, 10)
    suspects = [suspect.rank for suspect in cause.suspects]
    assert cause.rank == rank or (cause.rank is None and rank in suspects), cause.message
    assert cause.rank == rank or fault != "stall"
    assert cause.message.count("\n") < 8


def test_a_healthy_layout_does_not_hang():
    layout = Layout(2, 3, 4)
    assert simulate(layout, [layout.program(rank) for rank in range(layout.size)]) is None


def test_the_explanation_of_a_large_job_stays_short():
    cause = diagnosis.of_a_hang(with_a_fault(Layout(250, 2, 2), 7, "stuck device", 4), 10)
    assert "Suspect a device or the network" in cause.message and len(cause.message) < 1500
    assert len(cause.suspects) <= 64


@given(st.sets(st.integers(0, 60), min_size=1))
def test_spans_hold_their_ranks(ranks):
    assert members_of(Call("barrier", members=to_spans(ranks)), 0, 61) == sorted(ranks)


def waiting(rank, call, **fields):
    return RankSnapshot(rank, traffic=Traffic(True, [call]), **fields)


def diagnose(*snapshots, reports=()):
    by_rank = {snapshot.rank: snapshot for snapshot in snapshots}
    return diagnosis.of_a_hang(Evidence(len(by_rank), by_rank, {x.rank: x for x in reports}), 9)


def test_nobody_is_named_without_evidence():
    cause = diagnose(*(RankSnapshot(n, 0, Position("stack", "load (t.py:3)")) for n in range(2)))
    assert (cause.rank, cause.suspects) == (None, [])
    assert cause.message == "no progress for 9s: all ranks are in load (t.py:3)"


def test_with_no_recorder_the_rank_that_waits_for_nobody_is_named_and_two_are_two():
    def seen(rank, waits, **groups):
        return RankSnapshot(rank, 0, Position("", f"f{waits}", 1, waits), groups)

    assert diagnose(seen(0, True, a=5), seen(1, True, a=4, b=8), seen(2, False, b=7)).rank == 2
    cause = diagnose(seen(0, True), seen(1, False), seen(2, False))
    assert (cause.rank, [suspect.rank for suspect in cause.suspects]) == (None, [1, 2])


def test_the_gpu_that_never_began_the_kernel_is_named():
    call = Call("all_reduce", "0", number=4)
    assert diagnose(*(waiting(n, call._replace(has_started=n != 2)) for n in range(4))).rank == 2


def test_a_rank_that_came_only_after_the_timeout_is_named():
    call = Call("all_reduce", "0", number=4)
    ranks = [waiting(rank, call._replace(age=age)) for rank, age in enumerate([600, 0.1, 599])]
    timeout = FailureReport(FailureKind.EXCEPTION, 0, consequence=True, clue=Clue.TIMED_OUT)
    cause = diagnose(*ranks, reports=[timeout])
    assert cause.rank == 1 and "too late" in cause.message


def test_a_broadcast_from_different_sources():
    ranks = [waiting(n, Call("broadcast", "0", number=1, peer=n // 2 * 2)) for n in range(3)]
    assert diagnose(*ranks).rank == 2


@pytest.mark.parametrize(
    ("given", "said", "rank"),
    [
        ([("a", 1, 0, 2), ("a", 1, 0, 2)], "ranks 0-1 all call themselves rank 0", 1),
        ([("localhost", 1, 0, 2), ("localhost", 1, 1, 2)], "at localhost, on another node", 1),
        ([("a", 1, 0, 2), ("a", 2, 1, 2)], "its port is 1 on rank 0, but 2 on rank 1", None),
    ],
)
def test_why_a_group_cannot_form(given, said, rank):
    joining = Traffic(waits=[Call(JOINING, JOINING)])
    ranks = [
        RankSnapshot(n, n, traffic=joining._replace(endpoint=Endpoint(*endpoint)))
        for n, endpoint in enumerate(given)
    ]
    cause = diagnose(*ranks)
    assert said in cause.message and cause.rank == rank


def test_a_caught_exception_of_a_rank_that_only_waits_is_no_cause():
    handling = Position(
        error=FailureReport(FailureKind.EXCEPTION, message="no cache"), may_recover=True
    )
    barrier = Call("barrier", "0", number=1)
    busy = RankSnapshot(0, traffic=Traffic(has_recorder=True))
    cause = diagnose(busy, *(waiting(rank, barrier, position=handling) for rank in (1, 2)))
    assert (cause.kind, cause.rank) == (FailureKind.HANG, 0)


def test_a_rank_that_aborted_has_no_step_count_and_a_trainers_own_frames_tell_suspects_apart():
    call = Call("all_reduce", "0", number=9)
    ranks = {n: waiting(n, call, steps=16, position=Position(place="fit")) for n in (1, 2)}
    ranks[0] = RankSnapshot(0, position=Position(place="fit", within="log > sync"))
    aborted = FailureReport(
        FailureKind.SIGNAL, 0, message="SIGABRT", consequence=True, clue=Clue.CALLS_DIFFER
    )
    cause = diagnosis.of_consequences(Evidence(3, ranks, {0: aborted}))
    assert "steps" not in cause.message and "Rank 0 waits" not in cause.message
    assert cause.suspects[0].message == "is in fit, within log > sync"


def test_a_finished_job_names_what_holds_it():
    held = Position(place="_shutdown (threading.py:1)", awaited=Awaited("its thread 'uploader'"))
    cause = diagnose(RankSnapshot(0, position=held), reports=[FailureReport(FailureKind.DONE, 0)])
    assert "has finished, but rank 0 cannot exit" in cause.message and "uploader" in cause.message


def test_ranks_that_stop_at_different_calls_of_new_group_are_all_suspects():
    low, high = to_spans([0, 1]), to_spans([2, 3])
    made = Traffic(True, [Call("barrier", "0", number=1)], groups={"1": low, "2": low})
    cause = diagnose(
        RankSnapshot(0, traffic=made),
        RankSnapshot(1, traffic=made),
        RankSnapshot(2, traffic=Traffic(True, [Call("new_group", "2", high)], groups={"1": high})),
        waiting(3, Call("new_group", "1", high)),
    )
    assert [suspect.rank for suspect in cause.suspects] == [0, 1, 2, 3]
    assert "Ranks 2-3 give it ranks 2-3" in cause.message
