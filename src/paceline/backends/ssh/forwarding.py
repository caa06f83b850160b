"""The variables that the `deepspeed` launcher takes along to the hosts of a hostfile."""

from __future__ import annotations

import os
from pathlib import Path

from paceline.job import settings, values
from paceline.job.errors import given_at

_PREFIXES = ("MLFLOW", "MV2", "NCCL", "PYTHON", "UCX")


def as_deepspeed_does() -> dict[str, str]:
    """They often hold keys, so they travel as secrets do."""
    found = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
    found["PYTHONPATH"] = os.pathsep.join(filter(None, [".", found.get("PYTHONPATH")]))
    name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
    for path in (Path.home() / name, Path(name)):
        if os.path.isfile(path):
            found |= _read(path)
    return found


def _read(path: Path) -> dict[str, str]:
    found = {}
    for number, line in enumerate(settings.read_text(path).split("\n"), 1):
        name, equals, value = (part.strip() for part in line.partition("="))
        if not (name or equals) or name.startswith("#"):
            continue
        with given_at(f"{path}:{number}"):
            if not equals:
                raise ValueError("this line has no value. Write NAME=VALUE.")
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            found[values.variable_name(name)] = values.text(value[1:-1] if is_quoted else value)
    return found
