"""One training to an output folder: whom a job must yield to, and whom it must wait for."""

from __future__ import annotations

import socket
from typing import NamedTuple

from ..formats.agent_config import AgentConfig
from ..formats.claim import Claim
from . import digests, network
from .folder_claims import TOUCH_EVERY, FolderClaims, Holder, machine_id


class Outlook(NamedTuple):
    refusal: str = ""
    awaited: dict[str, str] = {}  # noqa: RUF012
    """The agents that may be training into the folder, each with its name for a message."""
    has_rivals: bool = False
    """Those are of another job."""


def job_id(config: AgentConfig) -> str:
    """Nodes that the user starts are runs of their own, with only their address in common."""
    if config.platform_config or not config.independent or config.max_nodes == 1:
        return config.run_id
    host = socket.gethostname() if network.is_loopback(config.host) else config.host
    return digests.of_value((config.job, host, config.port))


class FolderLock:
    def __init__(self, config: AgentConfig, agent: str = "") -> None:
        platform = config.platform_config
        may_split = config.independent and config.allows_takeover and config.max_nodes > 1
        is_a_copy = platform is not None and platform.platform == "sagemaker"
        self.is_needed = (config.resume or may_split) and not is_a_copy
        self._config = config
        self.agent = agent
        self._claims = FolderClaims(config.output_dir, max(config.node_timeout, 5 * TOUCH_EVERY))
        self.is_taken = False

    def look(self, job: str, takes: bool) -> Outlook:
        """`takes`: hold the folder, if no other job does. Look again while any is awaited."""
        if not self.is_needed:
            return Outlook()
        holders = list(self._claims.others())
        if not self.is_taken and (rivals := self._rivals(job, holders)):
            alive = [x.claim for x in rivals if x.is_surely_alive]
            return Outlook(self._refusal(alive[0]) if alive else "", _names(rivals), True)
        if takes and not self.is_taken:
            self.hold(job)
            if rivals := self._rivals(job, list(self._claims.others())):
                self.release()  # of two that came at once, the one that looks again first wins
                return Outlook("", _names(rivals), True)
        ours = [x for x in holders if x.claim.agent and self._is_ours(job, x.claim)]
        return Outlook(awaited=_names(ours))

    def claimants(self) -> set[str]:
        return {x.claim.agent for x in self._claims.others()} if self.is_needed else set()

    def hold(self, job: str) -> None:
        """Whoever else does."""
        config, self.is_taken = self._config, True
        if self.is_needed and not self._claims.is_held:
            where = (socket.gethostname(), machine_id())
            self._claims.hold(Claim(job, config.run_id, config.resume, *where, self.agent))

    def release(self) -> None:
        self.is_taken = False
        self._claims.release()

    def is_handed_over(self) -> bool:
        """For a launcher: its agent holds the folder, or neither of them can."""
        claims = (x.claim for x in self._claims.others())
        return not self._claims.is_held or any(x.run == self._config.run_id for x in claims)

    def _is_ours(self, job: str, claim: Claim) -> bool:
        return claim.job_id == job or claim.run in self._config.continues

    def _rivals(self, job: str, holders: list[Holder]) -> list[Holder]:
        resuming = [x for x in holders if x.claim.resumes and self._config.resume]
        return [x for x in resuming if not self._is_ours(job, x.claim)]

    def _refusal(self, rival: Claim) -> str:
        return (
            f"run {rival.run} on {rival.host} is already training into {self._config.output_dir}. "
            f"Give this run another --output-dir, or first: paceline stop {rival.run}"
        )


def _names(holders: list[Holder]) -> dict[str, str]:
    return {x.claim.agent: f"run {x.claim.run} on {x.claim.host}" for x in holders}
