"""What the core and the adapters know of each other. An adapter reports, and the core decides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum, IntEnum
from typing import Any, Callable, NamedTuple, NoReturn, Protocol, TypeVar

from ..formats.divergence import CourseTaken, Divergence
from ..formats.origin import Witness
from ..formats.worker_messages import FromWorker, ResumeOptions, StateRefused
from .store.shared_memory import Slot

T = TypeVar("T")

Shapes = dict[str, str]
"""For each parameter and optimiser, what must be the same for saved state to fit."""
Transfers = Sequence[tuple[int, memoryview]]
"""Each with the rank at the other end."""


class UnkeepableError(Exception):
    """No snapshot can hold this state. The text says why, and can follow "since"."""


class Captured(NamedTuple):
    """Each field is any nest of arrays and of what can be pickled."""

    weights: Any = None
    """They must be finite. When loaded they are views of the snapshot, to be copied from."""
    replicated: Any = None
    """Like the weights, it is stored once for a node if it is the same on all ranks.

    When loaded, its arrays and those of `own` are copies on their devices, unless the part has
    asked for views (with torch, by `loading.Uncopied`)."""
    own: Any = None
    """What differs by rank: buffers, random states, counters."""


State = dict[str, Captured]
"""By the name of its part."""


class Restoring(NamedTuple):
    is_own: bool
    """Otherwise this rank is new, or their number has changed, and it has another's state."""
    is_asked_for: bool
    """By `paceline restart`, so the script may have been edited."""
    note: Callable[[str], None]
    is_edited: bool = False


class Part(Protocol):
    """The weights, the optimisers, the place in the data, or any other piece of the state."""

    name: str
    is_in_checkpoints: bool
    """A trainer's own checkpoint holds all of it, so its supplement need not."""

    def capture(self) -> Captured: ...

    def restore(self, saved: Captured, how: Restoring) -> None: ...


class Description(NamedTuple):
    """What a training was given, as one rank sees it."""

    shapes: Shapes
    weights: Sequence[float]
    """A sample of the first."""
    data: object = None
    seed: object = None
    settings: object = None
    folder: str = ""


class Ranks(Protocol):
    rank: int
    size: int

    def gather(self, value: T) -> list[T]: ...

    def exchange(self, sent: Transfers, received: Transfers) -> None:
        """Two ranks must list what goes between them in the same order."""

    def vote(self, numbers: Sequence[int]) -> None:
        """It waits for nobody. By the next step the others have voted too."""

    def count_votes(self) -> list[int]:
        """The highest of each number."""

    def another(self) -> Ranks:
        """The same ranks, with a vote of its own."""


class Copied(NamedTuple):
    is_finite: bool
    digest: int
    """Of a sample of the replicated values."""
    is_torn: bool = False
    delay: float = 0.0
    """For how many seconds it held up the training's work on a device."""


class Copy(Protocol):
    def wait(self) -> Copied: ...


class Room(Enum):
    """In a slot."""

    READY = "ready"
    SOON = "soon"
    NONE = "none"


class Packed(Protocol):
    """A state that is ready to be copied. Its arrays are still the training's own."""

    index: bytes
    size: int
    shares: int
    layout: int
    is_on_the_host: bool
    """Its copy then has ended by the time that the script goes on."""

    def reserve(self, slot: Slot, may_allocate: Callable[[], bool]) -> Room: ...

    def copy_to(self, slot: Slot) -> Copy: ...

    def examine(self) -> Copied: ...

    def as_bytes(self) -> Iterator[memoryview]: ...


class PendingWitness(Protocol):
    def is_ready(self) -> bool: ...

    def result(self) -> Witness: ...


class Conduct(IntEnum):
    """What a step does to the weights. The worst that has been seen counts."""

    PLAIN = 1
    """Between its gradients and its end, nothing but the library's own code touches them."""
    OWN_UPDATE = 2
    RESTLESS = 3
    """It writes to them before the update."""


class RescuedPart(NamedTuple):
    """These fields of its header."""

    layout: int
    index_size: int
    data_size: int


class Standstill(Protocol):
    """The replicated state after a step. It stays where it is, until the next update."""

    own: bytes
    """A copy of all the rest."""
    digest: int

    def is_whole(self) -> bool: ...

    def wait_for_the_step(self) -> float:
        """Until the device has done the next. Return the seconds that this bookmark has cost."""

    def opening(self) -> Witness | None:
        """Of the next step, once it has a loss."""

    def copy_to(
        self, slot: Slot, shapes: Shapes, share: int, shares: int, own: bytes
    ) -> RescuedPart | None:
        """`own`: of the rank whose share it is. None unless it is whole and finite."""


class Resharded(Protocol):
    def unpack(self, looks: bool) -> Captured:
        """Call it on every rank."""


class Arrays(Protocol):
    """Packs, copies, samples and checks the arrays of one training."""

    def pack(self, state: State, shapes: Shapes, share: int, shares: int) -> Packed:
        """With `shares` 0, this rank holds all of its state."""

    def unpack(self, index: memoryview, data: Mapping[int, memoryview], looks: bool) -> Captured:
        """Each field is by part, except in format 1. `looks`: for its plain values alone."""

    def reshard(
        self, ranks: Ranks, parts: Mapping[int, tuple[memoryview, memoryview]]
    ) -> Resharded | None:
        """For another number of ranks, each of which gives the index and data of some old ranks.

        None if the shards cannot be cut anew.
        """

    def shapes_in(self, index: memoryview) -> Shapes: ...

    def capturing(self) -> AbstractContextManager[None]:
        """Around the parts' captures, in which the model does not change."""

    def is_preparing(self, slot: Slot) -> bool:
        """Whether the room that was reserved in it is still to come."""

    def wait_for_the_device(self) -> None: ...

    def unmap(self) -> None:
        """Let go of the slots."""

    def close(self) -> None:
        """Take all hooks away."""

    def sample(self) -> Any:
        """Arrays with a few of each weight's values. It waits for no device."""

    def matches(self, sample: Any) -> bool: ...

    def are_finite(self) -> bool: ...

    def between_steps(self) -> None: ...

    def leave_out_the_update(self, is_left_out: bool) -> bool:
        """Whether the coming step is to change no weight, moment or buffer.

        Return False if the last step was to be left out, and has changed weights all the same.
        """

    def have_nans(self) -> bool:
        """Of the weights."""

    def has_pending_gradients(self) -> bool: ...

    def computes_exactly(self) -> bool:
        """Whether one machine gives the same step the same numbers."""

    def begin_witness(self) -> None:
        """Watch the coming step."""

    def weights_of_witness(self) -> list[float]:
        """The sample that `Witness.weights` is taken from, as it is now."""

    def end_witness(self) -> PendingWitness: ...

    def opening(self) -> Witness:
        """Of the watched step, up to its first backward pass."""

    def stand_still(self, capture: Callable[[], State]) -> Standstill | None:
        """None if this training can have no bookmarks."""

    def inspect_the_step(self, is_the_first: bool) -> None: ...

    def move_on(self) -> Conduct | None:
        """End both of those. Return what an inspection has shown."""


class Loop(Protocol):
    """`Trainer`, Lightning's, or a script's own with a `Checkpoint`."""

    @property
    def arrays(self) -> Arrays: ...

    @property
    def ranks(self) -> Ranks: ...

    def describe(self) -> Description: ...

    def parts(self) -> list[Part]:
        """In the order in which they are restored."""

    def is_replicated(self) -> bool:
        """False if the weights or the optimiser's state are known to differ by rank."""

    def upgrade(self, saved: Captured) -> State:
        """The parts of a snapshot in format 1."""


class Trainer(Protocol):
    """A loop that can be asked for a checkpoint of its own, where no snapshots are taken."""

    def let_go_of_sigterm(self) -> bool:
        """Take its own handler away. Return whether it had one, which would have ended training."""

    def save(self) -> str:
        """Between two steps. Return the path."""


class Rescuer(Protocol):
    def begin(self) -> float: ...

    def wait(self) -> None: ...


class Losses(Protocol):
    def since(self, waits: bool) -> int | None:
        """The step since which they have not been finite. `waits`: for the device."""

    def forget(self) -> None: ...


class WorkerHandle(Protocol):
    """What a training needs of the runner around the script."""

    memory: int
    """The descriptor of the node's shared memory."""
    local_rank: int
    world_size: int
    attempt: int
    began_at: float
    """When this node's agent did."""
    options: ResumeOptions
    opened: list[str]
    """The trainings of this attempt so far."""
    first_new_steps: dict[str, int]
    rescue: Rescuer | None
    """That of the training under way."""

    @property
    def losses(self) -> Losses: ...

    def tell(self, message: FromWorker) -> None: ...

    def note(self, text: str) -> None: ...

    def warn(self, text: str, from_any_rank: bool = False) -> None: ...

    def take_a_course(self, taken: CourseTaken) -> None:
        """It changes the `options`."""

    def has_state(self) -> None:
        """A later attempt can go on with the training under way."""

    def give_up(self, why: StateRefused | Divergence) -> NoReturn:
        """End this attempt, at no cost in restarts."""

    def timing_the_restore(self) -> AbstractContextManager[None]:
        """Around each part of it. The first step begins where the last one ends."""

    def began(self, key: str, step: int, source: str, why_not: str, interval: int) -> None:
        """`source`: what the state came from, in words. `why_not`: why there was none to use.

        `interval`: that of the snapshot which it goes on from, or else 0.
        """

    def reached(self, step: int) -> None: ...

    def verified(self, verdict: str) -> None: ...
