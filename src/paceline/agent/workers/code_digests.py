"""Digests of the user's own files, by which the coordinator sees that nodes differ."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping


def of(paths: Mapping[str, str], since: float) -> dict[str, str]:
    """Without those edited `since` the workers began, which may have read an earlier version."""
    digests = {}
    for name, path in paths.items():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            contents = file.read().replace(b"\r\n", b"\n")
            if os.fstat(file.fileno()).st_ctime < since:
                digests[name] = hashlib.sha256(contents).hexdigest()[:16]
    return digests
