"""Tells of files that are left out of a remote job's code: at once, and if it fails over one."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.job.errors import UsageError
from paceline.runs.history import History
from paceline.runs.run import Run

if TYPE_CHECKING:
    from paceline.job.spec import Job

_MOST_NAMED = 8
_MISSING = re.compile(r"FileNotFoundError: .*?'([^']+)'")


def warnings(job: Job) -> list[str]:
    """A script that finds no data may go on without it, so a failure is not enough to go by."""
    if job.on == "local":
        return []
    from paceline.job import bundle

    names = bundle.left_out(job)
    if not names:
        return []
    words = " ".join([*job.command, *job.env.values()])
    names.sort(key=lambda name: name.rstrip("/") not in words)
    listed = ", ".join(names[:_MOST_NAMED])
    listed += f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return [
        f"the job does not get {listed}, which git ignores. In .pacelineignore, a line such as "
        f"!/{names[0]} sends it, and /{names[0]} leaves it out with no warning"
    ]


def advice(run: Run, history: History) -> str | None:
    """If the run failed over a file that is here, and that an ignore file names."""
    if history.state != "failed" or not history.failures or run.backend.is_local:
        return None
    missing, code = _MISSING.search(history.failures[-1].message), run.job.get("code")
    if not (missing and run.workdir and isinstance(code, str)) or code == "none":
        return None
    from paceline.job import ignoring

    with contextlib.suppress(OSError, ValueError, UsageError):
        root = Path(run.workdir, os.path.expanduser(code)).resolve()
        path = _on_this_machine(missing[1], root, Path(run.workdir).resolve())
        if path.is_relative_to(root) and path.exists():
            exclusion = ignoring.exclusion_of(path, root)
            if exclusion:
                return (
                    f"{path.relative_to(root)} was not sent with the job, because an ignore file "
                    f"names it. To send it, add the line {exclusion.line} to {exclusion.file}"
                )
    return None


def _on_this_machine(path: str, root: Path, workdir: Path) -> Path:
    """The nodes have their copy of `root` in a folder that is named `code`."""
    if os.path.isabs(path):
        return Path(os.path.normpath(root / path.partition("/code/")[2]))
    start = workdir if workdir.is_relative_to(root) else root
    return Path(os.path.normpath(start / path))
