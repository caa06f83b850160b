"""Finds ranks that make one call in different ways. Pure."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Callable, TypeVar

from ..formats.reports import RankSnapshot
from ..formats.traffic import JOINING, NEW_GROUP, Call, Endpoint, members_of
from . import wording
from .blame import name_ranks
from .wait_graph import Wait, WaitGraph
from .wording import HangExplanation

Made = TypeVar("Made")

# In the others, such as all_to_all and gather, ranks may give different sizes.
_EQUAL_SIZES = ("all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_MOST_SIDES = 3


def on_where_to_meet(
    snapshots: Mapping[int, RankSnapshot], world_size: int
) -> HangExplanation | None:
    """Why a process group cannot form, if the ranks' arguments say so."""
    if not any(x.name == JOINING for seen in snapshots.values() for x in seen.traffic.waits):
        return None
    given = {rank: x.traffic.endpoint for rank, x in snapshots.items() if x.traffic.endpoint}
    lead = "the process group cannot form, since"
    aspects: list[tuple[str, Callable[[Endpoint], int]]] = [
        ("port", lambda endpoint: endpoint.port),
        ("world size", lambda endpoint: endpoint.size),
    ]
    for noun, value in aspects:
        sides = _sides(given, value)
        if len(sides) > 1:
            parts = [f"{value(given[x[0]])} on {name_ranks(x)}" for x in sides[:_MOST_SIDES]]
            return HangExplanation(f"{lead} its {noun} is {', but '.join(parts)}", _odd_ones(sides))
    size = max((endpoint.size for endpoint in given.values()), default=0)
    if size > world_size:
        advice = "Let init_process_group take its world size from WORLD_SIZE."
        return HangExplanation(
            f"{lead} it waits for {size} ranks, and the job has {world_size}", (), [advice]
        )
    for twins in _sides(given, lambda endpoint: endpoint.rank):
        if len(twins) > 1:
            claimed = given[twins[0]].rank
            summary = f"{lead} {name_ranks(twins)} all call themselves rank {claimed}"
            advice = "Let init_process_group take its rank from RANK, not from LOCAL_RANK."
            return HangExplanation(summary, [rank for rank in twins if rank != claimed], [advice])
    astray = [
        rank
        for rank, endpoint in sorted(given.items())
        if endpoint.host in _LOOPBACK and snapshots[rank].node and _is_joining(snapshots[rank])
    ]
    if astray and len(given) == world_size:
        who = wording.subject(astray, "looks", "look")
        summary = f"{lead} {who} for rank 0 at {given[astray[0]].host}, on another node"
        return HangExplanation(summary, astray, ["Leave MASTER_ADDR as it was given."])
    return None


def on_who_is_in_a_group(
    snapshots: Mapping[int, RankSnapshot], world_size: int
) -> HangExplanation | None:
    """torch names groups in the order of their making, so ranks that skip one mix them up."""
    calls: dict[str, dict[int, Call]] = {}
    for rank, seen in snapshots.items():
        for call in seen.traffic.waits:
            # Under NCCL, the parts of a group that is split share a name by right.
            if call.name == NEW_GROUP or call.backend == "gloo":
                calls.setdefault(call.group, {})[rank] = call
    for rank, seen in snapshots.items():
        for name in seen.traffic.groups.keys() & calls.keys():
            calls[name][rank] = Call(NEW_GROUP, members=seen.traffic.groups[name])
    # Ranks may stop at different groups. The one that most have come to shows them all.
    for made in sorted(calls.values(), key=len, reverse=True):
        sides = _sides(made, lambda call: tuple(call.members))
        if len(sides) > 1:
            details = [
                f"{wording.subject(side, 'gives', 'give')} it "
                + name_ranks(members_of(made[side[0]], side[0], world_size))
                for side in sides[:_MOST_SIDES]
            ]
            details.append("every rank must make every group, in the same order")
            summary = "the ranks give different members to one call of new_group"
            return HangExplanation(summary, sorted(made), list(map(wording.sentence, details)))
    return None


def in_a_call(graph: WaitGraph, snapshots: Mapping[int, RankSnapshot]) -> HangExplanation | None:
    """Of the collectives that some rank waits in."""
    recent = _recent_calls(snapshots)
    for wait in graph.waits:
        if wait.call.number and not wait.call.is_a_transfer:
            made = {**_of_members(recent, wait.call, wait.members), **wait.arrived}
            if finding := _compare(made, snapshots):
                return finding
    return None


def in_any_recent_call(
    snapshots: Mapping[int, RankSnapshot], world_size: int
) -> HangExplanation | None:
    """When a library has noticed a difference. The rank that died of it has lost its record."""
    recent = _recent_calls(snapshots)
    for made in recent.values():
        rank, call = next(iter(made.items()))
        members = members_of(call, rank, world_size)
        if not call.is_a_transfer and (
            found := _compare(_of_members(recent, call, members), snapshots)
        ):
            return found
    return None


def in_a_transfer(wait: Wait, snapshots: Mapping[int, RankSnapshot]) -> HangExplanation | None:
    """Of a send and a receive that have both been made, and do not end."""
    rank, call = next(iter(wait.arrived.items()))
    theirs = _of_members(_recent_calls(snapshots), call.counterpart(rank), wait.members)
    made = {**theirs, **wait.arrived}
    if len(_sides(made, lambda x: (x.tag, x.dtype, math.prod(x.shape)))) < 2:
        return None
    details = [wording.sentence(f"rank {x} calls {wording.call(made[x])}") for x in sorted(made)]
    summary = f"a send and a receive between {name_ranks(wait.members)} differ in tag, size or type"
    return HangExplanation(summary, wait.members, details)


def _compare(
    made: Mapping[int, Call], snapshots: Mapping[int, RankSnapshot]
) -> HangExplanation | None:
    name = next(iter(made.values())).name
    aspects: list[tuple[str, Callable[[Call], Hashable]]] = [
        ("the ranks are in different collectives", lambda call: call.name)
    ]
    if name in _EQUAL_SIZES:
        aspects.append((f"the ranks' sizes differ in one {name}", lambda x: math.prod(x.shape)))
        aspects.append((f"the ranks' types differ in one {name}", lambda call: call.dtype))
    if all(call.peer is not None for call in made.values()):
        aspects.append((f"the ranks name different sources in one {name}", lambda x: x.peer))
    for summary, aspect in aspects:
        sides = _sides(made, aspect)
        if len(sides) == 1:
            continue
        suspects = _odd_ones(sides)
        if uneven := _uneven_steps(made, snapshots):
            summary = uneven
        elif len(suspects) < len(made):
            summary += f", and {wording.subject(suspects, 'is', 'are')} unlike the rest"
        shown = sides[:_MOST_SIDES]
        lines = [f"{wording.subject(x, 'calls', 'call')} {wording.call(made[x[0]])}" for x in shown]
        return HangExplanation(summary, suspects, list(map(wording.sentence, lines)))
    return None


def _uneven_steps(made: Mapping[int, Call], snapshots: Mapping[int, RankSnapshot]) -> str:
    """Some ranks are in the next training step, and the others in something else."""
    training = [rank for rank, call in made.items() if call.is_in_every_step]
    others = [rank for rank, call in made.items() if not call.is_in_every_step]
    if not training or not others or made[training[0]].name == made[others[0]].name:
        return ""
    if any(made[rank].place == made[training[0]].place for rank in others):
        return ""
    steps, left_after = snapshots[training[0]].steps, snapshots[others[0]].steps
    if steps is None or left_after is None:
        return ""
    return (
        f"the ranks take different numbers of steps, or only some make a call: "
        f"{wording.subject(others, 'is', 'are')} in {made[others[0]].name} after {left_after} "
        f"steps, while {wording.subject(training, 'seems', 'seem')} to be in step {steps + 1}"
    )


def _sides(made: Mapping[int, Made], aspect: Callable[[Made], Hashable]) -> list[list[int]]:
    """The ranks that agree with each other, the fewest first."""
    sides: dict[Hashable, list[int]] = {}
    for rank in sorted(made):
        sides.setdefault(aspect(made[rank]), []).append(rank)
    return sorted(sides.values(), key=len)


def _odd_ones(sides: Sequence[Sequence[int]]) -> list[int]:
    """All but the majority, if there is one."""
    has_majority = 2 * len(sides[-1]) > sum(map(len, sides))
    return sorted(rank for side in (sides[:-1] if has_majority else sides) for rank in side)


def _recent_calls(snapshots: Mapping[int, RankSnapshot]) -> dict[Hashable, dict[int, Call]]:
    found: dict[Hashable, dict[int, Call]] = {}
    for rank, snapshot in snapshots.items():
        for call in snapshot.traffic.recent:
            found.setdefault((call.series, call.number), {})[rank] = call
    return found


def _of_members(
    recent: Mapping[Hashable, Mapping[int, Call]], call: Call, members: Sequence[int]
) -> dict[int, Call]:
    made = recent.get((call.series, call.number), {})
    return {rank: made[rank] for rank in members if rank in made}


def _is_joining(snapshot: RankSnapshot) -> bool:
    return any(call.name == JOINING for call in snapshot.traffic.waits)
