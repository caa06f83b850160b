"""What git's ignore files and `.pacelineignore` leave out of the code that is sent."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from paceline.job.settings import read_text

_OUR_FILE = ".pacelineignore"

Rules = list[tuple[Path, GitIgnoreSpec]]


class Exclusion(NamedTuple):
    """To undo it, add `line` to `file`."""

    file: Path
    line: str


def rules_in(folder: Path) -> Rules:
    return _rules_of([folder / ".gitignore", folder / _OUR_FILE], folder)


def _rules_of(paths: list[Path], folder: Path) -> Rules:
    files = filter(os.path.isfile, paths)
    lines = [line for file in files for line in _lines_of(file)]
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_a_pattern, lines)))] if lines else []


def _lines_of(file: Path) -> list[str]:
    """git compares its own files with names byte for byte, so they need be no text."""
    return read_text(file, "strict" if file.name == _OUR_FILE else "surrogateescape").split("\n")


def inherited_rules(root: Path) -> Rules:
    """Those of the repository, and of the folders above within it."""
    chain = [root, *root.parents]
    top = next((at for at, folder in enumerate(chain) if os.path.exists(folder / ".git")), 0)
    rules = [rule for folder in reversed(chain[1 : top + 1]) for rule in rules_in(folder)]
    own = _rules_of(_gits_own_files(chain[top]), chain[top])
    if top and is_ignored(root, True, own + rules):  # the user has asked for this folder
        return [] if is_ignored(root, True, own) else own
    return own + rules


def _gits_own_files(top: Path) -> list[Path]:
    """The user's and the repository's. git is asked, since `.git` is a file in a worktree."""

    def ask(*words: str) -> str:
        if not shutil.which("git"):
            return ""
        answer = subprocess.run(["git", *words], cwd=top, capture_output=True, check=False)
        return os.fsdecode(answer.stdout).rstrip("\n")

    if not os.path.exists(top / ".git"):
        return []
    configs = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [
        top / (ask("config", "--path", "core.excludesFile") or f"{configs}/git/ignore"),
        top / (ask("rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"),
    ]


def is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    return _ignored_by(path, is_folder, rules) is not None


def is_on_purpose(path: Path) -> bool:
    """Whether a `.pacelineignore` leaves it out, whatever git's files say."""
    rules = [rule for x in reversed(path.parents) for rule in _rules_of([x / _OUR_FILE], x)]
    return is_ignored(path, path.is_dir(), rules)


def exclusion_of(path: Path, root: Path) -> Exclusion | None:
    """As in git, nothing can be taken back from inside a folder that is itself ignored."""
    rules, reached = inherited_rules(root), root
    for part in path.relative_to(root).parts:
        rules = rules + rules_in(reached)
        reached = reached / part
        if base := _ignored_by(reached, reached.is_dir(), rules):
            pattern = re.sub(r"([\\*?\[])", r"\\\1", reached.relative_to(base).as_posix())
            return Exclusion(base / _OUR_FILE, f"!/{pattern}")
    return None


def _ignored_by(path: Path, is_folder: bool, rules: Rules) -> Path | None:
    """The folder whose rules leave it out."""
    for base, spec in reversed(rules):
        name = path.relative_to(base).as_posix()
        verdict = spec.check_file(f"{name}/" if is_folder else name).include
        if verdict is not None:
            return base if verdict else None
    return None


def _is_a_pattern(line: str) -> bool:
    """git passes over a line that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except Exception:  # pathspec's own error, or re's
        return False
    return True
