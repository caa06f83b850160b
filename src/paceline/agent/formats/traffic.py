"""What a rank has sent and received through torch.distributed, and what it still waits for."""

from collections.abc import Iterable
from typing import NamedTuple, Optional

SEND, RECV = "send", "recv"
JOINING, NEW_GROUP = "init_process_group", "new_group"


class Span(NamedTuple):
    """Evenly spaced ranks. Most groups are one span, however large they are."""

    start: int
    stop: int
    step: int = 1


class Call(NamedTuple):
    name: str
    """Such as `all_reduce`, `send` or `new_group`."""
    group: str = ""
    """torch's name for it, which is the same on all ranks. Empty if unknown."""
    members: list[Span] = []  # noqa: RUF012
    """Empty stands for the whole job."""
    backend: str = ""
    number: int = 0
    """Among its `series`, from 1. It is 0 where nothing has recorded the call."""
    peer: Optional[int] = None
    """The other end of a send or receive, or the source of a broadcast."""
    shape: list[int] = []  # noqa: RUF012
    dtype: str = ""
    tag: int = 0
    place: str = ""
    """The innermost frame of the user's own code that made it."""
    age: float = 0.0
    """In seconds."""
    is_in_every_step: bool = False
    has_started: bool = False
    """Its kernel is known to have begun."""

    @property
    def is_a_transfer(self) -> bool:
        return self.name in (SEND, RECV)

    @property
    def series(self) -> str:
        """The calls that are counted together: a group's collectives, or one way of one pair."""
        if self.is_a_transfer:
            return f"{self.group} {self.name} {self.peer}"
        return f"{self.group} {self.backend}"

    def counterpart(self, own_rank: int) -> "Call":
        """As the other ranks make it."""
        if not self.is_a_transfer:
            return self
        return self._replace(name=RECV if self.name == SEND else SEND, peer=own_rank)


class Endpoint(NamedTuple):
    """What a rank gave to `init_process_group`."""

    host: str
    port: int
    rank: int
    size: int


class Traffic(NamedTuple):
    has_recorder: bool = False
    waits: list[Call] = []  # noqa: RUF012
    """Its oldest unfinished collective, or the transfers that it needs before it can go on."""
    waits_are_guessed: bool = False
    """It is in some `wait()`, which may be for any of these, or for something else."""
    finished: dict[str, int] = {}  # noqa: RUF012
    """The number of the last finished call of each series."""
    recent: list[Call] = []  # noqa: RUF012
    endpoint: Optional[Endpoint] = None
    groups: dict[str, list[Span]] = {}  # noqa: RUF012
    """The members of its process groups, by name."""


def to_spans(ranks: Iterable[int]) -> list[Span]:
    spans: list[Span] = []
    for rank in sorted(ranks):
        last = spans[-1] if spans else None
        if last and last.stop == last.start + 1:
            spans[-1] = Span(last.start, rank + 1, rank - last.start)
        elif last and rank == last.stop - 1 + last.step:
            spans[-1] = last._replace(stop=rank + 1)
        else:
            spans.append(Span(rank, rank + 1))
    return spans


def members_of(call: Call, own_rank: int, world_size: int) -> list[int]:
    if call.is_a_transfer and call.peer is not None:
        return sorted({own_rank, call.peer})
    spans = call.members or [Span(0, world_size)]
    ranges = (range(max(x.start, 0), min(x.stop, world_size), max(x.step, 1)) for x in spans)
    return [rank for ranks in ranges for rank in ranks]
