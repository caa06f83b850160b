"""`-o patch=FILE`: the user's changes to the request that creates a job."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from paceline.job import settings, yamltree
from paceline.job.errors import UsageError


def read(file: str, remedy: str) -> dict[str, Any]:
    """YAML or JSON. `remedy` says what a patch looks like on this platform."""
    path = Path(os.path.expanduser(file))
    data = settings.read_bytes(path)
    yamltree.parse(path, data)  # for its limits, before the loader expands an alias
    try:
        patch = json.loads(json.dumps(YAML(typ="safe", pure=True).load(data), default=str))
    except (YAMLError, ValueError, TypeError):
        patch = None
    if not isinstance(patch, dict):
        raise UsageError("a patch must be a mapping, in YAML or JSON.", file, remedy=remedy)
    return patch


def merged(base: Any, patch: Any, names: Sequence[str]) -> Any:
    """Mappings are merged, and null removes a key. So are lists of named items; others replace.

    `names`: the keys that can name an item. The first that it has counts.
    """
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        both = {key: merged(base.get(key), value, names) for key, value in patch.items()}
        return {key: value for key, value in {**base, **both}.items() if value is not None}
    if not (_are_named(base, names) and _are_named(patch, names)):
        return patch
    found = list(base)
    for item in patch:
        same = [at for at, other in enumerate(found) if _name(other, names) == _name(item, names)]
        if same:
            found[same[0]] = merged(found[same[0]], item, names)
        else:
            found.append(item)
    return found


def _are_named(items: object, names: Sequence[str]) -> bool:
    return isinstance(items, list) and all(_name(item, names) is not None for item in items)


def _name(item: object, names: Sequence[str]) -> object:
    return next((item[key] for key in names if isinstance(item, dict) and key in item), None)
