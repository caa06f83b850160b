"""The words in which a hang is explained. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..formats.reports import Awaited, FailureKind, RankSnapshot, RankState
from ..formats.traffic import RECV, SEND, Call
from .blame import name_ranks
from .wait_graph import Wait

TROUBLES = {
    RankState.SILENT: "does not answer",
    RankState.STOPPED: "is stopped by a signal such as SIGSTOP",
    RankState.NO_RUNNER: "gives no Python stack",
}

_MOST_LINES = 4
_MOST_VALUES = 3


class HangExplanation(NamedTuple):
    summary: str
    suspects: Sequence[int] = ()
    """If there is only one, it is the culprit."""
    details: Sequence[str] = ()
    kind: FailureKind = FailureKind.HANG


def subject(ranks: Iterable[int], one: str, several: str) -> str:
    """Such as `rank 1 waits` or `ranks 0, 2 wait`."""
    ordered = sorted(ranks)
    return f"{name_ranks(ordered)} {one if len(ordered) == 1 else several}"


def doing(snapshot: RankSnapshot | None) -> str:
    """What one rank is busy with, as the predicate of a sentence."""
    if snapshot is None:
        return "does not answer"
    position, parts = snapshot.position, []
    if position.place:
        parts.append(f"is in {position.place}")
    if awaited := position.awaited:
        where = f", which is in {awaited.place}" if awaited.place else ""
        parts.append(f"waits for {awaited.what}{where}")
    if snapshot.state in TROUBLES:
        parts.append(TROUBLES[snapshot.state])
    return " and ".join(parts) or "gives no stack"


def stack(snapshot: RankSnapshot | None) -> str:
    return with_awaited(snapshot.position.brief, snapshot.position.awaited) if snapshot else ""


def with_awaited(own: str, awaited: Awaited | None) -> str:
    if not (awaited and awaited.brief):
        return own
    frames = awaited.brief.partition("\n")[2]
    return f"{own}\nStack of {awaited.what}:\n{frames}".lstrip("\n")


def call(made: Call) -> str:
    """Such as `all_reduce of 100x30 float32, at train (train.py:18)`."""
    text = made.name
    if made.dtype and made.name != "barrier":
        text += f" of {'x'.join(map(str, made.shape)) or 1} {made.dtype}"
    if made.peer is not None:
        text += f" {'to' if made.name == SEND else 'from'} rank {made.peer}"
    if made.tag and made.name in (SEND, RECV):
        text += f" with tag {made.tag}"
    return f"{text}, at {made.place}" if made.place else text


def waits(found: Sequence[Wait], world_size: int) -> list[str]:
    """A line for each of the first few."""
    lines = []
    for wait in found[:_MOST_LINES]:
        text = subject(wait.arrived, "waits", "wait")
        if wait.absent and not wait.call.is_a_transfer:
            text += f" for {name_ranks(wait.absent)}"
        text += f" in {call(wait.call)}"
        if len(wait.members) < world_size and not wait.call.is_a_transfer:
            text += f", in the group of {name_ranks(wait.members)}"
        lines.append(sentence(text))
    rest = {rank for wait in found[_MOST_LINES:] for rank in wait.arrived}
    if rest := rest.difference(*(wait.arrived for wait in found[:_MOST_LINES])):
        lines.append(sentence(subject(rest, "waits", "wait") + " in further calls"))
    return lines


def counts_that_differ(snapshots: Mapping[int, RankSnapshot]) -> list[str]:
    """A line for the optimiser's steps, and for the script's own counters, where ranks differ."""
    counts: dict[str, dict[int, list[int]]] = {}
    for rank, snapshot in sorted(snapshots.items()):
        own = {f"The script's `{name}`": x for name, x in snapshot.position.counters.items()}
        for name, value in {"Optimiser steps in this attempt": snapshot.steps, **own}.items():
            if value is not None:
                counts.setdefault(name, {}).setdefault(value, []).append(rank)
    lines = []
    for name, by_value in counts.items():
        if len(by_value) > 1:
            rarest = sorted(by_value.items(), key=lambda item: len(item[1]))[:_MOST_VALUES]
            parts = [f"{value} on {name_ranks(ranks)}" for value, ranks in sorted(rarest)]
            more = "; and others" if len(by_value) > _MOST_VALUES else ""
            lines.append(f"{name}: {'; '.join(parts)}{more}.")
    return lines[:2]


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
