"""Whether the files that the template was built from are still the same."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
from collections.abc import Collection, Mapping

from ..imports.module_origin import OWN, ModuleOrigins, top_level


def _listing(folder: str) -> list[str]:
    try:
        return sorted(set(os.listdir(folder or ".")) - {"__pycache__"})
    except OSError:
        return []


def stamp_of(path: str) -> list[int]:
    """A folder's entries count only if its path ends with a slash."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return []
    if stat.S_ISDIR(status.st_mode) and not path.endswith(os.sep):
        return [0]
    return [status.st_mtime_ns, status.st_size]


def site_digest(origins: ModuleOrigins) -> str:
    """Changes when a package is installed, upgraded or removed."""
    folders = [f for f in sys.path if origins.of_file(os.path.join(f, "_")) != OWN]
    return hashlib.sha256(ascii([_listing(folder) for folder in folders]).encode()).hexdigest()


class Freshness:
    def __init__(
        self, origins: ModuleOrigins, site: str, files: Mapping[str, Collection[str]]
    ) -> None:
        """`files`: for each module that was looked for, found or not, those that it read."""
        self._origins = origins
        self._site = site
        self._files = files
        self._packages = set(map(top_level, files))
        self._stamps = {file: stamp_of(file) for read in files.values() for file in read}
        self._rivals = self._find_rivals()

    def change(self) -> str | None:
        if site_digest(self._origins) != self._site:
            return "the installed packages have changed"
        if new := self._find_rivals() - self._rivals:
            return f"{min(new)} has appeared"
        changed = (file for file, stamp in self._stamps.items() if stamp_of(file) != stamp)
        return next((f"{file} has changed" for file in changed), None)

    def changed_file(self, module: str) -> str | None:
        return next((f for f in self._files[module] if stamp_of(f) != self._stamps[f]), None)

    def _find_rivals(self) -> set[str]:
        """The user's files that are named like a preloaded package."""
        return {
            os.path.join(folder, entry)
            for folder in sys.path
            if self._origins.of_file(os.path.join(folder, "_")) == OWN
            for entry in _listing(folder)
            if (entry.partition(".")[0] if entry.endswith((".py", ".so")) else entry)
            in self._packages
        }
