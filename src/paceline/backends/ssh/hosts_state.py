"""What the watcher and the commands tell each other, through files in the run's folder."""

import contextlib
from typing import NamedTuple

from paceline.agent.formats import codec
from paceline.backends.run_folder import RunFolder
from paceline.job.files import read_json, write_whole

SIZE, CANCEL = "size", "cancel"
"""The watcher's own commands, besides the agents'. A number follows the first."""


@codec.stored_as("standing")
class HostsState(NamedTuple):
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

    def write(self, folder: RunFolder) -> None:
        write_whole(folder.hosts_state, codec.encode(self))


def read(folder: RunFolder) -> HostsState:
    with contextlib.suppress(codec.MalformedError):
        found: HostsState = codec.parser(HostsState)(read_json(folder.hosts_state))
        return found
    return HostsState()


def commands(folder: RunFolder) -> list[str]:
    try:
        return folder.control.read_text("utf-8", "replace").split("\n")[:-1]
    except FileNotFoundError:
        return []
