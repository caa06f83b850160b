"""Whether the job goes on after an attempt, when, on which nodes, and why. Pure."""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple, Union

from ..formats.divergence import RETRY, Divergence
from ..formats.memory import RestartHistory
from ..formats.reports import KILLED, TERMINATED, Clue, FailureKind, FailureReport
from . import divergence
from .progress import Progress

FREE_KINDS = (FailureKind.NODE_LOST, FailureKind.PREEMPTED)
"""Failures that are not the script's, and so spend no restart."""

ASKED_FOR = "the user asked for a restart"

_FIRST_WAIT, _LONGEST_WAIT = 2.0, 60.0
_MOST_FRUITLESS, _MOST_FRUITLESS_IN_AN_OUTAGE, _MOST_NODES_LOST = 6, 10, 10
# Those that come from outside are rarely the start of a loop, so more of them restart at once.
_PROMPT_FAILURES, _PROMPT_KILLS, _PROMPT_LOSSES = 1, 10, 3
_TIMES_FOR_A_DEVICE, _TIMES_FOR_A_NODE = 2, 3
_A_RESTART_IS_LEFT = "the script failed, and a restart is left"


class RestartLimits(NamedTuple):
    max_restarts: int | None
    """None: for as long as attempts make new progress."""
    restart_delay: float | None = None
    """None: a growing wait while they make none."""
    hold: float | None = None
    """For how long a job that has failed waits for the user."""
    on_divergence: str = RETRY


class BlamedNode(NamedTuple):
    id: str
    others_failed_alike: bool = False
    is_dispensable: bool = False
    """Enough nodes are left without it."""
    is_replaceable: bool = False
    """The platform would start the job again on other nodes."""
    is_unfit: bool = False
    """It has failed its health check, or cannot run workers at all."""


class Outcome(NamedTuple):
    """Of one attempt."""

    cause: FailureReport | None
    halted: bool = True
    """Its workers were told to end."""
    redo: bool = False
    """A warm worker would have differed from a cold one."""
    hopeless: bool = False
    """No attempt could run at all."""
    progress: Progress = Progress.NONE
    node: BlamedNode | None = None
    is_revised: bool = False
    """The user has asked for a restart since it began."""
    refuses_state: bool = False
    """It could not go on from the state that it had loaded."""
    divergence: Divergence | None = None
    """If that is the cause."""


class Restart(NamedTuple):
    reason: str
    spends_a_restart: bool = False
    keeps_its_number: bool = False
    wait: float = 0.0
    drop: str = ""
    """Why the blamed node must go, if it must."""


class Finish(NamedTuple):
    state: str
    exit_code: int
    reason: str
    """Empty where the state and the cause say it all."""


class Wait(NamedTuple):
    """For `paceline restart`."""

    seconds: float
    otherwise: Finish


Decision = Union[Restart, Wait, Finish]


def decide(
    outcome: Outcome,
    limits: RestartLimits,
    restarts: int,
    memory: RestartHistory,
    stop_reason: str | None = None,
) -> tuple[Decision, RestartHistory]:
    """`restarts` have been spent so far. The second result is the memory for the next decision."""
    if outcome.is_revised and not stop_reason:
        return Restart(ASKED_FOR), after_a_revision(memory, memory.revision)
    decision, memory = _decide(outcome, limits, restarts, memory, stop_reason)
    # No edit brings a lost node back.
    is_mendable = outcome.cause is not None and outcome.cause.kind not in FREE_KINDS
    if limits.hold and isinstance(decision, Finish) and is_mendable and not stop_reason:
        return Wait(limits.hold, decision), memory
    return decision, memory


def may_give_up(
    cause: FailureReport | None, limits: RestartLimits, restarts: int, memory: RestartHistory
) -> bool:
    """While the workers still run, and their progress is not known."""
    if cause is None or cause.kind is FailureKind.DIVERGED:  # whose workers are killed at once
        return False
    return isinstance(_decide(Outcome(cause), limits, restarts, memory, None)[0], Finish)


def after_a_revision(memory: RestartHistory, revision: int) -> RestartHistory:
    """The old code's failures and progress say nothing of the new."""
    return RestartHistory(longest_pause=memory.longest_pause, revision=revision, skips=memory.skips)


def _decide(
    outcome: Outcome,
    limits: RestartLimits,
    restarts: int,
    memory: RestartHistory,
    stop_reason: str | None,
) -> tuple[Decision, RestartHistory]:
    cause, node = outcome.cause, outcome.node
    if cause and outcome.hopeless:
        return Finish("failed", cause.exit_code, ""), memory
    if cause and outcome.divergence:
        goes_back, why, memory = divergence.respond(
            outcome.divergence, limits.on_divergence, memory
        )
        if not goes_back:
            return Finish("failed", cause.exit_code, why), memory
        return Finish("stopped", TERMINATED, stop_reason) if stop_reason else Restart(why), memory
    memory = _with_the_node(outcome, _after_its_progress(outcome, memory))
    drop = _reason_to_drop(cause, node, memory) if cause and node else ""
    if cause and node and drop:
        memory = memory._replace(dropped_for=memory.last_failure)
    is_free = cause is None or cause.kind in FREE_KINDS
    if node and drop and (node.is_dispensable or node.is_unfit):
        is_free = True
    elif not (node and node.is_replaceable and cause and cause.kind is FailureKind.HARDWARE):
        drop = ""
    if cause:
        memory = _with_the_failure(cause, outcome.progress, is_free, memory)
        if (reason := _reason_to_give_up(cause, is_free, limits, restarts, memory)) is not None:
            return Finish("failed", cause.exit_code, reason), memory
    if stop_reason:
        return Finish("stopped", TERMINATED, stop_reason), memory
    if not outcome.halted:
        return Finish("succeeded", 0, ""), memory
    if cause is None and outcome.refuses_state:
        return Restart("the saved state was refused, which uses up no restart"), memory
    if cause is None and outcome.redo:
        return Restart("the warm start differed from a cold one", keeps_its_number=True), memory
    if cause is None:
        return Restart("nodes joined or left"), memory._replace(idle=0, kills=0, nodes_lost=0)
    if not is_free:
        return _after_the_scripts_failure(cause, limits, memory)._replace(drop=drop), memory
    reason = "a node was dropped" if drop else "a node was lost or preempted"
    wait = _growing_wait(memory.nodes_lost - _PROMPT_LOSSES) if limits.restart_delay is None else 0
    if wait:
        reason = f"{memory.nodes_lost} attempts in a row have lost a node with no progress"
    else:
        reason += ", which uses up no restart"
    return Restart(reason, wait=wait, drop=drop), memory


def signature(cause: FailureReport) -> str:
    """The same for like failures, whichever rank, host, pid or address they name."""
    headline = cause.message.partition("\n")[0]
    if cause.kind is FailureKind.HARDWARE:
        headline = headline.partition(": ")[2]
    where = (
        re.findall(r"line \d+, in \S+", cause.traceback)[-1:]
        if cause.kind is FailureKind.EXCEPTION
        else []
    )
    text = re.sub(r"0x[0-9a-f]+|\d+", "", headline) + "".join(where)
    return f"{cause.kind.value} {zlib.crc32(text.encode(errors='replace')):08x}"


def repeats(cause: FailureReport, progress: Progress, memory: RestartHistory) -> bool:
    """Whether it would tell the user nothing that the last failure did not."""
    is_idle = progress in (Progress.NONE, Progress.REPEATED)
    return is_idle and cause.kind not in FREE_KINDS and signature(cause) == memory.last_failure


def may_drop_at_once(cause: FailureReport) -> bool:
    """One such failure is enough, unless other nodes have it too."""
    return cause.kind is FailureKind.HARDWARE or cause.clue is Clue.IMPORT


def _after_its_progress(outcome: Outcome, memory: RestartHistory) -> RestartHistory:
    if outcome.progress is Progress.NEW:
        memory = memory._replace(fruitless=0, idle=0, kills=0, nodes_lost=0, dropped_for="")
        if not (outcome.cause and outcome.cause.clue is Clue.DEVICE):
            memory = memory._replace(times_on_that_node=0)
    elif outcome.progress is Progress.OLD:
        memory = memory._replace(idle=0, kills=0, nodes_lost=0)
    return memory


def _with_the_node(outcome: Outcome, memory: RestartHistory) -> RestartHistory:
    if outcome.cause is None:
        return memory
    failure, node = signature(outcome.cause), outcome.node.id if outcome.node else ""
    is_alike = (failure, node) == (memory.last_failure, memory.last_node)
    times = memory.times_on_that_node + 1 if is_alike else 1
    return memory._replace(last_failure=failure, last_node=node, times_on_that_node=times)


def _with_the_failure(
    cause: FailureReport, progress: Progress, is_free: bool, memory: RestartHistory
) -> RestartHistory:
    is_idle = progress in (Progress.NONE, Progress.REPEATED)
    if is_free:
        return memory._replace(nodes_lost=memory.nodes_lost + is_idle)
    fruitless = memory.fruitless + (progress is not Progress.NEW)
    kills = memory.kills + (is_idle and _is_from_outside(cause))
    return memory._replace(fruitless=fruitless, idle=memory.idle + is_idle, kills=kills)


def _reason_to_drop(cause: FailureReport, node: BlamedNode, memory: RestartHistory) -> str:
    if node.is_unfit:
        return "it cannot run workers"
    if cause.kind in FREE_KINDS or node.others_failed_alike:
        return ""
    times = memory.times_on_that_node
    # The failure has moved on from a node that was dropped for it, so it was not that node's.
    if memory.last_failure == memory.dropped_for:
        is_its_own_after_all = cause.kind is FailureKind.HARDWARE and times >= _TIMES_FOR_A_DEVICE
        return "it has a hardware fault" if is_its_own_after_all else ""
    if cause.kind is FailureKind.HARDWARE:
        return "it has a hardware fault"
    if cause.clue is Clue.IMPORT:
        return "an import fails on it alone"
    needed = _TIMES_FOR_A_DEVICE if cause.clue is Clue.DEVICE else _TIMES_FOR_A_NODE
    if times >= needed and not _is_from_outside(cause):
        return f"it has failed in the same way {times} times in a row, and no other node has"
    return ""


def _reason_to_give_up(
    cause: FailureReport,
    is_free: bool,
    limits: RestartLimits,
    restarts: int,
    memory: RestartHistory,
) -> str | None:
    if is_free:
        if memory.nodes_lost < _MOST_NODES_LOST:
            return None
        return f"{memory.nodes_lost} attempts in a row have lost a node with no progress"
    if limits.max_restarts is None:
        most = _MOST_FRUITLESS_IN_AN_OUTAGE if cause.clue is Clue.OUTAGE else _MOST_FRUITLESS
        if memory.fruitless < most:
            return None
        return f"{memory.fruitless} attempts in a row have made no new progress"
    if restarts < limits.max_restarts:
        return None
    return f"no restart is left of --max-restarts {limits.max_restarts}" if restarts else ""


def _after_the_scripts_failure(
    cause: FailureReport, limits: RestartLimits, memory: RestartHistory
) -> Restart:
    if limits.restart_delay is not None:
        reason = "--restart-delay says so" if limits.restart_delay else _A_RESTART_IS_LEFT
        return Restart(reason, spends_a_restart=True, wait=limits.restart_delay)
    if _is_from_outside(cause):
        wait = _growing_wait(memory.kills - _PROMPT_KILLS)
    else:
        wait = _growing_wait(memory.idle - memory.kills - _PROMPT_FAILURES)
    if wait:
        reason = f"{memory.idle} attempts in a row have got no further"
        return Restart(reason, spends_a_restart=True, wait=wait)
    return Restart(_A_RESTART_IS_LEFT, spends_a_restart=True)


def _growing_wait(times: int) -> float:
    return min(_FIRST_WAIT * 2.0 ** min(times - 1, 10), _LONGEST_WAIT) if times > 0 else 0.0


def _is_from_outside(cause: FailureReport) -> bool:
    return cause.kind is FailureKind.SIGNAL and cause.exit_code in (KILLED, TERMINATED)
