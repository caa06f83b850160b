"""Keeps what the job saves beside its code, on platforms where that folder ends with the node.

The files are copied to the output folder, and back to a node that starts later in the same run or
in one that continues it.
"""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import shutil
import signal
import stat
import threading
import time

from ..context import AgentContext
from ..formats.agent_config import AgentConfig
from ..state import whole_files
from ..system import code_folder
from .folder import BACKUPS, Folder, Stamp, prune

_INDEX, _STAGING = ".paceline-index.json", ".paceline-incoming"
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_LONGEST_PAUSE = 60.0
_TENSORS = (".pt", ".pth", ".bin", ".ckpt", ".distcp", ".safetensors", ".npy", ".npz", ".pkl")


class Backup:
    """Of one node's code folder. Its methods raise OSError."""

    def __init__(self, folder: Folder, path: str) -> None:
        self.path = path
        self._folder = folder
        self._kept: dict[str, Stamp] = {}

    def restore(self) -> list[str]:
        """Return the names of the files that differed from the job's, and gave way."""
        index, displaced, began = self._read_the_index(), [], time.time()
        names = {x for x in whole_files.files_in(self.path) if not x.startswith(".paceline")}
        links = {name: link for name, (_, link) in index.items() if link}
        order = {name: at for at, name in enumerate(index)}
        for at, name in enumerate(sorted(names | links.keys(), key=lambda x: order.get(x, -1))):
            source, target = os.path.join(self.path, name), os.path.join(self._folder.path, name)
            if os.path.realpath(os.path.dirname(target)) != os.path.dirname(target):
                raise OSError(f"a link stands in the way of {target}")
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.lexists(target):
                if name in links or not filecmp.cmp(source, target, shallow=False):
                    displaced.append(name)
                os.unlink(target)
            if name in links:
                os.symlink(links[name], target)
            else:
                shutil.copyfile(source, target)
                os.chmod(target, index[name][0] if name in index else 0o644)
            # Scripts take the newest file for the latest checkpoint.
            os.utime(target, (began, began + at * 1e-6), follow_symlinks=False)
            if stamp := self._folder.stamp(name):
                self._kept[name] = stamp
        return displaced

    def holds(self, name: str) -> bool:
        return name in self._kept

    def update(self, saved: dict[str, Stamp], is_running: bool) -> None:
        """`is_running`: a save may be under way, which must displace no whole one."""
        pending = [name for name in saved if saved[name] != self._kept.get(name)]
        if not pending and saved.keys() == self._kept.keys():
            return
        staging = os.path.join(self.path, _STAGING)
        shutil.rmtree(staging, ignore_errors=True)  # left by an agent that was killed
        os.makedirs(staging, exist_ok=True)
        try:
            staged = {name: os.path.join(staging, str(at)) for at, name in enumerate(pending)}
            for name, path in staged.items():
                source = os.path.join(self._folder.path, name)
                if not os.path.islink(source):
                    _copy(source, path)
            settled = self._settled(pending, saved) if is_running else pending
            for name in settled:
                target = os.path.join(self.path, name)
                if os.path.exists(staged[name]):
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    os.replace(staged[name], target)
                self._kept[name] = saved[name]
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if len(settled) == len(pending):
            for name in self._kept.keys() - saved.keys():
                self._remove(name)
        self._write_the_index()

    def _settled(self, names: list[str], saved: dict[str, Stamp]) -> list[str]:
        """Without a checkpoint that is being written, and the files that may belong to it."""
        changed = {name for name in names if self._folder.stamp(name) != saved[name]}
        busy = {
            os.path.dirname(name)
            for name in names
            if name.endswith(_TENSORS)
            if name in changed or not whole_files.is_whole(os.path.join(self._folder.path, name))
        }
        return [name for name in names if name not in changed and os.path.dirname(name) not in busy]

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.path, name))
        del self._kept[name]
        prune(self.path, name)

    def _write_the_index(self) -> None:
        """A bucket keeps no links, no modes and no order of writing."""
        files = {}
        for name in sorted(self._kept, key=lambda x: self._kept[x].written):
            path = os.path.join(self._folder.path, name)
            with contextlib.suppress(FileNotFoundError):
                link = os.readlink(path) if os.path.islink(path) else ""
                files[name] = (stat.S_IMODE(os.lstat(path).st_mode), link)
        path = os.path.join(self.path, _INDEX)
        with open(f"{path}.new", "w") as file:
            json.dump({"format": 1, "files": files}, file)
        os.replace(file.name, path)

    def _read_the_index(self) -> dict[str, tuple[int, str]]:
        path = os.path.join(self.path, _INDEX)
        try:
            with open(path) as file:
                return {
                    x: (int(mode), link) for x, (mode, link) in json.load(file)["files"].items()
                }
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OSError(f"{path} is damaged. Remove it") from None


class Backups:
    """Decides what a node keeps, where, and when."""

    def __init__(self, context: AgentContext, code: str) -> None:
        self._context = context
        self._folder = Folder.of_the_code(code)
        self._rank = context.config.node_rank or 0
        self._backup = Backup(self._folder, _place(context.config, self._rank))
        self._from_the_setup: dict[str, Stamp] = {}
        self._thread: threading.Thread | None = None
        self._problem = ""
        self._has_trained = False
        self._mark = os.path.join(os.path.dirname(code), "restored")
        if not os.path.exists(self._mark):
            self._restore()

    def follow(self, node_rank: int) -> None:
        """As an attempt begins. What `--setup` has made before the first can be made again."""
        if not self._has_trained:
            self._has_trained = True
            with contextlib.suppress(OSError), open(self._mark, "x"):
                saved = self._saved(is_first=True)
                self._from_the_setup = {x: saved[x] for x in saved if not self._backup.holds(x)}
            self._look_later()
        if node_rank != self._rank:
            self._backup = Backup(self._folder, _place(self._context.config, node_rank))
            self._rank = node_rank

    def close(self) -> str:
        """Once the workers are gone for good. Return what is lost, if anything is."""
        if self._thread:
            self._thread.join()
        if self._has_trained:
            self._update(self._backup, self._rank == 0, is_running=False)
        return self._problem and f"files that it saved beside its code, {self._problem}"

    def _restore(self) -> None:
        displaced = self._backup.restore()
        if self._rank == 0:  # if another node has taken over, that one's files count
            record = self._folder.read()
            self._folder.write(record._replace(source=record.id))
        left = code_folder.LeftAlone(displaced, [])
        for text in left.warnings(self._backup.path):
            self._context.log.warn(text)

    def _saved(self, is_first: bool) -> dict[str, Stamp]:
        saved = self._folder.saved(self._context.script.revised_files)
        copies = {} if is_first else self._folder.read().copies
        others = self._from_the_setup.items() | {(x, copy.own) for x, copy in copies.items()}
        return dict(saved.items() - others)

    def _update(self, backup: Backup, is_first: bool, is_running: bool) -> None:
        try:
            backup.update(self._saved(is_first), is_running)
            self._problem = ""
        except OSError as error:
            self._problem = f"which could not be copied to {backup.path}: {error.strerror or error}"

    def _look_later(self) -> None:
        pause = min(self._context.config.save_every, _LONGEST_PAUSE)
        self._context.loop.after(pause, self._look)

    def _look(self) -> None:
        backup, is_first = self._backup, self._rank == 0

        def work() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            self._update(backup, is_first, is_running=True)

        if not (self._thread and self._thread.is_alive()):
            if self._problem:
                text = f"the job has saved files beside its code, {self._problem}"
                self._context.log.warn_once(text)
            self._thread = threading.Thread(target=work, daemon=True)
            self._thread.start()
        self._look_later()


def open_for(context: AgentContext) -> Backups | None:
    """Bring the files back, unless an earlier agent had this folder. Raises OSError."""
    code = code_folder.locate(os.path.dirname(context.config.log))
    return Backups(context, code) if os.path.isdir(code) else None


def _copy(source: str, target: str) -> None:
    """Unless the job has deleted it meanwhile."""
    try:
        mode, file = stat.S_IMODE(os.stat(source).st_mode), open(source, "rb")  # noqa: SIM115
    except FileNotFoundError:
        return
    with file, open(os.open(target, _CREATE, mode | 0o600), "wb") as copy:
        shutil.copyfileobj(file, copy, 1 << 20)
        copy.flush()
        os.fsync(copy.fileno())


def _place(config: AgentConfig, node_rank: int) -> str:
    first_run = [*config.continues, config.run_id][0]
    return os.path.join(config.output_dir, BACKUPS, first_run, f"node-{node_rank}")
