"""The folder of all runs."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import platformdirs

from paceline.job.errors import UsageError, quote, suggest
from paceline.job.files import read_json
from paceline.runs.run import Run

_ID = re.compile(r"[0-9a-f]{8}")


def new_id() -> str:
    return os.urandom(4).hex()


def runs_folder() -> Path:
    home = os.environ.get("PACELINE_HOME")
    base = Path(os.path.expanduser(home)) if home else platformdirs.user_state_path("paceline")
    return base.absolute() / "runs"


def comparisons_folder() -> Path:
    return runs_folder().with_name("comparisons")


def find_comparison(reference: str | None) -> Path | None:
    """By its id. None: the newest, unless a run has been started since."""
    if reference is not None:
        path = comparisons_folder() / f"{reference}.json"
        return path if _ID.fullmatch(reference) and path.is_file() else None
    saved = [(path.stat().st_mtime, path) for path in comparisons_folder().glob("[0-9a-f]*.json")]
    if saved and max(saved)[0] > max((run.created for run in all_runs()), default=0):
        return max(saved)[1]
    return None


def runs_of(comparison: Path) -> list[str]:
    """Those that are still there. Of a damaged one, none."""
    with contextlib.suppress(KeyError, TypeError):
        named = {id for variant in read_json(comparison)["variants"] for id in variant["runs"]}
        return sorted(named.intersection(_ids(runs_folder())))
    return []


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
