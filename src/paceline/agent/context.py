"""What all parts of one agent share."""

from __future__ import annotations

import os
import socket
from typing import NamedTuple

from .formats.agent_config import BOOT, MACHINE_VARIABLE, AgentConfig
from .logs.writer import Log
from .script import Script
from .state.store.keeper import SnapshotKeeper
from .system.checkpoint_locks import CheckpointLocks
from .system.loop import EventLoop
from .system.processes import Children
from .tracker_runs import OpenTrackerRuns


class AgentContext(NamedTuple):
    loop: EventLoop
    log: Log
    children: Children
    config: AgentConfig
    procs: int
    env: dict[str, str]
    """What every worker gets, whatever its rank and attempt."""
    adopts_orphans: bool
    devices: list[str]
    began: float
    """When the agent did, by the wall clock."""
    snapshots: SnapshotKeeper
    checkpoint_locks: CheckpointLocks
    script: Script
    tracker_runs: OpenTrackerRuns

    @property
    def host(self) -> str:
        """The machine, as its platform or its user names it."""
        own = self.config.name if self.config.platform_config else socket.gethostname()
        return self.env.get(MACHINE_VARIABLE) or own

    def command_line(self, command: list[str]) -> list[str]:
        """Of a cold worker, and of the template too."""
        if self.config.python is None:
            return command
        return [self.config.python, "-u", BOOT, "python", *command]


def null_input() -> int:
    return os.open(os.devnull, os.O_RDONLY)
