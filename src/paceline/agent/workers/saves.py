"""Tells whether a worker is in the middle of a save, which a signal would tear.

There are two kinds of evidence. The runner looks for a function such as `save` on the stacks, which
also covers the pauses between a checkpoint's files. The kernel shows files that are being written,
also by a program that has no runner, or holds the GIL.
"""

from __future__ import annotations

import re
import time

from ..formats.worker_messages import Occupation, Save
from ..system import processes
from .worker import Worker

_ANSWER_TIME = 0.015  # every restart may wait this long
_QUIET = 3.0
"""A file that has not been written for this long is merely open."""
_AFTERMATH = 0.2
"""For the rename or the next file that follows."""
_NO_CHECKPOINT = re.compile(r"^/dev/shm/|tfevents|\.(log|out|err|txt|csv|tsv|jsonl|lock|wandb)$")


class SaveDetector:
    """For one worker, from the moment that it is to end."""

    def __init__(self, worker: Worker) -> None:
        self.has_seen_a_save = False
        self._worker = worker
        self._asked_at = time.monotonic()
        self._seen_at = float("-inf")
        self._first_steps: int | None = None
        worker.ask_occupation()

    def may_be_saving(self, peers_can_answer: bool) -> bool:
        """`peers_can_answer`: no rank has failed, so a collective inside a save can still end."""
        worker, now = self._worker, time.monotonic()
        if worker.finished:
            return False
        if worker.has_runner and worker.occupied is None and now < self._asked_at + _ANSWER_TIME:
            return True
        if self._is_saving(peers_can_answer):
            self.has_seen_a_save, self._seen_at = True, now
        if now >= self._seen_at + _AFTERMATH:
            return False
        if not worker.owed_answers:
            worker.ask_occupation()
        return True

    def _is_saving(self, peers_can_answer: bool) -> bool:
        occupied = self._worker.occupied
        if occupied is None:
            return self._writes_a_checkpoint()
        if occupied.save is Save.IN_BACKGROUND:
            return True
        if self._first_steps is None:
            self._first_steps = occupied.steps
        if occupied.steps > self._first_steps and not self._worker.report:
            # It has trained on, so what looked like a save is over, or is a log.
            return False
        if occupied.save is Save.IN_A_COLLECTIVE:
            return peers_can_answer
        if occupied.save is Save.WRITING:
            return True
        return occupied.occupation is Occupation.AT_WORK and self._writes_a_checkpoint()

    def _writes_a_checkpoint(self) -> bool:
        return any(time.time() - x.written_at < _QUIET for x in open_checkpoints(self._worker))


def open_checkpoints(worker: Worker) -> list[processes.OpenFile]:
    """The files that it has open for writing, as far as they may be checkpoints."""
    return [file for file in worker.files_being_written() if may_be_a_checkpoint(file, worker)]


def may_be_a_checkpoint(file: processes.OpenFile, worker: Worker) -> bool:
    is_a_log = _NO_CHECKPOINT.search(file.path) or file.path in worker.long_open_files
    return not is_a_log and not processes.appends(file)
