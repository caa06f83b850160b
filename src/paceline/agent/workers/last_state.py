"""Puts a node's newest snapshots on disk once its workers are gone for good."""

from __future__ import annotations

import contextlib
import signal

from ..context import AgentContext
from ..formats.agent_config import STOP_AT_ONCE


class _GivenUpError(Exception):
    """A stop must always work, so `stop --now` or one more Ctrl-C ends the writing."""


def keep(context: AgentContext, state: str, has_time: bool) -> None:
    """`state`: how the node has ended."""
    keeper = context.snapshots
    if state == "succeeded":
        keeper.finish()
    elif has_time and keeper.folders:
        with contextlib.suppress(_GivenUpError):
            earlier = signal.signal(STOP_AT_ONCE, _give_up)
            try:
                for training in reversed(keeper.folders):
                    _write(context, training)
            finally:
                signal.signal(STOP_AT_ONCE, earlier)


def _give_up(*_: object) -> None:
    raise _GivenUpError


def _write(context: AgentContext, training: str) -> None:
    folder = context.snapshots.folders[training]
    try:
        step = context.snapshots.write_to_disk(training)
    except OSError as error:
        context.log.warn(
            f"cannot write the newest snapshot to {folder}: {error.strerror}. A later run goes on "
            "from the last checkpoint, if there is one"
        )
        return
    if step is not None and context.config.node_rank in (0, None):
        context.log.note(f"step {step} is saved in {folder}")
