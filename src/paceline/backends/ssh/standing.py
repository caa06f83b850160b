"""What the watcher and the commands tell each other, through files in the run's folder."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from paceline.agent.formats import codec
from paceline.job.files import read_json, write_whole

CONFIG, PRIVATE = "orders.json", "private.json"
LOCK = "watcher.lock"
"""Held by the watcher for as long as it lives."""
CONTROL = "control"
"""The lines of `agent.remote_control`, and also `size N` and `cancel`."""
_FILE = "hosts.json"


@codec.stored_as("standing")
class Standing(NamedTuple):
    state: str = "pending"
    detail: str = ""
    is_out_of_touch: bool = False
    """Hosts that do not answer may be training, so the state is not known."""
    first: int = 0
    """The node that coordinated at the start."""
    port: int = 0
    addresses: list[str] = []  # noqa: RUF012
    """Of each node, as the others reach it. Empty if it has never been used."""
    format: int = 1

    @property
    def is_over(self) -> bool:
        return self.state not in ("pending", "running")

    def write(self, folder: Path) -> None:
        write_whole(folder / _FILE, codec.encode(self))


def read(folder: Path) -> Standing:
    with contextlib.suppress(codec.MalformedError):
        found: Standing = codec.parser(Standing)(read_json(folder / _FILE))
        return found
    return Standing()


def commands(folder: Path) -> list[str]:
    try:
        return (folder / CONTROL).read_text("utf-8", "replace").split("\n")[:-1]
    except FileNotFoundError:
        return []
