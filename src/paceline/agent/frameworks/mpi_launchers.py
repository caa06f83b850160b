"""Finds the user's `mpirun`, and spells its command line."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

OPEN_MPI, MPICH = "Open MPI", "MPICH"

_SONAMES = {OPEN_MPI: (b"libmpi.so.40\0",), MPICH: (b"libmpich.so.12\0", b"libmpi.so.12\0")}
_REMEDY = "Put the mpirun of Open MPI 4 or 5, or of MPICH, first on PATH"


class UnusableError(Exception):
    """Its text says why, and what to do."""


class Launcher(NamedTuple):
    path: str
    family: str
    major: int

    def command(self, hosts: str, sizes: Sequence[int], shell: str, address: str) -> list[str]:
        """Up to the program. `hosts` is a file with `host_lines`; `address` is this node's."""
        if self.family == MPICH:
            # -genvnone: this node's variables, and its secrets, stay here.
            remote = ["-launcher", "rsh", "-launcher-exec", shell, "-localhost", address]
            return [self.path, *remote, "-genvnone", "-f", hosts, "-n", str(sum(sizes))]
        flag, plm = ("--mca", "rsh") if self.major == 4 else ("--prtemca", "ssh")
        settings = {"plm": plm, f"plm_{plm}_agent": shell, f"plm_{plm}_no_tree_spawn": "1"}
        settings["routed"] = "direct" if self.major == 4 else "radix"
        words = [self.path, *(w for setting in settings.items() for w in (flag, *setting))]
        words += ["--leave-session-attached", "--map-by", "slot", "--bind-to", "none"]
        return [*words, "--hostfile", hosts, "-n", str(sum(sizes))]

    def host_lines(self, names: Sequence[str], sizes: Sequence[int]) -> str:
        between = ":" if self.family == MPICH else " slots="
        return "".join(f"{name}{between}{size}\n" for name, size in zip(names, sizes))


def find(python: str | None, program: str, env: Mapping[str, str]) -> Launcher:
    """One that was installed into the workers' environment goes with its mpi4py."""
    beside = [os.path.dirname(python)] if python and os.sep in python else []
    isolated = [folder for folder in beside if folder not in ("/usr/bin", "/bin")]
    folders = [*isolated, *os.get_exec_path(env)]
    names = (
        shutil.which(name, path=folder) for folder in folders for name in ("mpirun", "mpiexec")
    )
    path = next(filter(None, names), None)
    if path is None:
        raise UnusableError(
            "there is no mpirun. Install Open MPI or MPICH: apt install openmpi-bin"
        )
    launcher = _identify(path, env)
    if python is None:
        _check_library(launcher, shutil.which(program, path=env.get("PATH")) or program)
    return launcher


def _identify(path: str, env: Mapping[str, str]) -> Launcher:
    try:
        done = subprocess.run(
            [path, "--version"], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnusableError(f"{path} does not run ({error}). {_REMEDY}") from None
    text = (done.stdout + done.stderr).decode(errors="replace").strip()
    if found := re.search(r"\((?:Open MPI|OpenRTE)\) ([45])\.", text):
        return Launcher(path, OPEN_MPI, int(found[1]))
    if found := re.match(r"HYDRA build details:\s+Version:\s+(\d+)", text):
        return Launcher(path, MPICH, int(found[1]))
    name = text.partition("\n")[0][:100] or "an MPI that gives no version"
    raise UnusableError(f"{path} is {name}, which cannot start ranks through Paceline. {_REMEDY}")


def _check_library(launcher: Launcher, program: str) -> None:
    """Under another MPI's launcher, each process is a world of its own, and says nothing."""
    try:
        with open(program, "rb") as file:
            head = file.read(4 << 20)
    except OSError:
        return
    for family, sonames in _SONAMES.items():
        if family != launcher.family and any(soname in head for soname in sonames):
            raise UnusableError(
                f"{program} was built with {family}, and {launcher.path} is {launcher.family}'s. "
                f"Put {family}'s mpirun first on PATH"
            )
