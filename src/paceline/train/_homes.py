"""Which folder is a `Checkpoint`'s own. A default folder belongs to one training.

The first is `checkpoints`. Another training in the same place gets `checkpoints-2`, and so on.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from paceline.train import _checksums
from paceline.train._folder import Folder

_FIRST = "checkpoints"


class Contents(NamedTuple):
    """Of a folder's newest checkpoint."""

    steps: int | None = None
    """None if it has none."""
    owner: dict[str, Any] = {}  # noqa: RUF012
    """Empty for a checkpoint that does not say."""


def default_folders() -> list[Path]:
    """Those that exist, and the first in any case."""
    parent = Path(os.environ.get("PACELINE_OUTPUT_DIR", "")).absolute()
    names = (re.fullmatch(f"{_FIRST}-([0-9]+)", x.name) for x in parent.glob(f"{_FIRST}-*"))
    return [
        parent / _FIRST,
        *(parent / x[0] for x in sorted(filter(None, names), key=lambda x: int(x[1]))),
    ]


def read(path: Path) -> Contents:
    folder = Folder(path, keep=1)
    serials = folder.serials() if path.is_dir() else []
    for serial in reversed(serials):
        try:
            facts = _checksums.read_facts(folder.whole(serial))
        except _checksums.DamagedError:
            continue
        return Contents(facts["steps"], facts.get("origin") or {})
    return Contents(0 if serials else None)


def owner(identity: Any) -> dict[str, Any]:
    """What tells two trainings apart with no runner, which alone knows of attempts and runs."""
    return {
        "script": os.path.basename(sys.argv[0]),
        "shapes": identity.shapes,
        "loops": identity.loops,
    }


def find(
    homes: dict[Path, Contents], wanted: dict[str, Any], taken: Collection[Path]
) -> Path | None:
    for number, (path, contents) in enumerate(homes.items()):
        is_alike = wanted.items() <= contents.owner.items() or not (contents.owner or number)
        if path not in taken and contents.steps is not None and is_alike:
            return path
    return None


def unused(homes: dict[Path, Contents], taken: Collection[Path]) -> Path:
    first = path = next(iter(homes))
    number = 1
    while path in taken or homes.get(path, Contents()).steps is not None:
        number += 1
        path = first.with_name(f"{_FIRST}-{number}")
    return path


def set_aside(path: Path, name: str) -> Path:
    """For `--fresh`."""
    folder = Folder(path, keep=1)
    return folder.set_aside(folder.serials(), name)
