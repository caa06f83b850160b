"""Finds the rank that the others wait for where no flight recorder tells. Pure.

That is so under JAX, TensorFlow, Horovod and MPI, and under gloo before torch 2.8.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..formats.reports import RankSnapshot, RankState
from . import wording
from .blame import name_ranks
from .wording import HangExplanation


def find(snapshots: Sequence[RankSnapshot]) -> HangExplanation | None:
    waiting = [s for s in snapshots if s.position.in_collective]
    elsewhere = [s for s in snapshots if not s.position.in_collective]
    behind = _behind(snapshots)
    for candidates in (
        [s for s in elsewhere if s.state is RankState.SILENT and s.position.place],
        [s for s in elsewhere if s.rank in behind],
        elsewhere if waiting or len(snapshots) == 1 else [],
    ):
        if candidates:
            return _finding(candidates, waiting, wording.doing(candidates[0]))
    places: dict[str, list[RankSnapshot]] = {}
    for snapshot in waiting:
        places.setdefault(snapshot.position.place, []).append(snapshot)
    if len(places) > 1:
        *few, most = sorted(places.values(), key=len)
        if 2 * len(most) <= len(waiting):
            return HangExplanation(
                "the ranks are in different collectives", [s.rank for s in waiting]
            )
        odd = [snapshot for group in few for snapshot in group]
        how = f"is in another collective than the rest, in {odd[0].position.place}"
        return _finding(odd, waiting, how)
    late = [s for s in snapshots if s.rank in behind]
    return _finding(late, waiting, wording.doing(late[0])) if late else None


def _behind(snapshots: Sequence[RankSnapshot]) -> set[int]:
    """Those that have begun fewer collectives than others in one of their groups."""
    if any(s.traffic.has_recorder or s.traffic.recent for s in snapshots):
        return set()  # the recorder would have shown it, and gloo counts sends in as well
    furthest: dict[str, int] = {}
    for snapshot in snapshots:
        for group, count in snapshot.collectives.items():
            furthest[group] = max(count, furthest.get(group, 0))
    return {s.rank for s in snapshots if any(n < furthest[g] for g, n in s.collectives.items())}


def _finding(
    found: Sequence[RankSnapshot], waiting: Sequence[RankSnapshot], how: str
) -> HangExplanation:
    """`how`: what the first of them is doing."""
    suspects = [snapshot.rank for snapshot in found]
    others = {snapshot.rank for snapshot in waiting}.difference(suspects)
    if len(suspects) > 1:
        who = wording.subject(others, "waits", "wait") if others else "the others may be waiting"
        return HangExplanation(f"{who} for {name_ranks(suspects)}", suspects)
    summary = f"rank {suspects[0]} {how}"
    if others:
        summary += f", while {wording.subject(others, 'waits', 'wait')} for it"
    return HangExplanation(summary, suspects)
