"""Whose a module is: the standard library's, an installed package's, or the user's own."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

STANDARD, INSTALLED, OWN = "standard", "installed", "own"

OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def top_level(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def lineage(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def is_machinery(filename: str) -> bool:
    return filename.startswith((OURS, "<frozen importlib", "<frozen runpy")) or filename.endswith(
        "/importlib/__init__.py"
    )


def namespace(module: object) -> dict[str, object]:
    """A module's attributes, without waking a lazy module or a proxy."""
    try:
        found = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


class OwnPackage:
    """A last finder, so that `paceline.train` can be imported where Paceline is not installed."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != "paceline":
            return None
        return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(OURS.rstrip(os.sep)))])


class ModuleOrigins:
    """Made once `sys.path` is arranged, and before the script can change it."""

    def __init__(self) -> None:
        sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        sites.append(os.path.dirname(OURS.rstrip(os.sep)))  # also if it was sent with the job
        self._sites = tuple(os.path.realpath(path) + os.sep for path in sites)
        self._standard = os.path.realpath(os.path.dirname(os.__file__)) + os.sep
        self._native = tuple(
            os.path.realpath(path) + os.sep for path in sys.path if path.endswith("lib-dynload")
        )
        self._files: dict[str, str] = {}
        self._folders: dict[str, str] = {}

    def count_as_installed(self, folder: str) -> None:
        self._sites += (os.path.realpath(folder) + os.sep,)
        self._files.clear()
        self._folders.clear()

    def of_file(self, path: str) -> str:
        if path not in self._files:
            self._files[path] = self._classify(path)
        return self._files[path]

    def _classify(self, path: str) -> str:
        if path.startswith("<frozen "):
            return STANDARD
        if os.path.islink(path):  # how some tools make an editable install
            path = os.path.realpath(path)
        folder = os.path.dirname(path)
        if folder not in self._folders:
            real = os.path.realpath(folder) + os.sep
            if real.startswith(self._sites):
                self._folders[folder] = INSTALLED
            elif real.startswith((self._standard, *self._native)) and "-packages/" not in real:
                self._folders[folder] = STANDARD
            else:
                self._folders[folder] = OWN
        return self._folders[folder]

    def of_spec(self, spec: object) -> str:
        origin = getattr(spec, "origin", None)
        if origin in ("built-in", "frozen"):
            return STANDARD
        if getattr(spec, "has_location", False) and isinstance(origin, str):
            return self.of_file(origin)
        # A namespace package, or one that a library's own import hook makes up.
        folders = list(getattr(spec, "submodule_search_locations", None) or ())
        own = any(self.of_file(os.path.join(folder, "_")) == OWN for folder in folders)
        return OWN if own else INSTALLED

    def of_module(self, name: str) -> str:
        attributes = namespace(sys.modules.get(name))
        file = attributes.get("__file__")
        if isinstance(file, str) and file.startswith("/"):
            return self.of_file(file)
        if "." in name and self.of_module(top_level(name)) == OWN:
            return OWN
        return self.of_spec(attributes.get("__spec__"))

    def shadowed(self) -> list[str]:
        """Modules that we loaded, of which the script's folder has its own."""
        try:
            entries = os.listdir(sys.path[0])
        except OSError:
            return []
        names = {entry[:-3] for entry in entries if entry.endswith(".py")}
        names |= {
            entry
            for entry in entries
            if entry in sys.modules and os.path.exists(f"{sys.path[0]}/{entry}/__init__.py")
        }
        for name in names & sys.modules.keys():
            spec = namespace(sys.modules[name]).get("__spec__")
            if not getattr(spec, "has_location", False) or self.of_spec(spec) != STANDARD:
                names.remove(name)
        return [name for name in sys.modules if top_level(name) in names]
