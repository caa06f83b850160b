"""Digests of the user's own files, by which the coordinator sees that nodes differ."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping


def of(paths: Mapping[str, str]) -> dict[str, str]:
    digests = {}
    for name, path in paths.items():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            digests[name] = hashlib.sha256(file.read().replace(b"\r\n", b"\n")).hexdigest()[:16]
    return digests
