"""What the restart policy knows of an attempt's work, and keeps from earlier attempts."""

from typing import NamedTuple, Optional

from . import codec
from .divergence import Divergence, Skip


class AttemptProgress(NamedTuple):
    """Of one node, or of all, in one attempt."""

    steps: int = 0
    """Optimiser steps, or else calls of `metric`."""
    marks: dict[str, float] = {}  # noqa: RUF012
    """Numbers that say how far training has come, such as the script's own `step`, by name."""
    fingerprint: str = ""
    """Of its last metrics and variables. An attempt that only repeats another has the same."""


@codec.stored_as("hold")
class Hold(NamedTuple):
    """The job has failed, and waits for `paceline restart`."""

    exit_code: int
    reason: str
    """Of the verdict that it gets if none comes."""
    until: float
    """In seconds since the job began."""


@codec.stored_as("memory")
class RestartHistory(NamedTuple):
    best: dict[str, float] = {}  # noqa: RUF012
    """The highest marks so far."""
    fingerprints: list[str] = []  # noqa: RUF012
    fruitless: int = 0
    """Failures of the script since the last new progress."""
    idle: int = 0
    """Failures in a row with no progress at all, or at one and the same place."""
    kills: int = 0
    """Those of them that were kills from outside."""
    nodes_lost: int = 0
    """Failures in a row that spent no restart, with no progress."""
    last_failure: str = ""
    """A digest, which is the same for like failures."""
    last_node: str = ""
    times_on_that_node: int = 0
    dropped_for: str = ""
    """The failure for which a node was last dropped, if there has been no progress since."""
    longest_pause: float = 0.0
    """Between two signs of progress."""
    revision: int = 0
    """The newest that the user has asked for."""
    hold: Optional[Hold] = None
    divergence: Optional[Divergence] = None
    """The job has gone back for it, and has not yet got past its step."""
    last_passed: Optional[Divergence] = None
    skips: list[Skip] = []  # noqa: RUF012
    passing_faults: list[str] = []  # noqa: RUF012
    """For each divergence that did not come back, the node on which it began."""
    has_drifted: bool = False
    """The user has been told that the ranks' weights differ."""
