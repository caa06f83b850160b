"""Reads a YAML job file."""

from __future__ import annotations

from pathlib import Path

from paceline.job import settings, yamltree
from paceline.job.errors import UsageError
from paceline.job.settings import Settings

FORMAT = 1


def read(path: Path) -> Settings:
    root = yamltree.parse(path, settings.read_bytes(path))
    if root is None or not isinstance(root.value, dict):
        where = f"{path}:{root.line if root else 1}"
        raise UsageError("a job file must be a mapping. Start with 'command: train.py'.", where)
    found: Settings = {}
    unset = []
    for key, node in root.value.items():
        where = f"{path}:{node.line}"
        if key == "version":
            if node.value != str(FORMAT):
                raise UsageError(f"this release reads version {FORMAT}. Upgrade Paceline.", where)
            continue
        settings.add(found, key, node.plain(), where)
        if node.null:
            unset.append(next(reversed(found)))
    return {name: setting for name, setting in found.items() if name not in unset}
