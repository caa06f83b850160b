"""What a process that uses an output folder says of itself, in a file that lasts as long as it."""

from typing import Callable, NamedTuple

from . import codec


@codec.stored_as("claim")
class Claim(NamedTuple):
    job_id: str
    run: str
    resumes: bool
    host: str
    machine: str
    agent: str
    """Empty for a launcher, which holds the folder only until its agent does."""
    format: int = 1


parse: Callable[[object], Claim] = codec.parser(Claim)
