"""Tells whether two machines or two runs have the same file, command or value."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Mapping, Sequence

OWN_LINE = "# paceline: of this machine"
"""Ends a line that may differ between nodes, in a script that each of them writes."""
_LARGEST = 256 << 20
"""No file of a job's code is larger, and a checkpoint must not be read to find that out."""


def of_file(mode: int, contents: bytes) -> str:
    return f"{mode:o}-{hashlib.sha256(contents).hexdigest()[:32]}"


def of_path(path: str) -> str:
    """That of the file or link as it would be sent. Empty if it could not be. Raises OSError."""
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return of_file(stat.S_IFLNK | 0o777, os.readlink(os.fsencode(path)))
    if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST:
        with contextlib.suppress(PermissionError, IsADirectoryError), open(path, "rb") as file:
            return of_file(stat.S_IFREG | (0o755 if status.st_mode & 0o111 else 0o644), file.read())
    return ""


def of_modules(paths: Mapping[str, str], since: float) -> dict[str, str]:
    """Without those edited `since` the workers began, which may have read an earlier version."""
    digests = {}
    for name, path in paths.items():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            contents = file.read().replace(b"\r\n", b"\n")
            if os.fstat(file.fileno()).st_ctime < since:
                digests[name] = hashlib.sha256(contents).hexdigest()[:16]
    return digests


def without_mode(digest: str) -> str:
    return digest.rpartition("-")[2]


def of_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def of_command(command: Sequence[str]) -> str:
    """Without the script's folder, since each remote run has its own copy of the code."""
    return of_value([os.path.basename(command[0]), *command[1:]])
