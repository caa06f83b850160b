"""What an agent and the runner in a Python worker say to each other."""

from enum import Enum
from typing import Callable, NamedTuple, Optional, Union

from . import codec
from .divergence import RETRY, Course, CourseTaken, Divergence, FaultPassed, Skip
from .reports import FailureReport, PaceReading, Position, RankSnapshot, WeightSample
from .traffic import Traffic

# From the agent.


class WarmAdvice(NamedTuple):
    learn: bool
    left_out: list[str]
    own_packages: list[str]
    """The folders of those that count as installed."""
    prologue: int
    """Up to this line, the script does nothing but import."""
    varying: list[str]


class Flaw(Enum):
    UNLOADABLE = "unloadable"
    RAISED = "raised"
    """A step that had once ended well raised an error when it was taken again."""
    DIFFERENT = "different"


class StateRefused(NamedTuple):
    """The worker waits to be killed. The attempts after it are told of this."""

    training: str
    step: int
    is_a_checkpoint: bool
    flaw: Flaw
    reason: str
    revision: int
    attempt: int


class ResumeOptions(NamedTuple):
    is_on: bool
    """`--resume`."""
    has_a_flag: bool
    """`--resume-from`."""
    is_fresh: bool
    procs: int
    output_dir: str
    job: str
    """The same on all nodes, even where each has a run of its own."""
    run: str
    continues: list[str]
    revision: int
    command: str
    """A digest of the script's."""
    first_seed: int
    refusals: list[StateRefused]
    save_every: float
    spare_folders: list[str]
    """On other disks. Each may hold snapshots of any of the user's trainings."""
    on_divergence: str = RETRY
    divergence: Optional[Divergence] = None
    """The one that the job has gone back for."""
    skips: list[Skip] = []  # noqa: RUF012
    course: Course = Course()
    has_a_checkpoint: bool = False
    """`--resume-from` has found one."""
    training_id: str = ""


class RunScript(NamedTuple):
    variables: dict[str, str]
    command: list[str]
    local_rank: int
    framework: str
    advice: WarmAdvice
    secrets: list[str]
    """Names only."""
    first_attempt_at: float
    """On this node, by the wall clock."""
    resume: ResumeOptions
    locks: str
    """The folder of its `HeldLocks`."""
    is_on_one_machine: bool
    """All ranks of this attempt are."""


class BecomeTemplate(NamedTuple):
    """What follows is in `template.messages`."""


class Question(Enum):
    PULSE = "pulse"
    POSITION = "position"
    OCCUPATION = "occupation"
    RESCUE = "rescue"


class Ask(NamedTuple):
    question: Question


class ReleaseStore(NamedTuple):
    """No rank needs rank 0's store any more."""


# From the runner, on how the script fares.


class Pulse(NamedTuple):
    steps: int = 0
    collectives: dict[str, int] = {}  # noqa: RUF012
    metric_calls: int = 0
    spawned: int = 0
    """How often a process of `mp.spawn` has shown progress."""
    other_work: int = 0
    """Sends, receives, replays of CUDA graphs, and calls that only a flight recorder counts."""
    importing: bool = False
    is_blocked_in_clean_up: bool = False


class Occupation(Enum):
    """What a worker does, as far as that tells whether it is worth waiting for."""

    AT_WORK = "at-work"
    IN_FRAMEWORK = "in-framework"
    IN_COLLECTIVE = "in-collective"


class Save(Enum):
    """Whether a function that saves is on one of the worker's stacks."""

    NONE = "none"
    WRITING = "writing"
    IN_A_COLLECTIVE = "in-a-collective"
    IN_BACKGROUND = "in-background"


class Occupied(NamedTuple):
    occupation: Occupation
    save: Save
    steps: int
    still_since: Optional[float] = None
    """From then on its main thread has been in one native call, and no other has been at work."""


class Paced(NamedTuple):
    pace: PaceReading
    phases: list[int]


class Reached(NamedTuple):
    step: Optional[int]
    """Over all attempts, if that is known."""
    counters: dict[str, int] = {}  # noqa: RUF012
    """The script's own variables that are named like a step or an epoch."""
    fingerprint: str = ""
    """Of all its whole numbers."""


class Metrics(NamedTuple):
    values: dict[str, Optional[float]]
    step: int


class Meeting(NamedTuple):
    """The rank begins to wait for the others to make a process group, or has met them."""

    met: bool


class HandlerSet(NamedTuple):
    cooperative: bool


class HandlerBegan(NamedTuple):
    """The script's own, for SIGTERM."""


class WarnUser(NamedTuple):
    text: str
    from_any_rank: bool = False
    """Otherwise every rank says it, and only rank 0 is heard."""


class TrainsAlone(NamedTuple):
    """Nothing joins this rank to the others."""

    reason: str


class NoteForUser(NamedTuple):
    """Shown once in a run."""

    text: str


class LossNotFinite(NamedTuple):
    since: Optional[int]
    """That step. None: it is finite again."""


class TrackerRunSeen(NamedTuple):
    """What the agent needs to end that run. It may hold credentials, so it is never stored."""

    tracker: str
    journal: str
    attempt_at: float
    settings: dict[str, Optional[str]]
    variables: dict[str, str]
    is_over: bool = False
    """The script has ended it in the ordinary way."""


class StepSkipped(NamedTuple):
    step: int
    samples: str


class Resumed(NamedTuple):
    """As it is stored in a `resumed` event. None stands for what cannot be told."""

    step: Optional[int]
    source: str
    """Empty if the script has resumed by itself, or not at all."""
    repeated: Optional[int]
    seconds: float
    """What the repeated steps had taken."""
    verified: Optional[str] = None
    """Set in a second event, which counts no steps, once a step has shown it."""


class FirstStepTaken(NamedTuple):
    """With the seconds of two phases of a restart. None if the script resumes by itself."""

    restore: Optional[float]
    first_step: Optional[float]


class TrainingOpened(NamedTuple):
    training: str
    folder: str


class TrainingSaved(NamedTuple):
    training: str
    step: int


class SaveSnapshot(NamedTuple):
    """The ranks have chosen it for `--save-every`."""

    training: str
    step: int
    writer: str


class CopySnapshot(NamedTuple):
    """The ranks have chosen it for the next node."""

    training: str
    step: int
    writer: str


class SnapshotSaved(NamedTuple):
    """On every node, so older ones are no longer needed."""

    training: str
    step: int


class Rescuing(NamedTuple):
    """For how many seconds it may yet be copying its state, after a failure."""

    seconds: float


class FolderTaken(NamedTuple):
    """By a `Checkpoint` or a `Trainer`."""

    folder: str


class TrainerWillSave(NamedTuple):
    """At a stop, since there are no snapshots. It is sent again once that is no longer so."""

    is_awaited: bool


class Value(NamedTuple):
    """A part of what the function of a `paceline.call` returned or raised."""

    what: str
    part: int
    parts: int
    data: str


class ModuleMissing(NamedTuple):
    module: str


class ScriptEnded(NamedTuple):
    report: FailureReport
    origin: str = ""
    """The message of the exception that began it."""


class OwnFiles(NamedTuple):
    """The paths of the user's own modules, by name."""

    paths: dict[str, str]


class TracebackPrinted(NamedTuple):
    text: str


class Finished(NamedTuple):
    """The script and its exit handlers are through."""

    keeps_the_store: bool
    """It lives on until `ReleaseStore`."""


# From the runner, on its imports.


class Mismatch(NamedTuple):
    """A preloaded module is not what a cold import would give."""

    module: str
    reason: str
    move_to: str = ""
    variable: str = ""


class Line(NamedTuple):
    file: str
    number: int


class Imported(NamedTuple):
    """An outermost import, which a template could make in the script's stead."""

    module: str
    by_user: bool
    midway: bool
    """The user's code asks for it, after doing more than importing."""
    lazy: bool
    lines: list[Line]
    disturbed: list[str]
    seconds: float = 0.0
    standard: bool = False


class VariableSet(NamedTuple):
    name: str
    value: Optional[str]
    inherited: bool
    """The value is the one that the process began with."""
    inner: bool
    at_import: bool


class OwnModuleRan(NamedTuple):
    file: str


class ModuleUsed(NamedTuple):
    module: str


class LeftOutImported(NamedTuple):
    seconds: float


class Importing(NamedTuple):
    under_way: bool


class Settled(NamedTuple):
    """Training has begun, or the script has ended."""


ImportNews = Union[
    Imported, VariableSet, OwnModuleRan, ModuleUsed, LeftOutImported, Importing, Settled
]
FromWorker = Union[
    Pulse,
    Position,
    Traffic,
    RankSnapshot,
    OwnFiles,
    Occupied,
    Paced,
    Reached,
    Metrics,
    Meeting,
    HandlerSet,
    HandlerBegan,
    WarnUser,
    TrainsAlone,
    NoteForUser,
    LossNotFinite,
    StepSkipped,
    Divergence,
    FaultPassed,
    CourseTaken,
    WeightSample,
    TrackerRunSeen,
    Resumed,
    FirstStepTaken,
    TrainingOpened,
    TrainingSaved,
    SaveSnapshot,
    CopySnapshot,
    SnapshotSaved,
    Rescuing,
    FolderTaken,
    TrainerWillSave,
    StateRefused,
    Value,
    ModuleMissing,
    ScriptEnded,
    TracebackPrinted,
    Finished,
    Mismatch,
    ImportNews,
]
Greeting = Union[RunScript, BecomeTemplate]
Request = Union[Ask, ReleaseStore]
Tell = Callable[[FromWorker], None]

parse_from_worker: Callable[[object], FromWorker] = codec.parser(FromWorker)
parse_greeting: Callable[[object], Greeting] = codec.parser(Greeting)
parse_run_script: Callable[[object], RunScript] = codec.parser(RunScript)
parse_request: Callable[[object], Request] = codec.parser(Request)
