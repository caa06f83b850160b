"""Finds the workers' interpreter and script on this machine, before anything starts."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from paceline.agent.formats.agent_config import TOKEN_VARIABLE
from paceline.agent.frameworks import catalogue
from paceline.job.detection import Choice
from paceline.job.errors import UsageError, quote
from paceline.job.spec import Job

_TOOL_MARKERS = ("pipx_metadata.json", "uv-receipt.toml")
_FRAMEWORKS = ("torch", "jax", "tensorflow", "mpi4py")

# Finds a module without importing its packages, whose code belongs in a worker.
_PROBE = """
import sys
if sys.version_info < (3, 9):
    sys.exit(3)
from importlib.machinery import PathFinder
from importlib.util import find_spec
for name in sys.argv[1:]:
    first, *rest = name.split(".")
    spec = find_spec(first) if first else None
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if not spec:
        sys.exit(4)
sys.exit(5)  # any program can exit with 0
"""


def choose_python(job: Job, where: str) -> str:
    if job.python:
        found = shutil.which(os.path.expanduser(job.python))
        if not found and not job.setup:
            raise UsageError(
                f"{quote(job.python)} is not a program.", where, remedy="Give a Python's path."
            )
        return os.path.abspath(found or job.python)
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            python = os.path.join(prefix, "bin", "python")
            ours = os.path.realpath(prefix) == os.path.realpath(sys.prefix)
            if not ours and os.access(python, os.X_OK) and _installed_apart():
                return python
            break
    return sys.executable


def _installed_apart() -> bool:
    """By pipx or uv, or by hand into an environment that could train nothing."""
    return any(os.path.exists(os.path.join(sys.prefix, name)) for name in _TOOL_MARKERS) or not any(
        map(importlib.util.find_spec, _FRAMEWORKS)
    )


def check_command(job: Job, python: str | None, origins: Mapping[str, str]) -> None:
    env = {**os.environ, **job.env}
    first, where = job.command[0], origins["command"]
    if python is None:
        _check_program(job, first, env, where)
        return
    if first != "-m":
        _check_script(first, where)
    if job.setup or (python == sys.executable and first != "-m"):
        return  # --setup may yet install the module, or the interpreter itself
    check_python(python, job.command[1:2] if first == "-m" else (), env, origins)


def check_python(
    python: str, modules: Sequence[str], env: Mapping[str, str], origins: Mapping[str, str]
) -> None:
    code = _probe(python, modules, env)
    if code == 4:
        problem = f"{python} finds no module {quote(modules[0])}."
        raise UsageError(problem, origins["command"], remedy="Check the name and the folder.")
    if code != 5:
        problem = f"{python} is not a working Python 3.9 or later."
        raise UsageError(problem, origins.get("python", ""), remedy="Name one with --python.")


def check_framework(job: Job, python: str | None, choice: Choice, independent: bool) -> None:
    env = {**os.environ, **job.env}
    is_mpi = choice.framework == "mpi"
    if is_mpi and independent and job.nodes.max > 1 and not os.environ.get(TOKEN_VARIABLE):
        raise UsageError(
            "under MPI, the first node runs commands on the others, so the job needs a token.",
            remedy=f"Set the same {TOKEN_VARIABLE} on all nodes.",
        )
    if job.setup:
        return  # it may yet install them
    if python and choice.needs:
        we_have_it = python == sys.executable and importlib.util.find_spec(choice.needs)
        if not we_have_it and _probe(python, [choice.needs], env) == 4:
            raise UsageError(catalogue.missing(choice.needs, python))
    if is_mpi:
        from paceline.agent.frameworks import mpi_launchers

        try:
            mpi_launchers.find(python, job.command[0], env)
        except mpi_launchers.UnusableError as error:
            raise UsageError(f"{error}.") from None


def _probe(python: str, modules: Sequence[str], env: Mapping[str, str]) -> int:
    command = [python, "-c", _PROBE, *modules]
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return 1
    return done.returncode


def _check_script(script: str, where: str) -> None:
    if os.path.isdir(script):
        raise UsageError(
            f"{quote(script)} is a folder.", where, remedy="Name the script in it, or use -m."
        )
    if not os.path.exists(script):
        if os.path.basename(script) in ("torchrun", "accelerate", "deepspeed", "mpirun"):
            remedy = "Paceline is the launcher here: name the training script itself."
        elif shutil.which(script):
            remedy = "To run a program, add --no-python."
        else:
            remedy = _nearest_file(script)
        raise UsageError(f"there is no script {quote(script)}.", where, remedy=remedy)
    if not os.access(script, os.R_OK):
        raise UsageError(
            f"you have no permission to read {quote(script)}.",
            where,
            remedy="Check its permissions.",
        )
    if script.endswith(".sh"):
        raise UsageError(f"{quote(script)} is a shell script.", where, remedy="Add --no-python.")
    if script.endswith((".yaml", ".yml")):
        raise UsageError(
            f"{quote(script)} looks like a job file.", where, remedy="Put -f before it."
        )


def _check_program(job: Job, program: str, env: Mapping[str, str], where: str) -> None:
    if shutil.which(program, path=env.get("PATH")) or job.setup:
        return
    if not os.path.isfile(program):
        raise UsageError(
            f"there is no program {quote(program)}.", where, remedy=_nearest_file(program)
        )
    remedy = "Run chmod +x on it." if os.sep in program else f"Write ./{program}."
    what = "is not executable" if os.sep in program else "is not on PATH"
    raise UsageError(f"{quote(program)} {what}.", where, remedy=remedy)


def _nearest_file(path: str) -> str:
    import difflib

    folder, name = os.path.split(path)
    try:
        nearest = difflib.get_close_matches(name[:200], os.listdir(folder or "."), n=1, cutoff=0.75)
    except OSError:
        nearest = []
    if nearest:
        return f"Did you mean {os.path.join(folder, nearest[0])!r}?"
    return f"Check the path; it is read from {os.getcwd()}."
