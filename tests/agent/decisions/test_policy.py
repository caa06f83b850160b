"""The restart policy, on made-up histories."""

import pytest

from paceline.agent.decisions import policy, progress
from paceline.agent.decisions.hangs import Purpose, Timeouts, Watchdog
from paceline.agent.decisions.policy import BlamedNode, Finish, Outcome, RestartLimits
from paceline.agent.decisions.progress import Progress
from paceline.agent.formats.memory import AttemptProgress, RestartHistory
from paceline.agent.formats.reports import Clue, FailureKind, FailureReport

AUTO = RestartLimits(None)
TYPO = FailureReport(FailureKind.EXCEPTION, message="KeyError: 'lr'")
KILL, LOSS = FailureReport(FailureKind.SIGNAL, exit_code=137), FailureReport(FailureKind.NODE_LOST)
ECC = FailureReport(
    FailureKind.HARDWARE, message="met a hardware fault on GPU 0 of a: uncorrectable ECC error"
)
SPARE = BlamedNode("a", is_dispensable=True)


def decisions(outcomes, limits=AUTO):
    """Up to the first that ends the job."""
    found, memory, restarts = [], RestartHistory(), 0
    for outcome in outcomes:
        decision, memory = policy.decide(outcome, limits, restarts, memory)
        found.append(decision)
        if isinstance(decision, Finish):
            break
        restarts += decision.spends_a_restart
    return found


@pytest.mark.parametrize(
    ("outcome", "restarts", "stop", "expected"),
    [
        (Outcome(None, halted=False), 0, None, ("succeeded", 0, "")),
        (Outcome(None), 0, "asked", ("stopped", 143, "asked")),
        (Outcome(KILL), 1, None, ("failed", 137, "no restart is left of --max-restarts 1")),
        (Outcome(KILL, hopeless=True), 0, None, ("failed", 137, "")),
        (Outcome(KILL), 0, None, ("the script failed, and a restart is left", True, False)),
        (Outcome(LOSS), 1, None, ("a node was lost or preempted, which uses up no restart", False)),
        (
            Outcome(None, redo=True),
            1,
            None,
            ("the warm start differed from a cold one", False, True),
        ),
        (Outcome(None), 1, None, ("nodes joined or left", False, False)),
    ],
)
def test_the_policy_says_why(outcome, restarts, stop, expected):
    decision, _ = policy.decide(outcome, RestartLimits(1), restarts, RestartHistory(), stop)
    assert decision[: len(expected)] == expected


def test_failures_with_no_progress_wait_longer_and_end_the_job():
    *restarts, end = decisions([Outcome(TYPO)] * 99)
    assert [restart.wait for restart in restarts] == [0, 2, 4, 8, 16]
    assert end.reason == "6 attempts in a row have made no new progress"
    *restarts, _ = decisions([Outcome(TYPO._replace(clue=Clue.OUTAGE))] * 99)
    assert len(restarts) == 9 and sum(restart.wait for restart in restarts) > 200


def test_new_progress_restarts_at_once_and_for_ever():
    some_fruitless = [Outcome(TYPO)] * 4 + [Outcome(TYPO, progress=Progress.NEW)]
    found = decisions(some_fruitless * 100)
    assert len(found) == 500 and {restart.wait for restart in found[4::5]} == {0}


def test_kills_and_the_scripts_own_failures_are_counted_apart():
    found = decisions([Outcome(KILL)] * 9 + [Outcome(TYPO), Outcome(KILL)] * 2, RestartLimits(99))
    assert [restart.wait for restart in found[9:]] == [0, 0, 2, 2]


def test_a_given_delay_is_kept():
    assert {
        x.wait for x in decisions([Outcome(TYPO)] * 5, RestartLimits(9, restart_delay=0.5))
    } == {0.5}


def test_restarts_that_spend_none_have_a_bound():
    *restarts, end = decisions([Outcome(LOSS)] * 99, RestartLimits(0))
    assert [restart.wait for restart in restarts[:5]] == [0, 0, 0, 2, 4]
    assert (len(restarts), end.state) == (9, "failed")
    assert len(decisions([Outcome(LOSS, progress=Progress.NEW)] * 99, RestartLimits(0))) == 99


@pytest.mark.parametrize(
    ("cause", "node", "after"),
    [
        (ECC, SPARE, 1),
        (TYPO._replace(clue=Clue.IMPORT), SPARE, 1),
        (TYPO._replace(clue=Clue.DEVICE), SPARE, 2),
        (TYPO, SPARE, 3),
        (KILL, SPARE, None),
        (ECC, SPARE._replace(others_failed_alike=True), None),
        (ECC, BlamedNode("a"), None),
    ],
)
def test_when_a_node_is_dropped(cause, node, after):
    found = decisions([Outcome(cause, node=node)] * 5, RestartLimits(9))
    first = next((times for times, decision in enumerate(found, 1) if decision.drop), None)
    assert first == after
    assert after is None or not found[after - 1].spends_a_restart


def test_a_failure_that_follows_the_rank_to_another_node_drops_no_second_one():
    outcomes = [Outcome(TYPO, node=SPARE._replace(id=id)) for id in "aaabbbb"]
    assert [bool(x.drop) for x in decisions(outcomes, RestartLimits(9))].count(True) == 1


def test_a_requeue_for_a_hardware_fault_spends_a_restart():
    outcome = Outcome(ECC, node=BlamedNode("a", is_replaceable=True))
    first, second = decisions([outcome] * 2, RestartLimits(1))
    assert first.drop and first.spends_a_restart and second.state == "failed"


def judged(*works, active_for=1):
    found, memory = [], RestartHistory()
    for work in works:
        made, memory = progress.judge(work, active_for, memory)
        found.append(made.name)
    return " ".join(found)


def test_what_counts_as_new_progress():
    def at(step, **more):
        return AttemptProgress(5, {"step": step, **more})

    assert judged(at(5), at(10), at(10)) == "NEW NEW REPEATED"
    assert judged(at(90, epoch=1), at(5, epoch=2), at(9, epoch=2)) == "NEW NEW NEW"
    assert (
        judged(
            AttemptProgress(5, {}, "a"), AttemptProgress(5, {}, "b"), AttemptProgress(5, {}, "b")
        )
        == "NEW NEW REPEATED"
    )
    assert judged(AttemptProgress(), AttemptProgress(0, {"step": 0})) == "NONE NONE"
    assert judged(AttemptProgress(), AttemptProgress(), active_for=100) == "NEW NEW"


def test_a_learned_limit_outlasts_a_pause_that_it_has_seen():
    clock = Watchdog(0, Timeouts(learns=True))
    assert clock.limit is None
    clock.progress(500)
    assert clock.limit == 60
    assert clock.due(560) is Purpose.HANG and clock.allow_more(560) and clock.limit == 90
    clock.progress(700)
    later = Watchdog(0, Timeouts(learns=True, longest_pause=clock.longest_pause(False)))
    later.progress(0)
    assert clock.limit == later.limit == 600
    assert not later.allow_more(3600)
    assert later.longest_pause(is_stuck_again=True) == 600


def test_the_start_timeout_ends_with_the_first_progress():
    clock = Watchdog(0, Timeouts(start=10))
    assert [clock.due(9), clock.due(10)] == [None, Purpose.HANG]
    clock.progress(11)
    assert clock.due(50) is None
