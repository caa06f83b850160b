"""Targets: a back end with its settings, named in `paceline.toml` or the user's config."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

import platformdirs

from paceline.job import settings
from paceline.job.errors import UsageError, quote, suggest
from paceline.job.settings import Setting, Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
FILE_NAME = "paceline.toml"


def files() -> list[Path]:
    """The user's config, then the nearest project file; a later one wins."""
    folder = Path.cwd()
    candidates = (parent / FILE_NAME for parent in (folder, *folder.parents))
    project = next(filter(os.path.isfile, candidates), None)
    user = platformdirs.user_config_path("paceline") / FILE_NAME
    return [path for path in (user, project) if path and os.path.isfile(path)]


def read(path: Path) -> dict[str, Settings]:
    """Each target's settings. Its back end stands under `on`."""
    text = settings.read_text(path)
    try:
        document = tomllib.loads(text, parse_float=str)  # so that 3.10 stays 3.10
    except (ValueError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        problem = "nested too deeply" if isinstance(error, RecursionError) else error
        place = f"{path}:{line[1]}" if line else str(path)
        raise UsageError(f"not valid TOML: {problem}. Correct it.", place) from None

    def where(*keys: str) -> str:
        """tomllib keeps no positions, so look for each key after the one before."""
        position = 0
        for key in keys:
            pattern = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-]){re.escape(key)}["']?\s*[=.\]]""")
            found = pattern.search(text, position)
            position = found.start() if found else position
        return f"{path}:{text.count(chr(10), 0, position) + 1}"

    if document.pop("version", FORMAT) != FORMAT:
        raise UsageError(
            f"this release reads version {FORMAT}. Upgrade Paceline.", where("version")
        )
    tables = document.pop("targets", {})
    for key in document:
        hint = suggest(key, ["targets", "version"], "keys")
        raise UsageError(f"unknown key {quote(key)}. {hint}", where(key))
    if not isinstance(tables, dict):
        raise UsageError("write each target as [targets.NAME].", where("targets"))
    targets: dict[str, Settings] = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise UsageError("write each target as [targets.NAME].", where(name))
        target = targets[name] = Settings()
        for key, value in table.items():
            settings.add(target, "on" if key == "backend" else key, value, where(name, key))
        if "on" not in target:
            problem = f'target {quote(name)} names no back end. Add backend = "local".'
            raise UsageError(problem, where(name))
        target["on"] = Setting(target["on"].value, where(name, "backend"))
    return targets
