"""The events of a run's log. Their docstrings make the manual's table.

A field with a default may be absent from a stored event. One that lacks another is dropped as
damaged. A later release may add types and fields.
"""

import re
from typing import Annotated, Any, NamedTuple, Optional, Union

from . import codec
from .codec import Amount, stored_as
from .reports import PaceReading, Suspect

FINAL_STATES = ("succeeded", "failed", "stopped")
PLATFORMS_ENDING = "end"
"""The key of the failure that a platform gives for a job that no agent has ended."""

_LATEST = 1e11  # the year 5138, which every calendar function still takes
_RANK = re.compile("[0-9]{1,9}")


def _one_of(*known: Optional[str]) -> object:
    return known.__contains__


class Event(codec.Record):
    key: str = ""
    """An event of the whole job is in every node's log, and its copies share this."""
    time: Annotated[float, lambda time: 0 <= time < _LATEST] = 0.0


@stored_as("node")
class NodeStarted(Event):
    """An agent has started, and says whether it writes `recap` events."""

    name: str
    hardware: str
    recaps: bool = False


@stored_as("held")
class AwaitingRelease(Event):
    """The node is ready, and waits for its turn in a measurement."""


@stored_as("attempt")
class AttemptBegan(Event):
    """An attempt begins. If `auto` is set, `max_restarts` does not apply."""

    attempt: int
    restarts: int
    max_restarts: int
    nodes: int
    world_size: int
    round: int = 0
    auto: bool = False
    reason: str = ""
    revision: int = 0


@stored_as("delay")
class RestartDelayed(Event):
    """The job waits after that attempt."""

    attempt: int
    seconds: Amount
    reason: str


@stored_as("hold")
class JobHeld(Event):
    """The job has failed in that attempt, and waits for `paceline restart`."""

    attempt: int
    seconds: Amount
    reason: str


@stored_as("revised")
class CodeRevised(Event):
    """The user has asked for that revision of the code, from that attempt on."""

    revision: int
    attempt: int


@stored_as("dropped")
class NodeDropped(Event):
    """A node is out of the job."""

    name: str
    machine: str
    reason: str


@codec.untagged
class ImportDelay(NamedTuple):
    """The main cause of the imports that each restart repeats."""

    module: str
    """What the script should import earlier."""
    offender: str
    """The module that the reason is about: that one, or one that it imports."""
    reason: str
    move_to: str
    seconds: Amount
    """For all that is not preloaded."""


@stored_as("workers")
class WorkersStarted(Event):
    """This node's workers have started, and `reason` says why they started cold.

    `incomplete` says why the list of imports ends early, and `delay` names the main cause of the
    imports that each restart repeats.
    """

    attempt: int
    ranks: list[int]
    pids: list[int]
    warm: bool
    node: int = 0
    name: str = ""
    host: str = ""
    framework: Optional[str] = None
    reason: Optional[str] = None
    preloaded: int = 0
    left_out: dict[str, str] = {}  # noqa: RUF012
    incomplete: str = ""
    delay: Optional[ImportDelay] = None


@stored_as("failure")
class Failure(Event):
    """The cause of a failed attempt.

    A `provisional` one is from a node that lost the coordinator, and gives way to the
    coordinator's. `quoted` marks a message that the script gave to `sys.exit`. `repeats` marks one
    that is like the last, with no progress between them.
    """

    kind: str
    rank: Optional[int]
    node: Optional[int]
    attempt: int
    message: str
    traceback: str = ""
    others: str = ""
    suspects: list[Suspect] = []  # noqa: RUF012
    exit_code: int = 1
    quoted: bool = False
    provisional: bool = False
    repeats: bool = False

    @property
    def is_the_platforms(self) -> bool:
        return self.key == PLATFORMS_ENDING

    @property
    def headline(self) -> str:
        """It may have more lines."""
        who = f"rank {self.rank}"
        if self.node and self.rank is not None:
            who += f" (node {self.node})"
        if self.kind == "exception":
            return f"{who} raised {self.message}"
        if self.kind == "signal":
            return f"{who} was killed by {self.message}"
        if self.kind == "out-of-memory":
            return f"{who} ran out of memory, and the kernel killed it with {self.message}"
        if self.rank is None or self.kind in ("hang", "diverged"):
            return self.message
        return f"{who} exited: {self.message}" if self.quoted else f"{who} {self.message}"

    @property
    def first_line(self) -> str:
        return self.headline.partition("\n")[0]

    def fill_in(self) -> None:
        vars(self).setdefault("quoted", not self.message.startswith("exited with"))

    def to_json(self) -> dict[str, Any]:
        """As `paceline why --json` shows it."""
        shown = ("kind", "rank", "node", "attempt", "message", "traceback", "others", "suspects")
        return {name: codec.to_json(getattr(self, name)) for name in shown}


@stored_as("note")
class Note(Event):
    """A line for the user. If it tells of a wait, it says what is `awaited`."""

    level: Annotated[str, _one_of("info", "warning")]
    text: str
    awaited: str = ""
    revision: Optional[int] = None

    def fill_in(self) -> None:
        if found := re.match("waiting(:| for) (.*)", self.text):
            vars(self).setdefault("awaited", found[2])


@stored_as("metrics")
class MetricValues(Event):
    """Rank 0's latest metrics, with `null` if not finite, and its steps in this attempt."""

    values: dict[str, Optional[float]]
    step: int


@stored_as("recap")
class Recap(Event):
    """The last values of metrics that have not been logged for 64 KiB of events.

    With these, `status` need decode only the last samples of a long run.
    """

    values: dict[str, Optional[float]]


@stored_as("progress")
class ProgressSample(Event):
    """This node's memory by rank, in MiB, and the attempt's seconds of steps so far.

    Its `pace` has the `steps`, the times of the `first` and the `last`, the `steady` rate, and any
    new `stalls`.
    """

    attempt: int
    node: int
    pace: Optional[PaceReading]
    memory: Annotated[dict[str, int], lambda sizes: all(map(_RANK.fullmatch, sizes))]
    trained: Optional[Amount] = None


@stored_as("trained")
class TrainingTime(Event):
    """The seconds of steps of an attempt that has ended."""

    attempt: int
    seconds: Amount


@stored_as("resumed")
class ResumedAt(Event):
    """Where an attempt goes on from, and the `repeated` steps with the seconds that they took.

    `null` stands for what cannot be told. Once a step has been taken again, a second such event
    has `verified`, and counts no steps.
    """

    attempt: int
    step: Optional[int]
    source: str
    repeated: Optional[int]
    seconds: Amount
    verified: Annotated[Optional[str], _one_of(None, "exact", "close")] = None


@stored_as("loss")
class LossState(Event):
    """Since which step a loss on this node has not been finite, or `null` once all are again."""

    attempt: int
    node: int
    since: Optional[int]


@stored_as("skipped")
class StepLeftOut(Event):
    """That step has changed no weight. `samples` says in words which it had."""

    attempt: int
    step: int
    samples: str


@stored_as("training")
class TrainingBegan(Event):
    """The script has begun a training whose state is kept."""

    attempt: int


@stored_as("returned")
class WentBack(Event):
    """After `restart --step` or `--skip`, the training goes on from `step`.

    That is `null` if no state is as old as `back_to`, so that neither request is followed.
    """

    attempt: int
    step: Optional[int]
    back_to: Optional[int]
    skip: int


@stored_as("phases")
class PhaseTimes(Event):
    """Some phases of the restart that began this attempt. A second event has the later ones."""

    attempt: int
    node: int
    seconds: dict[str, Amount]


@stored_as("saving")
class SaveUnderWay(Event):
    """The node or a worker is saving, and a stop should allow it this long."""

    seconds: Amount


@stored_as("slow")
class SlowRankSeen(Event):
    """The rank that keeps the others waiting for this share of the time, or `null` if none does."""

    attempt: int
    rank: Optional[int]
    share: Amount


@codec.untagged
class StackGroup(NamedTuple):
    ranks: list[int]
    stack: str
    trouble: str


@stored_as("stacks")
class StacksTaken(Event):
    """Where the ranks were, on request or at a stall."""

    groups: list[StackGroup]
    stall: Optional[str]
    silent_nodes: list[int]


@stored_as("address")
class FirstNodeAddress(Event):
    """Where the first node listens, in OCI's classic mode."""

    addresses: list[str]
    port: int


@stored_as("value")
class ValuePart(Event):
    """A part of what a `call` returned or raised, as an encrypted pickle in base64."""

    what: str
    part: int
    parts: int
    data: str
    rank: int
    attempt: int


@stored_as("platform")
class PlatformState(Event):
    """The platform's state, and why it holds the job or a node back."""

    state: Annotated[str, _one_of("pending", "running")]
    text: str


@stored_as("contact")
class PlatformContact(Event):
    """Why the platform does not answer. The text is empty once it answers again."""

    problem: str


class EndingEvent(Event):
    state: Annotated[str, _one_of(*FINAL_STATES)]
    exit_code: int
    reason: str
    lost: str = ""
    has_saved_all: bool = False
    lost_files: str = ""


@stored_as("verdict")
class JobEnded(EndingEvent):
    """The job's final state. `lost` and `lost_files` name what this node could not keep.

    `has_saved_all` says that what it wrote serves without any other node.
    """


@stored_as("left")
class NodeLeft(EndingEvent):
    """As `verdict`, for one node that ended before the job did."""


JobEvent = Union[
    AttemptBegan,
    RestartDelayed,
    JobHeld,
    CodeRevised,
    NodeDropped,
    Failure,
    Note,
    SlowRankSeen,
    StacksTaken,
]
"""Those that the coordinator has every node log."""

TYPES: dict[str, type[Event]] = {
    kind._stored_as: kind
    for kind in (*Event.__subclasses__(), *EndingEvent.__subclasses__())
    if hasattr(kind, "_stored_as")
}


def parse(data: Any) -> Event:
    """Raises MalformedError. One of an unknown type becomes a bare `Event`."""
    if not (isinstance(data, dict) and isinstance(data.get("type"), str) and "time" in data):
        raise codec.MalformedError
    known = TYPES.get(data["type"])
    event: Event = codec.parser(known or Event)(data if known else {**data, "type": "event"})
    return event
