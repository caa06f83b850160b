"""Whether an attempt has got further than those before it. Pure."""

from __future__ import annotations

from enum import Enum, auto

from ..formats.memory import AttemptProgress, RestartHistory

_LONG_ENOUGH = 60.0
_MOST_MARKS, _MOST_FINGERPRINTS = 16, 8


class Progress(Enum):
    NONE = auto()
    REPEATED = auto()
    """It did just what the last one did."""
    OLD = auto()
    """It trained, but ended short of where an earlier one had been."""
    NEW = auto()


def of_all(one: AttemptProgress, other: AttemptProgress) -> AttemptProgress:
    """The result is the same in any order."""
    marks = {name: max(x, one.marks.get(name, x)) for name, x in other.marks.items()}
    fingerprint = max(one.fingerprint, other.fingerprint)
    return AttemptProgress(max(one.steps, other.steps), {**one.marks, **marks}, fingerprint)


def judge(
    work: AttemptProgress, active_for: float, memory: RestartHistory
) -> tuple[Progress, RestartHistory]:
    """`active_for`: from the attempt's first sign of progress to its last."""
    higher = {name: x for name, x in work.marks.items() if x > memory.best.get(name, 0)}
    best = {**memory.best, **higher}
    if any(map(_counts_epochs, higher)):  # steps may be counted anew in each epoch
        best.update({name: x for name, x in work.marks.items() if not _counts_epochs(name)})
    fingerprint = f"{work.steps} {work.fingerprint}"
    earlier = memory.fingerprints
    memory = memory._replace(
        best=dict(list(best.items())[:_MOST_MARKS]),
        fingerprints=[*earlier, fingerprint][-_MOST_FINGERPRINTS:],
    )
    knows_its_step = not all(map(_counts_epochs, work.marks))
    if higher.keys() & memory.best.keys():
        return Progress.NEW, memory
    if not work.steps:  # under JAX, for one, we see no steps
        is_long = active_for >= _LONG_ENOUGH
        if is_long and not knows_its_step:
            return Progress.NEW, memory
        return (Progress.OLD if is_long else Progress.NONE), memory
    if not knows_its_step and fingerprint not in earlier:
        return Progress.NEW, memory
    is_repeated = earlier[-1:] == [fingerprint] or work.marks.items() <= memory.best.items()
    return (Progress.REPEATED if is_repeated else Progress.OLD), memory


def _counts_epochs(name: str) -> bool:
    return "epoch" in name
