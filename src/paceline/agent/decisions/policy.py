"""Whether the job goes on after an attempt, and why. Pure."""

from __future__ import annotations

from typing import NamedTuple, Union

from ..formats.reports import TERMINATED, Kind, Report

FREE_KINDS = (Kind.NODE_LOST, Kind.PREEMPTED)
"""Failures that are not the script's, and so spend no restart."""


class Outcome(NamedTuple):
    """Of one attempt."""

    cause: Report | None
    halted: bool = True
    """Its workers were told to end."""
    redo: bool = False
    """A warm worker would have differed from a cold one."""
    hopeless: bool = False
    """No attempt could run at all."""


class Restart(NamedTuple):
    reason: str
    spends_a_restart: bool = False
    keeps_its_number: bool = False


class Finish(NamedTuple):
    state: str
    exit_code: int
    reason: str
    """Empty where the state and the cause say it all."""


Decision = Union[Restart, Finish]


def decide(outcome: Outcome, restarts: int, max_restarts: int, stop_reason: str | None) -> Decision:
    """`restarts` have been spent so far."""
    cause = outcome.cause
    if cause and outcome.hopeless:
        return Finish("failed", cause.exit_code, "")
    is_the_scripts = cause is not None and cause.kind not in FREE_KINDS
    if cause and is_the_scripts and restarts >= max_restarts:
        reason = f"no restart is left of --max-restarts {max_restarts}" if max_restarts else ""
        return Finish("failed", cause.exit_code, reason)
    if stop_reason:
        return Finish("stopped", TERMINATED, stop_reason)
    if not outcome.halted:
        return Finish("succeeded", 0, "")
    if is_the_scripts:
        return Restart("the script failed, and a restart is left", spends_a_restart=True)
    if cause:
        return Restart("a node was lost or preempted, which spends no restart")
    if outcome.redo:
        return Restart("the warm start differed from a cold one", keeps_its_number=True)
    return Restart("nodes joined or left")
