"""Tells whether two machines or two runs have the same file, command or value."""

import hashlib
import os
from collections.abc import Sequence


def of_file(mode: int, contents: bytes) -> str:
    return f"{mode:o}-{hashlib.sha256(contents).hexdigest()[:32]}"


def of_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def of_command(command: Sequence[str]) -> str:
    """Without the script's folder, since each remote run has its own copy of the code."""
    return of_value([os.path.basename(command[0]), *command[1:]])
