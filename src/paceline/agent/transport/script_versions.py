"""The digests of a node's script, which stand in for the token of a job that has none."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
from collections.abc import Mapping

from ..formats.agent_config import AgentConfig
from ..system.digests import OWN_LINE

_TIME_TO_FIND = 60.0
_COMPILED = b"\x7fELF"

# Prints a module's file without importing its packages, whose code belongs in a worker.
_FIND_A_MODULE = """
import os, sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
first, *rest = sys.argv[1].split(".")
spec = find_spec(first)
for part in rest:
    spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
if spec.submodule_search_locations:
    spec = PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
sys.stdout.buffer.write(b"\\0" + os.fsencode(spec.origin))
"""


class ScriptVersions:
    """The script may be edited while the job lives. What the next attempt would run counts."""

    def __init__(self, config: AgentConfig, env: Mapping[str, str]) -> None:
        command = config.command
        is_a_module = config.python is not None and command[0] == "-m"
        self.arguments = command[2 if is_a_module else 1 :]
        self._name = os.path.basename(command[is_a_module])
        self._path: str | None = command[0]
        if is_a_module:
            self._path = _unless_installed_later(_find_a_module(config, env), config)
        elif config.python is None:
            self._path = next(filter(_is_a_script, command), None) or _find_a_program(config, env)
            self.arguments = [word for word in self.arguments if word != self._path]
        self._stamp: object = None
        self._on_disk = _digest(os.fsencode(self._name))
        # A node calls in before its `--setup` has run, which may change the script.
        self._before_the_setup = [self._read()] if config.setup else []

    def digests(self) -> list[str]:
        return list(dict.fromkeys([self._read(), *self._before_the_setup]))

    def _read(self) -> str:
        if self._path and os.path.isfile(self._path):
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                found = os.fstat(file.fileno())
                stamp = (found.st_ino, found.st_size, found.st_ctime_ns)
                if stamp != self._stamp:
                    self._on_disk, self._stamp = _digest(file.read()), stamp
        return self._on_disk


def _digest(contents: bytes) -> str:
    """Unlike any that is logged or sent. A `#!` line names an interpreter of this machine's."""
    if contents.startswith(b"#!"):
        contents = contents.partition(b"\n")[2]
    lines = (x for x in contents.splitlines() if not x.endswith(OWN_LINE.encode()))
    return hashlib.sha256(b"admission\0" + b"\n".join(lines)).hexdigest()


def _is_a_script(word: str) -> bool:
    """As in `--no-python bash train.sh`."""
    return word.endswith((".py", ".sh")) and os.path.isfile(word)


def _find_a_module(config: AgentConfig, env: Mapping[str, str]) -> str | None:
    assert config.python
    command = [config.python, "-c", _FIND_A_MODULE, config.command[1]]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_TO_FIND
        )
        if not done.returncode:
            return os.fsdecode(done.stdout.rpartition(b"\0")[2])
    return None


def _find_a_program(config: AgentConfig, env: Mapping[str, str]) -> str | None:
    """None for an interpreter or the like, of which each machine may have another build."""
    path = _unless_installed_later(shutil.which(config.command[0], path=env.get("PATH")), config)
    if path and not _is_the_users(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return None if file.read(len(_COMPILED)) == _COMPILED else path
    return path


def _unless_installed_later(path: str | None, config: AgentConfig) -> str | None:
    """What `--setup` installs, one node may have already while another has not."""
    return path if path and (_is_the_users(path) or not config.setup) else None


def _is_the_users(path: str) -> bool:
    path, folder = os.path.abspath(path), os.getcwd()
    is_installed = any(f"/{name}/" in path for name in ("site-packages", "dist-packages", "bin"))
    return path.startswith(folder + os.sep) and not is_installed
