"""A machine that a job is to run on."""

from typing import NamedTuple, Optional

from paceline.agent.formats import codec


@codec.stored_as("host")
class Host(NamedTuple):
    name: str
    """As ssh takes it."""
    procs: Optional[int] = None  # noqa: UP045
    env: dict[str, str] = {}  # noqa: RUF012
