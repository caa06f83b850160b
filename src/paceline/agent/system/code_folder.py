"""The job's copy of the code, in which Paceline replaces and removes only what it has put there.

Contents alone cannot tell whose a file is, since the user may send back a copy of one that the job
has saved. So each file is noted before it is written. The notes only grow, and so need no lock:
nodes that share the folder may all update it at once, and an update that was cut off can be redone.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Callable, NamedTuple

from . import digests

_NOTES = "delivered"
_KEPT = "kept"
"""In place of a digest: the user has been told that the file was not removed."""
_MARGIN = 86400.0  # for clocks that differ
_MOST_NAMED = 8

Reader = Callable[[str], "tuple[int, bytes]"]
"""Gives the mode and the contents of the file of that name."""


class LeftAlone(NamedTuple):
    """The job's own files that were in the way of an update."""

    not_replaced: list[str]
    not_removed: list[str]

    def warnings(self, folder: str) -> list[str]:
        found = []
        if self.not_replaced:
            found.append(
                f"the job has made or changed {_listed(self.not_replaced)}, so it goes on with its "
                f"own version, and not with yours. To use yours, delete the job's from {folder} on "
                "each node, and restart again. To stop sending yours, name it in .pacelineignore"
            )
        if self.not_removed:
            found.append(
                f"the job has made or changed {_listed(self.not_removed)}, so it keeps its own "
                "version, although yours is no longer sent"
            )
        return found


class CodeFolder:
    def __init__(self, run: str, submitted: Mapping[str, str], submitted_at: float) -> None:
        """`submitted`: the digests of the files that the folder began with. Raises OSError."""
        self.path = locate(run)
        self._home = os.path.dirname(self.path)
        self._long_ago = max(submitted_at - _MARGIN, 0)
        self._noted = {name: {digest} for name, digest in submitted.items()}
        for path in glob.glob(os.path.join(glob.escape(self._home), _NOTES, "*.json")):
            with contextlib.suppress(ValueError), open(path) as file:
                for name, digest in json.load(file).items():
                    self._noted.setdefault(name, set()).add(digest)

    def update(self, wanted: Mapping[str, str], removed: Iterable[str], read: Reader) -> LeftAlone:
        """`wanted` holds digests. Names are as in `File`."""
        needed = {str(folder) for name in wanted for folder in PurePosixPath(name).parents}
        kept = [name for name in removed if not self._remove(name, needed)]
        untold = [name for name in kept if _KEPT not in self._noted.get(name, ())]
        found = {name: self._look_at(name) for name in wanted}
        differing = [name for name in wanted if found[name].digest != wanted[name]]
        # An edit that has no effect matters more than a stale copy, so it is named first.
        differing.sort(key=lambda name: (not self._versions(name), name.count("/")))
        ours = {name: wanted[name] for name in differing if self._may_change(name, found[name])}
        self._note({**ours, **dict.fromkeys(untold, _KEPT)})
        self._write_all({name: found[name] for name in ours}, read)
        return LeftAlone(
            [name for name in differing if not self._holds(name, wanted[name])], untold
        )

    def replace_all(self, wanted: Mapping[str, str], read: Reader) -> LeftAlone:
        """Also remove whatever else Paceline has put here."""
        return self.update(wanted, sorted(self._noted.keys() - wanted.keys()), read)

    def untouched(self) -> dict[str, os.stat_result]:
        """The files that are still as Paceline has written them, by their paths."""
        found = {name: self._look_at(name) for name in self._noted}
        return {
            os.path.join(self._home, name): x.status
            for name, x in found.items()
            if x.status and self._may_change(name, x)
        }

    def _look_at(self, name: str) -> _Found:
        path = os.path.join(self._home, name)
        # A link would lead to another file, perhaps outside the code.
        for above in PurePosixPath(name).parents:
            folder = os.path.join(self._home, above)
            if os.path.islink(folder) or os.path.isfile(folder):
                return _Found(None, "", is_blocked=True)
        try:
            return _Found(os.lstat(path), digests.of_path(path))
        except (FileNotFoundError, NotADirectoryError):
            return _Found(None, "")

    def _holds(self, name: str, digest: str) -> bool:
        return digests.without_mode(self._look_at(name).digest) == digests.without_mode(digest)

    def _versions(self, name: str) -> set[str]:
        return set(map(digests.without_mode, self._noted.get(name, set()) - {_KEPT}))

    def _may_change(self, name: str, found: _Found) -> bool:
        if found.status is None:
            return not found.is_blocked
        return digests.without_mode(found.digest) in self._versions(name)

    def _note(self, files: dict[str, str]) -> None:
        if not files:
            return
        folder = os.path.join(self._home, _NOTES)
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, os.urandom(8).hex()), "w") as file:
            json.dump(files, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, os.path.join(folder, f"{digests.of_value(files)}.json"))
        for name, digest in files.items():
            self._noted.setdefault(name, set()).add(digest)

    def _remove(self, name: str, needed: set[str]) -> bool:
        """Return False if the job's own file stays."""
        path, found = os.path.join(self._home, name), self._look_at(name)
        if found.is_blocked or (found.status and stat.S_ISDIR(found.status.st_mode)):
            return True  # something else has taken its place
        if not self._may_change(name, found):
            return False
        if found.status and _is_still(path, found.status):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
        if self._versions(name):
            _remove_bytecode(path)
            self._prune(name, needed)
        return True

    def _prune(self, name: str, needed: set[str]) -> None:
        """An empty folder could still be imported, as a namespace package."""
        for above in list(PurePosixPath(name).parents)[:-2]:
            folder = os.path.join(self._home, above)
            if str(above) in needed or f"{os.getcwd()}/".startswith(f"{folder}/"):
                return
            for empty in (os.path.join(folder, "__pycache__"), folder):
                with contextlib.suppress(OSError):
                    os.rmdir(empty)

    def _write_all(self, files: Mapping[str, _Found], read: Reader) -> None:
        """What is new is dated back, or an old checkpoint would pass for the job's latest.

        An edit is not, since a build tool must see it.
        """
        made: set[str] = set()
        for name, found in files.items():
            path, is_new = os.path.join(self._home, name), len(self._versions(name)) == 1
            folders = (os.path.join(self._home, above) for above in PurePosixPath(name).parents)
            made.update(folder for folder in folders if not os.path.lexists(folder))
            _write(path, *read(name), found.status, self._long_ago if is_new else None)
        for folder in made:
            _date(folder, self._long_ago)


class _Found(NamedTuple):
    status: os.stat_result | None
    digest: str
    is_blocked: bool = False
    """A link or a file stands where one of its folders should be."""


def locate(run: str) -> str:
    """That of a run which continues another is a link."""
    return os.path.realpath(os.path.join(run, "code"))


def share(run: str, earlier: str) -> None:
    """Have the run work in the code folder of the earlier one, which lies beside it."""
    with contextlib.suppress(FileExistsError):
        os.symlink(f"../{earlier}/code", os.path.join(run, "code"))


def _write(
    path: str, mode: int, contents: bytes, old: os.stat_result | None, time: float | None
) -> None:
    """Unless the job comes first: on a shared disk, another node's workers may still be saving."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = os.path.join(os.path.dirname(path), f".paceline-{os.urandom(8).hex()}")
    try:
        if stat.S_ISLNK(mode):
            os.symlink(contents, partial)
        else:
            with open(partial, "wb") as copy:
                copy.write(contents)
                copy.flush()
                os.fsync(copy.fileno())  # after a power cut, an empty one would pass for the job's
            os.chmod(partial, stat.S_IMODE(mode))
        if time is not None:
            _date(partial, time)
        if old is None:
            _create(partial, path)
        elif _is_still(path, old):
            os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    _remove_bytecode(path)


def _create(partial: str, path: str) -> None:
    try:
        os.link(partial, path, follow_symlinks=False)  # unlike a rename, it replaces nothing
    except FileExistsError:
        pass
    except OSError:  # a disk with no hard links
        if not os.path.lexists(path):
            os.rename(partial, path)


def _date(path: str, time: float) -> None:
    """The time of access stays, since a scratch disk may be purged by it."""
    with contextlib.suppress(OSError):
        os.utime(path, (os.lstat(path).st_atime, time), follow_symlinks=False)


def _is_still(path: str, old: os.stat_result) -> bool:
    try:
        new = os.lstat(path)
    except OSError:
        return False
    return all(getattr(new, x) == getattr(old, x) for x in ("st_ino", "st_size", "st_mtime_ns"))


def _remove_bytecode(path: str) -> None:
    """Python takes it for current if the size and the second of the last change are the same."""
    folder, name = os.path.split(path)
    cached = os.path.join(folder, "__pycache__", name.removesuffix(".py"))
    for stale in glob.glob(glob.escape(cached) + ".*.pyc"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(stale)


def _listed(names: list[str]) -> str:
    shown = ", ".join(name.removeprefix("code/") for name in names[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")
