"""How a rank has ended, or where it is. Workers, nodes and the coordinator all use these."""

from enum import Enum
from typing import Annotated, NamedTuple, Optional

from .codec import Amount, untagged
from .traffic import Traffic

TERMINATED = 143
"""The exit code of what SIGTERM has ended, and so of a job that was stopped."""
KILLED = 137
LAUNCHER_KILLED = "the launcher was killed"
"""The reason of such a stop, as it is stored."""


class FailureKind(Enum):
    """Of a failure, or `DONE` for a clean end. The values are stored in events."""

    DONE = "done"
    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out-of-memory"
    EARLY_EXIT = "early-exit"
    HANG = "hang"
    HARDWARE = "hardware"
    DIVERGED = "diverged"
    NODE_LOST = "node-lost"
    PREEMPTED = "preempted"


class Clue(Enum):
    """What the words of an error say about its cause, beyond its kind."""

    NONE = "none"
    TIMED_OUT = "timed-out"
    """The rank gave up waiting for others."""
    CALLS_DIFFER = "calls-differ"
    """It has noticed that the ranks disagree, which does not say who is wrong."""
    DEVICE = "device"
    """A CUDA error that either the script or a broken GPU can cause."""
    LOADER_KILLED = "loader-killed"
    IMPORT = "import"
    OUTAGE = "outage"
    """An error of storage or of the network, which may pass."""


@untagged
class PaceReading(NamedTuple):
    """How quickly a rank steps. A stall is the pair of times between which it made no step."""

    steps: int
    first: Amount
    last: Amount
    steady: Optional[Amount]
    stalls: list[Annotated[list[Amount], lambda times: len(times) == 2]]


@untagged
class Suspect(NamedTuple):
    rank: int
    message: str
    traceback: str


class FailureReport(NamedTuple):
    """How one rank's script ended, or why an attempt did."""

    kind: FailureKind
    rank: Optional[int] = None
    node: Optional[int] = None
    message: str = ""
    traceback: str = ""
    exit_code: int = 1
    consequence: bool = False
    """It only lost a peer."""
    quoted: bool = False
    """The message is the text that the script gave to `sys.exit`."""
    clue: Clue = Clue.NONE
    suspects: list[Suspect] = []  # noqa: RUF012
    """Where the evidence does not single out one rank."""


class StopMode(Enum):
    """How the workers of an attempt are ended, from the slowest way to the quickest."""

    FULL_GRACE = "full-grace"
    SHORT_GRACE = "short-grace"
    BREAK_DEADLOCK = "break-deadlock"
    """As `SHORT_GRACE`, once all that are left of the whole job only wait for each other."""
    KILL = "kill"

    def is_quicker_than(self, other: "StopMode") -> bool:
        modes = list(StopMode)
        return modes.index(self) > modes.index(other)


class Awaited(NamedTuple):
    """A thread or a process of its own that a rank waits for."""

    what: str
    pid: int = 0
    place: str = ""
    brief: str = ""
    is_any: bool = False
    """It is whichever of the rank's processes has a task, which the agent finds out."""


class Position(NamedTuple):
    """Where a script's main thread is."""

    stack: str = ""
    place: str = ""
    """The innermost frame of the user's own code."""
    line: int = 0
    in_collective: bool = False
    brief: str = ""
    """The stack, with most frames of libraries folded."""
    within: str = ""
    """The last few functions of a library, such as a trainer, between `place` and torch."""
    counters: dict[str, int] = {}  # noqa: RUF012
    """The script's own variables that are named like a step or an epoch."""
    awaited: Optional[Awaited] = None
    error: Optional[FailureReport] = None
    """A failure that the rank has met, and has not yet died of."""
    may_recover: bool = False
    """An `except` block has caught that error."""
    is_importing: bool = False


class RankState(Enum):
    ANSWERS = "answers"
    SILENT = "silent"
    STOPPED = "stopped"
    NO_RUNNER = "no-runner"
    FINISHED = "finished"
    """Its script has run to its end, and so has not asked to exit."""
    ENDED = "ended"
    """In any other way."""


class RankSnapshot(NamedTuple):
    rank: int
    node: int = 0
    position: Position = Position()
    collectives: dict[str, int] = {}  # noqa: RUF012
    """How many it has begun in each process group."""
    steps: Optional[int] = None
    """Unless the rank could not tell."""
    state: RankState = RankState.ANSWERS
    traffic: Traffic = Traffic()
    is_computing: bool = False
    """It has lately used the CPU."""


class WeightSample(NamedTuple):
    """One rank's view of weights that all `ranks` of its group should have alike."""

    key: str
    """Of the group and the optimiser."""
    step: int
    """How many that optimiser has taken in this attempt."""
    rank: int
    ranks: int
    values: list[float]
    """One for each parameter."""
    names: list[str]
    """From the first rank of the group alone."""
