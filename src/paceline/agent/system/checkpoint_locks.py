"""One live training to a folder of checkpoints.

Rank 0 takes the folder. Its agent holds it too, so that it stays the job's between two attempts.
"""

from __future__ import annotations

import atexit
import os
import random
import socket
import time
from collections.abc import Collection

from ..formats.claim import Claim
from .folder_claims import TOUCH_EVERY, FolderClaims, Holder, machine_id

HOLDER = "PACELINE_FOLDER_HOLDER"
"""A program that the script starts, such as its evaluation, belongs to the same training."""


class CheckpointLocks:
    """Those of one process. They last as long as it does."""

    def __init__(self, job: str, run: str, attempt: str = "", kin: Collection[str] = ()):
        """`run`: empty under another launcher. `attempt`: empty for an agent.

        `kin`: the runs that it continues, or the jobs that have started it.
        """
        self._claim = Claim(job, run, False, socket.gethostname(), machine_id(), attempt)
        self._kin = set(kin)
        self._held: dict[str, FolderClaims] = {}
        atexit.register(self._release)
        os.register_at_fork(after_in_child=self._leave_them_to_the_parent)

    def hold(self, folder: str) -> None:
        """Whoever else does."""
        if folder not in self._held:
            self._held[folder] = _claims(folder)
        if not self._held[folder].is_held:
            self._held[folder].hold(self._claim)

    def take(self, folder: str) -> str:
        """Return why that is refused, if it is."""
        claims = self._held.setdefault(folder, _claims(folder))
        while not claims.is_held:
            rivals = self._rivals(claims)
            if alive := [x.claim for x in rivals if x.is_surely_alive]:
                return _refusal(alive[0], folder)
            if not rivals:
                claims.hold(self._claim)
                if not self._rivals(claims):
                    break
                claims.release()  # of two that came at once, the one that looks again first wins
            time.sleep(random.SystemRandom().uniform(0.01, 0.2))
        return ""

    def _rivals(self, claims: FolderClaims) -> list[Holder]:
        """Not the job's earlier attempt, which may be frozen on a node that was dropped."""
        own = self._claim
        return [
            x
            for x in claims.others()
            if self._kin.isdisjoint((x.claim.run, x.claim.job_id))
            and (x.claim.job_id != own.job_id or x.claim.agent == own.agent)
        ]

    def _release(self) -> None:
        for claims in self._held.values():
            list(claims.others())  # removes those of workers that were killed
            claims.release()

    def _leave_them_to_the_parent(self) -> None:
        """A loader's processes outlive a killed parent by seconds."""
        while self._held:
            self._held.popitem()[1].disown()


def _claims(folder: str) -> FolderClaims:
    return FolderClaims(folder, 5 * TOUCH_EVERY, use="-checkpoints")


def _refusal(rival: Claim, folder: str) -> str:
    name = f"run {rival.run}" if rival.run else f"process {rival.job_id.partition('-')[0]}"
    remedy = f"first: paceline stop {rival.run}" if rival.run else "end that process first"
    return (
        f"{name} on {rival.host} is already training into {folder}. Give this training another "
        f"folder, or {remedy}"
    )
