"""What one agent is told to do. It travels as a JSON file, so no shell touches it."""

from __future__ import annotations

import json
import os
import signal
from typing import NamedTuple

FORMAT = 1
BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot.py")
TOKEN_VARIABLE = "PACELINE_TOKEN"

# Once it runs, an agent takes its orders as signals.
STOP, STOP_AT_ONCE = signal.SIGINT, signal.SIGQUIT
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
SIGNALS = (STOP, STOP_AT_ONCE, signal.SIGTERM, *PASSED_ON)


class Orders(NamedTuple):
    run_id: str
    command: list[str]
    """With `python`: what follows the interpreter, `SCRIPT ARGS...` or `-m MODULE ARGS...`."""
    python: str | None
    procs: int | None
    """None: one for each visible accelerator."""
    env: dict[str, str]
    secrets: list[str]
    """Names only. The values are in the agent's environment."""
    setup: str | None
    cold: bool
    max_restarts: int
    grace: float
    time_limit: float | None
    output_dir: str
    cache_dir: str
    log: str
    """The node's log and its events go to this path with `.log` and `.events` appended."""
    columns: dict[str, int]
    """The width of each output stream that ends on a terminal."""

    def to_json(self) -> dict[str, object]:
        return {"format": FORMAT, **self._asdict()}

    @classmethod
    def read(cls, path: str) -> Orders:
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
        if fields.pop("format") != FORMAT:
            raise ValueError(f"{path} was written by another version of Paceline")
        return cls(**fields)
