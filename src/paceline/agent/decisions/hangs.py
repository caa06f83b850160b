"""When a job has stalled, and which rank the others are waiting for. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import blame
from .blame import Report

FIRST_WARNING = 60.0
ANSWER_TIME = 4.0
TIME_TO_EXIT = 60.0

USER, STALL, HANG = "user", "stall", "hang"


class RankSnapshot(NamedTuple):
    """Where one rank is."""

    rank: int
    node: int
    stack: str = ""
    place: str = ""
    """The innermost frame of the user's own code."""
    line: int = 0
    in_collective: bool = False
    collectives: dict[str, int] = {}  # noqa: RUF012
    """How many it has begun in each process group."""
    steps: int = 0
    trouble: str = ""
    """Why it could not answer by itself."""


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
    done = [report for report in ended if report.kind == blame.DONE]
    # Under MPI and JAX, a rank whose script is over waits at exit for the others.
    over = {report.rank for report in done}
    if any(s.in_collective for s in snapshots if s.rank not in over):
        snapshots = [s for s in snapshots if s.rank not in over]
    waiting = [s.rank for s in snapshots if s.in_collective]
    suspect, how = _suspect(snapshots)
    if suspect is None and done and waiting:
        return blame.early_exit(done[0])
    if suspect is None:
        first = snapshots[0] if snapshots else RankSnapshot(0, 0)
        same = len({s.place for s in snapshots}) == 1 and first.place
        where = f"all ranks are in {first.place}" if same else "no rank stands out"
        return Report(None, None, "hang", f"{lead}, and {where}", first.stack)
    message = f"{lead}: rank {suspect.rank} {how}"
    if others := sorted(set(waiting) - {suspect.rank}):
        message += f", while {blame.name_ranks(others)} wait{'s' * (len(others) == 1)} for it"
    return Report(suspect.rank, suspect.node, "hang", message, suspect.stack)


def _suspect(snapshots: Sequence[RankSnapshot]) -> tuple[RankSnapshot | None, str]:
    def is_in(found: RankSnapshot) -> tuple[RankSnapshot, str]:
        words = [f"is in {found.place}"] * bool(found.place) + [found.trouble] * bool(found.trouble)
        return found, " and ".join(words) or "gives no stack"

    if stopped := [s for s in snapshots if "stopped" in s.trouble]:
        return is_in(stopped[0])
    furthest: dict[str, int] = {}
    for snapshot in snapshots:
        for group, count in snapshot.collectives.items():
            furthest[group] = max(count, furthest.get(group, 0))
    behind = [s for s in snapshots if any(n < furthest[g] for g, n in s.collectives.items())]
    elsewhere = [s for s in snapshots if not s.in_collective]
    someone_waits = len(elsewhere) < len(snapshots)
    for candidates in (
        [s for s in snapshots if s.trouble and s.place and not s.in_collective],
        [s for s in behind if not s.in_collective],
        elsewhere if someone_waits or len(snapshots) == 1 else [],
    ):
        if candidates:
            return is_in(candidates[0])
    places: dict[str, list[RankSnapshot]] = {}
    for snapshot in snapshots:
        places.setdefault(snapshot.place, []).append(snapshot)
    if someone_waits and len(places) > 1:
        # All wait, but not in the same call. The few have gone astray; of equals, the one ahead.
        odd = min(
            places.values(), key=lambda g: (len(g), g[0] not in behind, -g[0].steps, -g[0].line)
        )
        return odd[0], f"is in another collective than the rest, in {odd[0].place}"
    return is_in(behind[0]) if behind else (None, "")


def grouped(snapshots: Sequence[RankSnapshot]) -> list[dict[str, Any]]:
    """Equal stacks together, the rarest first."""
    groups: dict[tuple[str, str], list[int]] = {}
    for snapshot in sorted(snapshots, key=lambda s: s.rank):
        groups.setdefault((snapshot.stack, snapshot.trouble), []).append(snapshot.rank)
    ordered = sorted(groups.items(), key=lambda item: len(item[1]))
    if len(ordered) > 32:  # a message has a size limit
        rest = sorted(rank for _, ranks in ordered[31:] for rank in ranks)
        ordered[31:] = [(("", "in yet other places"), rest)]
    return [{"ranks": ranks, "stack": stack, "trouble": why} for (stack, why), ranks in ordered]
