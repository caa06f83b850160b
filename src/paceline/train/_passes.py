"""One iteration over `Checkpoint.batches`, and how far the script has come in it."""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch

from paceline.train import _callers

UNBOUNDED = 1 << 60
"""The lead of a script that takes batches at its own pace. Only its steps tell its place."""


class Place(NamedTuple):
    epoch: int
    samples: int
    """Of that epoch's order, those that all ranks together have dealt with."""


class Data(NamedTuple):
    """Calls of `batches` that agree in this go through the same order."""

    size: int
    seed: int | None


class Pass:
    def __init__(self, data: Data, batch_size: int, site: _callers.Site, start: Place) -> None:
        self.data, self.batch_size, self.site, self.start = data, batch_size, site, start
        self.starts = range(start.samples, data.size, batch_size)
        self.thread = threading.current_thread()
        self.with_gradients = torch.is_grad_enabled()
        self.received = 0
        self.ended = False
        """The script, or what fetches for it, has asked for a batch after the last."""
        self.closed = False
        self.done = 0
        """The batches that steps have covered, or that the script skipped before a step."""
        self.has_stepped = False
        self.is_fresh = False
        """It has delivered a batch since the last step."""
        self.lead: int | None = None
        """How many batches are fetched beyond the one in the script's hand. None if not known."""
        self.held_back = _callers.held_back()
        self.backwards = 0
        self._used: set[int] = set()
        """The values of `reach` at the backward passes since the last step."""
        self._covered = 0
        """The batches that all its steps together are known to have trained on."""
        self._backwards_a_batch = 1
        self._lines: set[_callers.Line | None] = set()

    @property
    def reach(self) -> int:
        return self.received + self.ended

    @property
    def has_delivered_all(self) -> bool:
        return self.ended if self.held_back else self.received >= len(self.starts)

    def place(self, done: int) -> Place:
        if done >= len(self.starts):
            return Place(self.start.epoch + 1, 0)
        samples = self.start.samples + done * self.batch_size
        if samples < 0:  # fetching has crossed into this epoch, and training has not
            before = range(0, self.data.size, self.batch_size)
            return Place(self.start.epoch - 1, before[max(done, -len(before))])
        return Place(self.start.epoch, samples)

    def receive(self, count: int) -> None:
        self.received, self.is_fresh = count, True
        if not self.has_stepped:
            self._lines.add(_callers.line())

    def backward(self) -> int:
        """Count a backward pass. Return the size of its batch on all ranks together."""
        lead = self.lead
        if lead is None and self._is_plain() and not (self.ended and not self.held_back):
            lead = self.held_back
        if lead is None:
            at = len(self._used - {self.reach})
        elif lead == UNBOUNDED or (self.ended and lead > 1):
            at = self.done + self.backwards // self._backwards_a_batch
        else:
            at = self.reach - lead - 1
        self.backwards += 1
        self._used.add(self.reach)
        samples = self.place(min(at, self.received - 1)).samples
        return min(self.batch_size, self.data.size - samples)

    def step(self, said: int) -> None:
        covered = max(said, len(self._used)) if said else 0
        if self._takes_its_own_pace(said):
            if self.lead != UNBOUNDED and self.has_stepped and not self.is_fresh:
                self.done = min(self.done, self._covered)
            self.lead = UNBOUNDED
        elif self.lead is None and self._is_plain():
            self.lead = self.held_back
        elif self.lead is None:
            self.lead = max(self.received - max(covered, 1), 0)
        self._covered += covered
        if said:
            counted = self.done + covered if self.ended or self.lead == UNBOUNDED else -UNBOUNDED
            self.done = min(self.received, max(counted, self.reach - self.lead))
            self._backwards_a_batch = max(self.backwards // covered, 1)
        self.has_stepped, self.backwards, self._used = True, 0, set()

    def _takes_its_own_pace(self, said: int) -> bool:
        if self.thread is not threading.current_thread():
            return True
        if self.has_stepped and not self.is_fresh:  # it lives on a stock of batches
            return bool(said) and not self.ended and self._covered < self.done
        took_all_at_once = self.ended and not self.has_stepped and self.received > 1
        if took_all_at_once and len(self._used) <= 1 and self.lead is None:
            return True
        return 1 < said <= self.backwards and len(self._used) == 1 and not self.ended

    def _is_plain(self) -> bool:
        """One line of the function that trains takes the batches, so nothing lies in between."""
        return len(self._lines) == 1 and all(x and _callers.is_running(x[0]) for x in self._lines)
