"""A folder that the job writes to, with a record of the files in it that are copies."""

import contextlib
import json
import os
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..formats import codec
from ..state.store import files as snapshot_files

SET_ASIDE = "paceline-replaced"
BACKUPS = "saved-beside-code"

_OURS = (SET_ASIDE, BACKUPS, snapshot_files.FOLDER, "__pycache__", ".git")
_UPLOAD_MARKS = (".sagemaker-uploading", ".sagemaker-uploaded")


@codec.stored_as("stamp")
class Stamp(NamedTuple):
    size: int
    written: float


@codec.stored_as("copy")
class Copy(NamedTuple):
    source: Stamp
    own: Stamp


@codec.stored_as("record")
class CopyRecord(NamedTuple):
    id: str
    """Nodes that read the same one share the folder."""
    since: float
    """What is older was written neither by this run nor by one that it continues."""
    source: str = ""
    """The id of the first node's folder when we last looked: our own, if we were that node."""
    copies: dict[str, Copy] = {}  # noqa: RUF012
    format: int = 1


class Folder:
    def __init__(self, path: str, record: str, signs: Sequence[str] = ()) -> None:
        """Raises OSError, as do its methods. A folder that holds one of `signs` is left out."""
        self._signs = ("pyvenv.cfg", *signs)
        self.path = path
        self._record = record
        with contextlib.suppress(FileExistsError), open(record, "xb") as file:
            file.write(
                codec.encode(CopyRecord(os.urandom(8).hex(), os.fstat(file.fileno()).st_mtime))
            )

    @classmethod
    def of_the_code(cls, path: str) -> "Folder":
        return cls(path, os.path.join(os.path.dirname(path), "copies"))

    def read(self) -> CopyRecord:
        try:
            with open(self._record, "rb") as file:
                record: CopyRecord = codec.parser(CopyRecord)(json.load(file))
        except ValueError:
            raise OSError(f"{self._record} is damaged. Remove it") from None
        return record

    def write(self, record: CopyRecord) -> None:
        with open(f"{self._record}.{os.urandom(4).hex()}", "wb") as file:
            file.write(codec.encode(record))
        os.replace(file.name, self._record)

    def stamp(self, name: str) -> "Stamp | None":
        try:
            return stamp_of(os.lstat(os.path.join(self.path, name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def saved(self, sent: Mapping[str, os.stat_result]) -> dict[str, Stamp]:
        """The files and links that the job has written. `sent`: see `Script.revised_files`."""
        since, found = self.read().since, {}
        for entry in self._walk():
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                is_plain = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
                is_sent = entry.path in sent and stamp_of(sent[entry.path]) == stamp_of(status)
                if is_plain and status.st_mtime >= since and not is_sent:
                    found[os.path.relpath(entry.path, self.path)] = stamp_of(status)
        return found

    def stamps_of(self, names: Collection[str]) -> dict[str, Stamp]:
        """Of those that are in the folder, whoever has written them."""
        entries = self._walk() if names else ()
        found = (os.path.relpath(entry.path, self.path) for entry in entries)
        return {name: stamp for name in found if name in names and (stamp := self.stamp(name))}

    def set_aside(self, name: str, batch: str) -> None:
        kept = os.path.join(self.path, SET_ASIDE, batch, name)
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        os.rename(os.path.join(self.path, name), kept)
        prune(self.path, name)

    def remove(self, name: str) -> None:
        os.unlink(os.path.join(self.path, name))
        prune(self.path, name)

    def _walk(self) -> Iterator["os.DirEntry[str]"]:
        pending = [self.path]
        for folder in pending:
            hidden = "." if folder == os.path.expanduser("~") else ".paceline"
            with contextlib.suppress(FileNotFoundError, PermissionError):
                for entry in list(os.scandir(folder)):
                    if entry.name in _OURS or entry.name.startswith(hidden):
                        continue
                    if not entry.is_dir(follow_symlinks=False):
                        if not entry.name.endswith(_UPLOAD_MARKS):
                            yield entry
                    elif not any(os.path.exists(f"{entry.path}/{sign}") for sign in self._signs):
                        pending.append(entry.path)


def prune(root: str, name: str) -> None:
    """The folders of a file that is gone. A script would take an empty one for a checkpoint."""
    with contextlib.suppress(OSError):
        while name := os.path.dirname(name):
            os.rmdir(os.path.join(root, name))


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime)
