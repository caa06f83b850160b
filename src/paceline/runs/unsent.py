"""Explains a remote job's failure over a file that was left out of its code."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from paceline.job.errors import UsageError
from paceline.runs.history import History
from paceline.runs.run import Run

_MISSING = re.compile(r"FileNotFoundError: .*?'([^']+)'")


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
