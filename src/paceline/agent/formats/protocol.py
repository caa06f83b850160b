"""What nodes and the coordinator say to each other, and how they prove who they are.

Any change to a message needs a new `VERSION`. `Challenge`, `Refused` and the `version` of `Hello`
must stay as they are, since they tell an agent of another release why it is not let in.
"""

import hmac
from typing import Callable, NamedTuple, Optional, Union

from . import codec
from .divergence import CourseTaken, Divergence, FaultPassed, Skip
from .electors import Address, Standing, Views
from .events import JobEvent
from .memory import AttemptProgress, RestartHistory
from .reports import FailureReport, RankSnapshot, StopMode, WeightSample

VERSION = 9


class JobCounters(NamedTuple):
    """What a node knows of the job so far. A coordinator that was started again goes on from it."""

    coordinator: str = ""
    attempt: int = -1
    round: int = 0
    restarts: int = 0
    elapsed: float = 0.0
    nodes: int = 0
    is_decided: bool = False
    """That attempt has ended, and the rest already tells what followed from it."""
    memory: RestartHistory = RestartHistory()


class Peer(NamedTuple):
    address: str
    procs: int
    ports: list[int]
    """What its framework's `Service` offered."""


class FirstSeed(NamedTuple):
    """What the workers' random numbers begin with, until the script sets a seed of its own."""

    value: int = 0
    has_state: bool = False
    """The node holds a training that began with it, so it wins over other nodes' offers."""
    training_id: str = ""


class Membership(NamedTuple):
    """One node's place in one attempt."""

    attempt: int = 0
    restarts: int = 0
    node_rank: int = 0
    nodes: int = 1
    first_rank: int = 0
    world_size: int = 1
    address: str = "127.0.0.1"
    """Of the first node."""
    port: int = 0
    peers: list[Peer] = []  # noqa: RUF012
    """All nodes, in order, where the framework's `Service` offers ports."""
    checkpoint: Optional[str] = None
    """The newest whole match of `--resume-from`, as the first node sees it."""
    files_port: int = 0
    """Where the first node hands out the files that the job has saved, if it does."""
    first_seed: int = 0
    training_id: str = ""
    next_node: Optional[Address] = None
    """Where this node's shards are copied to."""
    members: str = ""
    """A digest of who takes part."""
    divergence: Optional[Divergence] = None
    skips: list[Skip] = []  # noqa: RUF012
    """Both as in `RestartHistory`."""


# The handshake.


class Challenge(NamedTuple):
    challenge: str


class Hello(NamedTuple):
    job: str
    framework: str
    id: str
    name: str
    nodes: str
    procs: int
    node_rank: Optional[int]
    counters: JobCounters
    port: int = 0
    """Where it would coordinate."""
    pulse_port: int = 0
    machine: str = ""
    """The platform's name for the host, if that is another."""
    has_token: bool = False
    proofs: list[str] = []  # noqa: RUF012
    """One for each of its keys. See `transport.credentials`."""
    challenge: str = ""
    version: int = VERSION


class Welcome(NamedTuple):
    coordinator: str
    proof: str
    sealed: str
    job_id: str
    pulse_port: int = 0


class Unrelated(NamedTuple):
    """In place of `Welcome`, with no token: the node has another script or other arguments."""

    reason: str


class NotCoordinating(NamedTuple):
    """In place of `Welcome`."""

    proof: str
    leader: Optional[Address]


class Inquiry(NamedTuple):
    """In place of `Hello`: who coordinates? Each side tells the other how it stands."""

    job: str
    standing: Standing
    proofs: list[str]
    challenge: str
    version: int = VERSION


class Answer(NamedTuple):
    standing: Standing
    proof: str


class Refused(NamedTuple):
    reason: str


# In both directions.


class Heartbeat(NamedTuple):
    """The coordinator answers each."""


class RunShell(NamedTuple):
    """mpirun, on the first node, starts its daemon on another."""

    node: int
    command: str


class Revise(NamedTuple):
    """The user has typed `paceline restart`. No attempt may start with an older revision."""

    revision: int


# From a node.


class Ready(NamedTuple):
    """It is warm, and has no workers."""

    port: int
    ports: list[int]
    revision: int = 0
    files_port: int = 0
    first_seed: FirstSeed = FirstSeed()
    shards_port: int = 0


class Leave(NamedTuple):
    preempted: bool


class StopJob(NamedTuple):
    reason: str
    at_once: bool


class NodeBroken(NamedTuple):
    """It cannot run workers at all, so a restart would not help."""

    message: str
    traceback: str = ""
    exit_code: int = 1
    has_workers: bool = True
    """If it is in an attempt, it will still say that it is ready once they are gone."""
    is_known: bool = False
    """An earlier coordinator has dropped it."""


class Accept(NamedTuple):
    """The answer to `Propose`. With the serial 0, it is what a node says first."""

    serial: int
    views: Views
    dead: list[str]


class ShowStacks(NamedTuple):
    """The user asks."""


class Progress(NamedTuple):
    """One of its workers has made some."""


class PhaseSamples(NamedTuple):
    rank: int
    counts: list[int]


class Phases(NamedTuple):
    ranks: list[PhaseSamples]


class Rendezvous(NamedTuple):
    rank: int
    met: bool


class Redo(NamedTuple):
    """A warm worker would differ from a cold one, or the state that was loaded is of no use."""

    refuses_state: bool = False


class Stranded(NamedTuple):
    """Whether its workers, told to end, all sleep in a collective."""

    stranded: bool


class Snapshots(NamedTuple):
    request: int
    ranks: list[RankSnapshot]
    last: bool


class LastSeen(NamedTuple):
    """Where a rank was when its script ended."""

    snapshot: RankSnapshot


class WatchdogFired(NamedTuple):
    """NCCL's watchdog has given up on one of this rank's calls."""

    rank: int
    will_abort: bool


class BlockedInCleanUp(NamedTuple):
    """A rank waits for the others while an exception is on its way out."""


class CodeDigests(NamedTuple):
    """Of the user's own modules on this node, by name."""

    digests: dict[str, str]
    may_differ: bool
    """A token has admitted the node, whatever it runs."""


class NodeWarning(NamedTuple):
    """For the notices, which only the coordinator's node sends."""

    text: str


NodeNews = Union[
    Ready,
    Revise,
    Leave,
    StopJob,
    NodeBroken,
    Accept,
    AttemptProgress,
    ShowStacks,
    Progress,
    Phases,
    FailureReport,
    Rendezvous,
    Redo,
    Divergence,
    FaultPassed,
    CourseTaken,
    WeightSample,
    NodeWarning,
    Stranded,
    Snapshots,
    LastSeen,
    WatchdogFired,
    BlockedInCleanUp,
    CodeDigests,
    RunShell,
]


class InRound(NamedTuple):
    """News of an earlier start of the workers must not count for this one."""

    round: int
    news: NodeNews


# From the coordinator.


class Start(NamedTuple):
    round: int
    membership: Membership


class Remember(NamedTuple):
    """For whoever may coordinate next."""

    counters: JobCounters


class Propose(NamedTuple):
    serial: int
    views: Views


class Agreed(NamedTuple):
    views: Views


class Resigned(NamedTuple):
    """The coordinator's node is leaving for good."""


class CheckHealth(NamedTuple):
    """The answer is `Ready` or `NodeBroken`."""


class Dropped(NamedTuple):
    reason: str
    is_the_nodes_fault: bool = True


class Requeue(NamedTuple):
    """Too few nodes are left, so the platform is to start the job again."""


class Halt(NamedTuple):
    mode: StopMode
    is_the_last: bool = False
    """The attempt has failed, and no other may follow."""


class AllDone(NamedTuple):
    """Every rank's script has ended well."""


class CollectStacks(NamedTuple):
    request: int


class Announcement(NamedTuple):
    """An event of the whole job, for every node's log."""

    event: JobEvent


class Dismissed(NamedTuple):
    """The answer to `Leave`."""


@codec.stored_as("verdict")
class Verdict(NamedTuple):
    state: str
    exit_code: int
    reason: str


Instruction = Union[
    Start,
    Revise,
    Remember,
    Propose,
    Agreed,
    Resigned,
    CheckHealth,
    Dropped,
    Requeue,
    Halt,
    AllDone,
    CollectStacks,
    Announcement,
    Dismissed,
    Verdict,
    Refused,
    InRound,
]
FromNode = Union[Heartbeat, InRound]
FromCoordinator = Union[
    Challenge, Welcome, Unrelated, NotCoordinating, Answer, Heartbeat, Instruction
]

parse_greeting: Callable[[object], Union[Hello, Inquiry]] = codec.parser(Union[Hello, Inquiry])
parse_from_node: Callable[[object], FromNode] = codec.parser(FromNode)
parse_from_coordinator: Callable[[object], FromCoordinator] = codec.parser(FromCoordinator)


def proof(token: str, role: str, challenge: str) -> str:
    """The role keeps one side's proof from being played back as the other's."""
    key, text = (x.encode(errors="backslashreplace") for x in (token, f"{role}:{challenge}"))
    return hmac.new(key, text, "sha256").hexdigest()


def proves(offered: Optional[str], token: str, role: str, challenge: str) -> bool:
    expected = proof(token, role, challenge)
    return hmac.compare_digest((offered or "").encode(errors="replace"), expected.encode())
