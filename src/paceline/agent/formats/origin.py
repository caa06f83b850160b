"""Whose state it is. Every snapshot and every list of checkpoints carries this."""

from typing import NamedTuple, Optional

from . import codec
from .divergence import Skip


@codec.stored_as("identity")
class Identity(NamedTuple):
    """Digests of what one `train()`, `fit()` or `Checkpoint` was given."""

    shapes: str = ""
    weights: str = ""
    weight_sample: list[float] = []  # noqa: RUF012
    data: str = ""
    """`N:DIGEST` if each of N ranks has data of its own."""
    seed: str = ""
    settings: str = ""
    folder: str = ""
    """The trainer's own."""
    loops: str = ""
    """The variables of the `for` loops around the call, such as a fold's number."""
    site: str = ""
    """The lines that made the call."""


@codec.stored_as("origin")
class Origin(NamedTuple):
    """A training, as the last attempt that took part in it saw it."""

    training: str
    """Its id, which it keeps over all attempts and runs."""
    call: int
    """How many trainings the script had begun before it."""
    identity: Optional[Identity] = None
    """None for state in format 1, which is known only by its call."""
    runs: list[str] = []  # noqa: RUF012
    """The last few that have trained it, in order."""
    revision: int = 0
    first_seed: int = 0
    world_size: int = 1
    command: str = ""
    code: str = ""
    asked_for: str = ""
    """The checkpoint that the script itself named. Like the two before it, it is a digest."""
    home: str = ""
    """Which of the default folders of `Checkpoint` is its own."""
    time: float = 0.0
    is_finished: bool = False
    training_id: str = ""
    """`PACELINE_TRAINING_ID`, which all trainings of one script share."""
    skips: list[Skip] = []  # noqa: RUF012
    """The last that the user has asked for, which must outlive the run."""


@codec.stored_as("witness")
class Witness(NamedTuple):
    """What one rank saw in the step after a snapshot. It is empty if that step was not finite."""

    batch: int = 0
    samples: Optional[int] = None
    """Of the indices, where random augmentation may change the batch itself."""
    losses: list[float] = []  # noqa: RUF012
    weights: list[float] = []  # noqa: RUF012
    """A sample, after the step."""
    settings: Optional[int] = None
    """Only of a step that a failure cut off after its first loss: a digest of the optimisers'."""


@codec.stored_as("noted-checkpoint")
class NotedCheckpoint(NamedTuple):
    step: int
    path: str
    stamps: dict[str, int] = {}  # noqa: RUF012
    """Of its largest files. They tell whether anything has written over it. Format 1 has none."""
    is_finite: bool = True
    is_undone: bool = False
    """Training has gone back behind it, and may write it again."""


@codec.stored_as("training")
class TrainingRecord(NamedTuple):
    origin: Origin
    checkpoints: list[NotedCheckpoint] = []  # noqa: RUF012
    """The last that its trainer has written."""
    format: int = 2
