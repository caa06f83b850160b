"""Puts a node's newest snapshots on disk once its workers are gone for good."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import NamedTuple

from ..context import AgentContext
from ..formats import events
from ..formats.commands import Command
from ..formats.reports import FailureReport
from ..formats.snapshot_header import is_whole
from ..state.store import files, writing

_SLOWEST_DISK = 5e6
"""In bytes a second. A stop from afar waits so long before it has the platform end the job."""
_CANNOT_WRITE = re.compile(  # torch's own words are the last two
    "No space left on device|Disk quota exceeded|Read-only file system|Input/output error"
    "|unexpected pos|file write failed"
)


class Kept(NamedTuple):
    """Fields of the node's last event, which has its room even on a full disk."""

    lost: str = ""
    """Which state this node could not keep, and why."""
    has_saved_all: bool = False
    """What it wrote serves without any other node's part."""


class _GivenUpError(Exception):
    """A stop must always work, so `stop --now` or one more Ctrl-C ends the writing."""


def note_a_failed_save(context: AgentContext, report: FailureReport) -> None:
    """Other errors of a worker that is being stopped mostly come of the stop itself."""
    if _CANNOT_WRITE.search(report.message):
        error = report.message.partition("\n")[0][:300]
        context.snapshots.failed_save = f"what rank {report.rank} was saving: {error}"


def keep(context: AgentContext, state: str, has_time: bool) -> Kept:
    """`state`: how the node has ended."""
    keeper, outcomes = context.snapshots, []
    if state == "succeeded":
        keeper.finish()
    elif has_time and keeper.folders:
        with contextlib.suppress(_GivenUpError):
            earlier = signal.signal(Command.STOP_AT_ONCE.signal, _give_up)
            try:
                outcomes = [_write(context, training) for training in reversed(keeper.folders)]
            finally:
                signal.signal(Command.STOP_AT_ONCE.signal, earlier)
    lost = next((x.lost for x in outcomes if x.lost), "")
    if has_time and state == "stopped":
        if keeper.failed_save and not (lost or any(x.has_saved_all for x in outcomes)):
            return Kept(keeper.failed_save)
        if keeper.awaits_a_trainer:
            return Kept(
                "the steps since the last checkpoint, since no other was written within "
                f"--grace ({context.config.grace:g}s)"
            )
    return Kept(lost, any(x.has_saved_all for x in outcomes) and not lost)


def _give_up(*_: object) -> None:
    raise _GivenUpError


def _write(context: AgentContext, training: str) -> Kept:
    keeper, log = context.snapshots, context.log
    newest, copied = keeper.worth_writing(training), keeper.for_a_lost_node(training)
    parts = list({(x.header.id, x.header.rank): x for x in (*newest, *copied)}.values())
    parts.sort(key=lambda part: part.header.id, reverse=True)
    if not parts:
        return Kept()
    steps = {part.header.step for part in parts}
    step = max(steps - {x.header.step for x in parts if x.header.witness is None} or steps)
    step = max((part.header.step for part in copied), default=step)
    log.event(
        events.SaveUnderWay(
            seconds=round(sum(x.header.data_size for x in parts) / _SLOWEST_DISK, 1)
        )
    )
    try:
        folder, problem = writing.write(parts, keeper.folders[training], keeper.spare_folders)
    except writing.OvertakenError:  # a node that shares the folder has written a newer one
        return Kept()
    if not folder:
        return Kept(f"the state of step {step}, which could not be written to {problem}")
    oldest = parts[-1].header
    if files.has_all_of(folder, oldest):
        keeper.prune(training, oldest.step)
    if problem:
        log.warn(
            f"cannot write to {problem}. Step {step} is saved in {folder} instead. To go on from "
            f"it, use: paceline restart {context.config.run_id}"
        )
    elif context.config.node_rank in (0, None):
        log.note(f"step {step} is saved in {folder}")
    return Kept(has_saved_all=is_whole(x.header for x in parts if x.header.id == oldest.id))
