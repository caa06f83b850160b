"""Puts the agent and a run's code on a host, and takes them away.

Hosts that share a disk may do so all at once, so a folder gets its name only when it is whole.
"""

import contextlib
import glob
import io
import os
import shutil
import stat
from typing import Any

from paceline.agent.system import code_folder, digests

CACHE = "paceline-cache"
"""Beside the runs. It holds the agent, and what warm starts have learned."""
_MARKER = "paceline-run"
_EARLIER_RUNS = 3
_STAGING = f".staging-{os.urandom(4).hex()}"


def begin(run: str, agent: str) -> list[bool]:
    """Make the run's folder. Return whether the agent is there, and whether the code is."""
    os.makedirs(os.path.dirname(run), 0o700, exist_ok=True)
    os.makedirs(run, 0o700, exist_ok=True)
    open(os.path.join(run, _MARKER), "a").close()
    return [os.path.isdir(os.path.join(agent, "paceline")), os.path.isdir(f"{run}/code")]


def reuse(run: str, wanted: dict[str, str]) -> list[str]:
    """Copy the files that an earlier run has, by their digests. Return the names of the others."""
    earlier = [folder for folder in _runs_beside(run) if folder != run][:_EARLIER_RUNS]
    return [
        name
        for name, digest in wanted.items()
        if not any(
            _copy(f"{folder}/{name}", f"{run}/{_STAGING}/{name}", digest) for folder in earlier
        )
    ]


def unpack_into(folder: str, archive: bytes) -> None:
    """With what `reuse` has copied."""
    staging = _stage(folder, archive)
    for name in sorted(os.listdir(staging)):  # `code` is last
        try:
            os.rename(os.path.join(staging, name), os.path.join(folder, name))
        except OSError:
            if not os.path.isdir(os.path.join(folder, name)):
                raise
    shutil.rmtree(staging, ignore_errors=True)


def unpack_into_its_home(
    run: str, home: list[Any], wanted: dict[str, str], workdir: str, archive: bytes
) -> list[list[str]]:
    """For a run that continues another. `home`: a `CodeHome`. Return a `LeftAlone`."""
    staging, (id, submitted, submitted_at) = _stage(run, archive), home
    earlier = os.path.join(os.path.dirname(run), id)
    os.makedirs(earlier, 0o700, exist_ok=True)  # this host may have had no part in it

    def read(name: str) -> tuple[int, bytes]:
        path = os.path.join(staging, name)
        if stat.S_ISLNK(mode := os.lstat(path).st_mode):
            return mode, os.readlink(os.fsencode(path))
        with open(path, "rb") as file:
            return mode, file.read()

    left = code_folder.CodeFolder(earlier, submitted, submitted_at).replace_all(wanted, read)
    os.makedirs(os.path.join(earlier, workdir), exist_ok=True)
    code_folder.share(run, id)
    shutil.rmtree(staging, ignore_errors=True)
    return list(left)


def _stage(folder: str, archive: bytes) -> str:
    staging = os.path.join(folder, _STAGING)
    os.makedirs(staging, exist_ok=True)
    if archive:
        from paceline.agent import unpack

        unpack.unpack(io.BytesIO(archive), staging)
    return staging


def remove(run: str) -> None:
    shutil.rmtree(run, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(run)  # says why, if something is left
    if not _runs_beside(run):
        shutil.rmtree(os.path.join(os.path.dirname(run), CACHE), ignore_errors=True)


def _runs_beside(run: str) -> list[str]:
    """The newest first."""
    times = {}
    for marker in glob.glob(os.path.join(glob.escape(os.path.dirname(run)), "*", _MARKER)):
        with contextlib.suppress(OSError):
            times[os.path.dirname(marker)] = os.path.getmtime(marker)
    return sorted(times, key=times.__getitem__, reverse=True)


def _copy(source: str, target: str, digest: str) -> bool:
    """The job may have changed its own copy, so the contents decide."""
    try:
        if os.path.islink(source) or digests.of_path(source) != digest:
            return False
        with open(source, "rb") as file:
            mode, contents = os.fstat(file.fileno()).st_mode, file.read()
    except OSError:
        return False
    if digests.of_file(mode, contents) != digest:
        return False
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(target, "wb") as copy:
        copy.write(contents)
        os.fchmod(copy.fileno(), mode & 0o777)
    return True
