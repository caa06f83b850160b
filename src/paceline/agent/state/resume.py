"""The one rule for where training continues: whose state it is, and which of it to load. Pure."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

from ..formats.origin import Identity, Origin

_NAMES = {
    "shapes": "the model or the optimiser",
    "weights": "the first weights",
    "data": "the data",
    "seed": "the seed",
    "settings": "the settings",
    "folder": "the trainer's folder",
}
_DOUBTS = {"weights", "data", "folder"}
"""These suggest another training, and not an edit of the same one."""
_ROUNDING = 0.01


class Relation(IntEnum):
    """Who asks for a training's state."""

    LATER_ATTEMPT = 0
    RESTART = 1
    OTHER_RUN = 2


class Known(NamedTuple):
    """A training of which something is in reach."""

    origin: Origin
    step: int
    """The furthest. 0 if nothing of it is left to load."""
    is_in_memory: bool = False
    has_the_named_checkpoint: bool = False
    """It wrote the one that the script names, so that one's weights are not the first."""
    is_sharded: bool = False


class Asker(NamedTuple):
    origin: Origin
    """As it would be for a new training."""
    runs: Collection[str]
    """This run's id on each node."""
    continues: Collection[str] = ()
    opened: Collection[str] = ()
    """The trainings that earlier calls of this attempt have taken."""
    is_a_loop: bool = False
    """A `Checkpoint`, whose script need not make the same first weights twice."""
    owns_its_folder: bool = False
    """The user gave it a folder, and so has asked for what is in there."""


class Recognition(NamedTuple):
    known: Known | None
    """The training to continue, or else the one that the user would expect."""
    relation: Relation = Relation.LATER_ATTEMPT
    changes: Sequence[str] = ()
    """Of the identity, as the names of its fields."""
    objection: str = ""
    """Why that training is not continued. It can follow "since"."""


class Candidate(NamedTuple):
    """A state of the recognised training that the ranks could go on from."""

    step: int
    path: str = ""
    """Of a checkpoint. Empty for a snapshot."""
    is_exact: bool = False
    """Every rank has its own part, with its random state and buffers."""
    is_witnessed: bool = False
    is_complete: bool = True
    """False for a trainer's checkpoint with no supplement, which lacks part of the state."""
    is_finite: bool = True
    previous_step: int = 0
    slack: int = 0
    """For a snapshot: by how many steps a checkpoint may be ahead, and still lose to it."""


def relation(known: Known, asker: Asker) -> Relation:
    old = known.origin
    if known.is_in_memory or (old.runs and old.runs[-1] in asker.runs):
        is_revised = old.revision != asker.origin.revision
        return Relation.RESTART if is_revised else Relation.LATER_ATTEMPT
    is_continued = any(run in asker.continues for run in old.runs)
    return (
        Relation.RESTART
        if is_continued or (asker.continues and not old.runs)
        else Relation.OTHER_RUN
    )


def recognise(trainings: Sequence[Known], asker: Asker) -> Recognition:
    """Which of them this call continues, if any."""
    judged = [
        _judge(known, trainings, asker)
        for known in trainings
        if known.step and known.origin.training not in asker.opened
    ]

    def order(found: Recognition) -> tuple[float, ...]:
        assert found.known
        old = found.known.origin
        return (
            bool(found.objection),
            found.relation is Relation.OTHER_RUN,
            len(_DOUBTS.intersection(found.changes)),
            len(found.changes),
            old.call != asker.origin.call,
            old.is_finished,
            -found.known.step if found.relation is Relation.RESTART else -old.time,
        )

    return min(filter(None, judged), key=order, default=Recognition(None))


def edits(old: Origin, asker: Asker, known: Known) -> list[str]:
    """What has changed since `old` wrote some of that training's state, and may change a step."""
    new = asker.origin
    if not (old.identity and new.identity):
        return []
    found = ["code"] if old.code != new.code else []
    if relation(
        Known(old, known.step, known.is_in_memory and old.runs == known.origin.runs), asker
    ):
        changes = _changes(known._replace(origin=old), old.identity, new, new.identity)
        found += ["command"] if old.command != new.command else []
        found += [name for name in changes if name != "folder"]
    return found


def in_words(changes: Sequence[str]) -> str:
    names = {**_NAMES, "code": "the code", "command": "the arguments"}
    *first, last = (names[name] for name in changes)
    return f"{', '.join(first)} and {last}" if first else last


def _judge(known: Known, trainings: Sequence[Known], asker: Asker) -> Recognition | None:
    """None if it is evidently another call's, and so not worth a word."""
    old, new, asks = known.origin, asker.origin, relation(known, asker)
    assert new.identity
    if old.identity is None:
        if old.call != new.call:
            return None
        is_over = old.is_finished and asks is not Relation.RESTART
        return Recognition(known, asks, (), "it may have finished" if is_over else "")
    changes = _changes(known, old.identity, new, new.identity)
    if asker.owns_its_folder:
        if "folder" in changes:
            return None
        unfit = "the model or the optimiser is not the same" if "shapes" in changes else ""
        return Recognition(known, asks, changes, unfit)
    if old.identity.loops != new.identity.loops:
        is_expected = old.call == new.call and not old.is_finished
        elsewhere = Recognition(known, asks, changes, "a loop around the call is at another turn")
        return elsewhere if is_expected else None
    # An edit moves the lines. And a script that skips what it has finished changes the count.
    has_lines = old.code == new.code and not known.has_the_named_checkpoint
    is_the_call = old.identity.site == new.identity.site if has_lines else old.call == new.call
    if old.is_finished and old.call != new.call and "folder" in changes:
        is_the_call = False
    is_in_doubt = not _DOUBTS.isdisjoint(changes) or asker.is_a_loop
    if is_in_doubt and not is_the_call and (old.is_finished or old.call != new.call):
        return None
    if asks is Relation.LATER_ATTEMPT:
        # A trainer's folder is often named after the time.
        is_lenient = asker.is_a_loop and not old.is_finished
        allowed = {"settings", *_DOUBTS} if is_lenient else {"folder"}
    elif asks is Relation.RESTART:
        is_another = old.is_finished and "folder" in changes
        allowed = {"folder", "settings", "seed"} | (set() if is_another else _DOUBTS)
    else:
        allowed = set()
    objection = ""
    if asks is Relation.OTHER_RUN and old.command != new.command:
        objection = "the command is not the same"
    elif asks is Relation.OTHER_RUN and old.is_finished and not _has_a_sequel(old, trainings):
        objection = "that training has finished"
    elif forbidden := [name for name in changes if name not in allowed]:
        objection = f"there is a change in {in_words(forbidden)}"
    return Recognition(known, asks, changes, objection)


def _changes(known: Known, old: Identity, origin: Origin, new: Identity) -> list[str]:
    changes = [name for name in _NAMES if getattr(old, name) != getattr(new, name)]
    excused = set()
    # An earlier call of this attempt has taken its last steps again, and may have rounded anew.
    if known.has_the_named_checkpoint or (origin.call and _are_close(old, new)):
        excused.add("weights")
    if known.origin.world_size != origin.world_size:  # scripts scale these by the number of ranks
        excused.add("settings")
        if known.is_sharded:  # the sample is of the first rank's shards
            excused.add("weights")
        if ":" in old.data + new.data:
            excused.add("data")
    return [name for name in changes if name not in excused]


def _are_close(old: Identity, new: Identity) -> bool:
    if len(old.weight_sample) != len(new.weight_sample):
        return False
    distance = math.dist(old.weight_sample, new.weight_sample)
    return 0 < distance <= _ROUNDING * math.hypot(*old.weight_sample)


def is_the_latest(known: Known, trainings: Sequence[Known]) -> bool:
    """Whether its script has got no further than this training."""
    own = known.origin
    others = (x.origin for x in trainings if x.step)
    return not any(x.call > own.call and not set(x.runs).isdisjoint(own.runs) for x in others)


def _has_a_sequel(old: Origin, trainings: Sequence[Known]) -> bool:
    """Whether its script was cut off in a later training, which needs this one's result."""
    return any(
        other.runs[-1:] == old.runs[-1:] and other.time > old.time and not other.is_finished
        for other in (known.origin for known in trainings)
    )


def choose(
    candidates: Sequence[Candidate], wants_a_witness: bool, takes_incomplete: bool
) -> Candidate | None:
    """Of two that are alike, the later in the list wins."""
    usable = [x for x in candidates if x.is_finite and (x.is_complete or takes_incomplete)]
    usable.sort(key=lambda x: x.step)
    snapshots = [x for x in usable if not x.path]
    checkpoint = next((x for x in reversed(usable) if x.path), None)
    if not snapshots:
        return checkpoint
    newest = snapshots[-1]
    if checkpoint and checkpoint.step > newest.step + newest.slack:
        return checkpoint
    # A rank died in mid-copy, or in the next step. One snapshot further back, nothing is missing.
    near = reversed([x for x in snapshots if x.step >= min(newest.previous_step, newest.step)])
    return max(near, key=lambda x: (x.is_exact, x.is_exact and x.is_witnessed and wants_a_witness))


def is_near(snapshot: Candidate | None, step: int) -> bool:
    """Whether it is worth its lag behind a checkpoint of that step that lacks some state.

    Twice the slack, since the newest snapshot may have been passed over for the one before it.
    """
    return snapshot is not None and step <= snapshot.step + 2 * snapshot.slack
