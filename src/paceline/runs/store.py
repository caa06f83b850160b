"""The folder of all runs."""

from __future__ import annotations

import os
import re
from pathlib import Path

import platformdirs

from paceline.job.errors import UsageError, quote, suggest
from paceline.runs.run import Run

_ID = re.compile(r"[0-9a-f]{8}")


def new_id() -> str:
    return os.urandom(4).hex()


def runs_folder() -> Path:
    home = os.environ.get("PACELINE_HOME")
    base = Path(home).expanduser() if home else platformdirs.user_state_path("paceline")
    return base.absolute() / "runs"


def _ids(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if _ID.fullmatch(entry.name) and entry.is_dir()]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}. Check PACELINE_HOME.") from None


def all_runs() -> list[Run]:
    """The newest first."""
    folder = runs_folder()
    return sorted((Run(folder / id) for id in _ids(folder)), key=lambda run: -run.created)


def find(reference: str | None) -> Run:
    """By id, by name (the newest of that name) or by a unique prefix. None: the newest."""
    if reference and _ID.fullmatch(reference) and (runs_folder() / reference).is_dir():
        return Run(runs_folder() / reference)
    runs = all_runs()
    if not runs:
        raise UsageError(f"there are no runs in {runs_folder()}. Start one with: paceline run")
    if reference is None:
        return runs[0]
    matches = [run for run in runs if run.name == reference][:1] or [
        run for run in runs if reference and run.id.startswith(reference)
    ]
    if len(matches) > 1:
        ids = ", ".join(run.id for run in matches[:5])
        raise UsageError(f"{quote(reference)} fits several runs ({ids}). Type more of the id.")
    if not matches:
        recent = {word for run in runs[:200] for word in (run.id, run.name)}
        hint = suggest(reference, recent, "runs")
        hint = hint if hint.endswith("?") else "See: paceline ls"
        raise UsageError(f"there is no run {quote(reference)}. {hint}")
    return matches[0]
