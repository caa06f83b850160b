"""When a job has stalled, and which rank the others are waiting for. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..formats.reports import Kind, Position, RankSnapshot, RankState, Report
from . import blame

FIRST_WARNING = 60.0
ANSWER_TIME = 4.0
TIME_TO_EXIT = 60.0

USER, STALL, HANG = "user", "stall", "hang"


_TROUBLES = {
    RankState.ANSWERS: "",
    RankState.SILENT: "does not answer",
    RankState.STOPPED: "is stopped by a signal such as SIGSTOP",
    RankState.NO_RUNNER: "runs no Python of ours",
}


def is_a_stall(pause: float, usual: float) -> bool:
    """Whether a pause between steps stands out from the usual time of a step."""
    return pause > max(3.0, 5 * usual)


class Watchdog:
    """One attempt's clock. Before the first progress it warns, but never calls a hang."""

    def __init__(self, now: float, timeout: float | None) -> None:
        self._timeout = timeout
        self._last = now
        self._progressed = False
        self._warn_after = FIRST_WARNING
        self._not_before = now

    def progress(self, now: float) -> None:
        self._last, self._progressed = now, True

    def silence(self, now: float) -> float:
        return now - self._last

    @property
    def deadline(self) -> float:
        limit = self._timeout if self._timeout and self._progressed else self._warn_after
        return max(self._last + min(limit, self._warn_after), self._not_before)

    def due(self, now: float) -> str | None:
        if now < self.deadline:
            return None
        self._not_before = now + ANSWER_TIME
        if self._timeout and self._progressed and now >= self._last + self._timeout:
            return HANG
        self._warn_after *= 2  # a slow evaluation in every epoch is told of once, not each time
        return STALL


class StackRequest:
    def __init__(self, number: int, now: float, purpose: str, nodes: set[str]) -> None:
        self.number = number
        self.purposes = {purpose}
        self.deadline = now + ANSWER_TIME
        self.unanswered = set(nodes)
        self.snapshots: list[RankSnapshot] = []


def culprit(snapshots: Sequence[RankSnapshot], ended: Sequence[Report], silence: float) -> Report:
    """`ended`: the reports of ranks whose scripts are over."""
    lead = f"no progress for {silence:.0f}s"
    done = [report for report in ended if report.kind is Kind.DONE]
    # Under MPI and JAX, a rank whose script is over waits at exit for the others.
    over = {report.rank for report in done}
    if any(s.position.in_collective for s in snapshots if s.rank not in over):
        snapshots = [s for s in snapshots if s.rank not in over]
    waiting = [s.rank for s in snapshots if s.position.in_collective]
    suspect, how = _suspect(snapshots)
    if suspect is None and done and waiting:
        return blame.early_exit(done[0])
    if suspect is None:
        first = snapshots[0].position if snapshots else Position()
        same = len({s.position.place for s in snapshots}) == 1 and first.place
        where = f"all ranks are in {first.place}" if same else "no rank stands out"
        return Report(Kind.HANG, message=f"{lead}, and {where}", traceback=first.stack)
    message = f"{lead}: rank {suspect.rank} {how}"
    if others := sorted(set(waiting) - {suspect.rank}):
        verb = "waits" if len(others) == 1 else "wait"
        message += f", while {blame.name_ranks(others)} {verb} for it"
    stack = suspect.position.stack
    return Report(Kind.HANG, rank=suspect.rank, node=suspect.node, message=message, traceback=stack)


def _suspect(snapshots: Sequence[RankSnapshot]) -> tuple[RankSnapshot | None, str]:
    def is_in(found: RankSnapshot) -> tuple[RankSnapshot, str]:
        where = f"is in {found.position.place}" if found.position.place else ""
        return found, " and ".join(
            filter(None, (where, _TROUBLES[found.state]))
        ) or "gives no stack"

    if stopped := [s for s in snapshots if s.state is RankState.STOPPED]:
        return is_in(stopped[0])
    furthest: dict[str, int] = {}
    for snapshot in snapshots:
        for group, count in snapshot.collectives.items():
            furthest[group] = max(count, furthest.get(group, 0))
    behind = [s for s in snapshots if any(n < furthest[g] for g, n in s.collectives.items())]
    elsewhere = [s for s in snapshots if not s.position.in_collective]
    someone_waits = len(elsewhere) < len(snapshots)
    for candidates in (
        [s for s in elsewhere if s.state is not RankState.ANSWERS and s.position.place],
        [s for s in behind if not s.position.in_collective],
        elsewhere if someone_waits or len(snapshots) == 1 else [],
    ):
        if candidates:
            return is_in(candidates[0])
    places: dict[str, list[RankSnapshot]] = {}
    for snapshot in snapshots:
        places.setdefault(snapshot.position.place, []).append(snapshot)
    if someone_waits and len(places) > 1:
        # All wait, but not in the same call. The few have gone astray; of equals, the one ahead.
        odd = min(
            places.values(),
            key=lambda g: (len(g), g[0] not in behind, -g[0].steps, -g[0].position.line),
        )
        return odd[0], f"is in another collective than the rest, in {odd[0].position.place}"
    return is_in(behind[0]) if behind else (None, "")


def grouped(snapshots: Sequence[RankSnapshot]) -> list[dict[str, Any]]:
    """Equal stacks together, the rarest first."""
    groups: dict[tuple[str, str], list[int]] = {}
    for snapshot in sorted(snapshots, key=lambda s: s.rank):
        groups.setdefault((snapshot.position.stack, _TROUBLES[snapshot.state]), []).append(
            snapshot.rank
        )
    ordered = sorted(groups.items(), key=lambda item: len(item[1]))
    if len(ordered) > 32:  # a message has a size limit
        rest = sorted(rank for _, ranks in ordered[31:] for rank in ranks)
        ordered[31:] = [(("", "in yet other places"), rest)]
    return [{"ranks": ranks, "stack": stack, "trouble": why} for (stack, why), ranks in ordered]
