"""Tells a damaged checkpoint from a sound one."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paceline.agent.state import whole_files

FACTS = "paceline.json"
FORMAT = 1

_NUMBERS = ("format", "world_size", "steps", "epoch", "samples")
_CHUNK = 4 << 20


class DamagedError(Exception):
    """Its text names the file."""


def of_files(paths: Iterable[Path]) -> dict[str, int]:
    checksums = {}
    for path in paths:
        checksums[path.name] = 0
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                checksums[path.name] = zlib.crc32(chunk, checksums[path.name])
    return checksums


def write_facts(folder: Path, facts: dict[str, Any], checksums: dict[str, int]) -> None:
    checksums = {**checksums, FACTS: _of_facts(facts)}
    (folder / FACTS).write_text(
        json.dumps({**facts, "checksums": checksums, "checksum": _of_all(facts)})
    )


def read_facts(folder: Path) -> dict[str, Any]:
    path = folder / FACTS
    try:
        facts = json.loads(path.read_text())
        if facts["format"] > FORMAT:
            raise RuntimeError(f"{folder} was written by a later release. Upgrade Paceline")
        checksum = _of_facts(facts)
        is_sound = "checksums" not in facts or facts["checksums"][FACTS] == checksum
        is_sound = is_sound and facts.get("checksum") in (None, _of_all(facts))
    except (OSError, ValueError, LookupError, TypeError):
        is_sound = False
    if not is_sound:
        raise DamagedError(path)
    return dict(facts)


def check_lightly(folder: Path, facts: dict[str, Any]) -> None:
    """Only a file that is missing or cut off shows."""
    for name in facts.get("checksums", ()):
        if not (folder / name).exists():
            raise DamagedError(folder / name)
    _verify_without_checksums(folder, facts)


def verify(folder: Path, facts: dict[str, Any], rank: int, world_size: int) -> None:
    """Each rank reads a share of the files."""
    expected = facts.get("checksums")
    if expected is None:
        _verify_without_checksums(folder, facts)
        return
    for name in sorted(expected.keys() - {FACTS})[rank::world_size]:
        try:
            is_sound = of_files([folder / name])[name] == expected[name]
        except OSError:
            is_sound = False
        if not is_sound:
            raise DamagedError(folder / name)


def _verify_without_checksums(folder: Path, facts: dict[str, Any]) -> None:
    """The first release stored none, so only a file that is missing or cut off shows."""
    names = [".metadata", "others.pt", *(f"random-{n}.pt" for n in range(facts["world_size"]))]
    for path in (*(folder / name for name in names), *folder.glob("*.distcp")):
        is_empty_shard = path.suffix == ".distcp" and not path.stat().st_size
        if not (is_empty_shard or whole_files.is_whole(str(path))):
            raise DamagedError(path)


def _of_all(facts: dict[str, Any]) -> int:
    rest = {name: x for name, x in facts.items() if name not in ("checksums", "checksum")}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def _of_facts(facts: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([facts[name] for name in _NUMBERS]).encode())
