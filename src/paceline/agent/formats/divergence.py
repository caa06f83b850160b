"""When a training goes back: what the ranks have found, or the user has asked for."""

from typing import NamedTuple, Optional

from . import codec

RETRY, SKIP, IGNORE = "retry", "skip", "ignore"


@codec.stored_as("divergence")
class Divergence(NamedTuple):
    training: str
    earliest: int
    step: int
    """The weights stopped being finite in one of the steps from `earliest` to this one."""
    ranks: list[int] = []  # noqa: RUF012
    """The first few whose loss was not finite in that step, unless all of several had that."""
    samples: str = ""
    """Those of the step, in words."""
    node: str = ""
    """The id of those ranks' node, if it is one."""
    tries: int = 0
    """How often the job has gone back without getting past it."""
    call: int = 0
    """As in `Origin`."""

    @property
    def rank(self) -> Optional[int]:
        return self.ranks[0] if len(self.ranks) == 1 else None


@codec.stored_as("skip")
class Skip(NamedTuple):
    """These steps change no weight."""

    training: str
    first: int
    last: int


class FaultPassed(NamedTuple):
    """The step that had diverged was finite when it was taken again."""


class Course(NamedTuple):
    """`paceline restart --step` and `--skip`."""

    back_to: Optional[int] = None
    skip: int = 0


class CourseTaken(NamedTuple):
    training: str
    course: Course
    step: Optional[int]
    """From which the training goes on. None if no state is old enough, so that nothing changes."""

    def applied_to(self, skips: list[Skip]) -> list[Skip]:
        """What was left out after that step belongs to the way that the user has given up."""
        step, (back_to, count) = self.step, self.course
        if step is None:
            return skips
        kept = [x for x in skips if not back_to or x.training != self.training or x.last <= step]
        return [*kept, Skip(self.training, step + 1, step + count)] if count else kept
