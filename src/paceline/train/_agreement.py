"""Lets all ranks agree on the step at which to save, when each is asked at its own moment."""

from __future__ import annotations

import atexit
import contextlib
import datetime
from typing import Any

import torch
import torch.distributed as dist

NOTHING, SAVE, SAVE_AND_STOP = 0, 1, 2


class Agreement:
    """Each step's vote is counted during the next, so that no step waits for one."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._pending: tuple[Any, torch.Tensor] | None = None
        atexit.register(self._finish)

    def vote(self, wish: int) -> int:
        """Return the strongest wish that any rank had a step ago."""
        if self._group is None:
            return wish
        decision = self._count()
        if decision != SAVE_AND_STOP:
            # A wish that is being granted right now must not be granted again.
            ballot = torch.tensor([wish if wish > decision else NOTHING], device="cpu")
            work = dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group, async_op=True)
            self._pending = (work, ballot)
        return decision

    def _count(self) -> int:
        pending, self._pending = self._pending, None
        if pending is None:
            return NOTHING
        pending[0].wait()
        return int(pending[1])

    def _finish(self) -> None:
        """gloo's thread aborts the process if it still holds a tensor as Python ends."""
        if self._pending:
            with contextlib.suppress(RuntimeError):
                self._pending[0].wait(datetime.timedelta(seconds=1))
