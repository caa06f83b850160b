"""`-o patch=FILE`: the user's changes to the main object."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from paceline.backends.kubernetes.kinds import Kind, Manifest
from paceline.job import jobfile, settings
from paceline.job.errors import UsageError

_FIXED = {"name", "namespace"}
_NEEDED = {"labels", "containers", "volumes"}


class Patch(NamedTuple):
    pod: Manifest
    """Its `spec.template`, which goes to the pods of any kind."""
    rest: Manifest


def read(file: str | None, kind: Kind) -> Patch:
    if file is None:
        return Patch({}, {})
    path = Path(os.path.expanduser(file))
    text = settings.read_text(path)
    jobfile.check_limits(path, text)
    try:
        patch = json.loads(json.dumps(YAML(typ="safe", pure=True).load(text), default=str))
        pod = patch.get("spec", {}).pop("template", {})
        for container in pod.get("spec", {}).get("containers", []):
            if container.get("name", "paceline") == "paceline":
                container["name"] = kind.container
        fixed = sorted(patch.get("metadata", {}).keys() & _FIXED)
        parts = (pod, patch.get("spec", {}), pod.get("spec", {}), pod.get("metadata", {}))
        fixed += [key for part in parts for key in _NEEDED & part.keys() if not part[key]]
    except (YAMLError, ValueError, TypeError, AttributeError):
        problem = "a patch is a part of a manifest."
        raise UsageError(
            problem, file, remedy="Start with 'spec:', and 'template:' below it."
        ) from None
    if fixed:
        raise UsageError(
            f"a patch cannot set or empty the {fixed[0]}.", file, remedy="Leave that key out."
        )
    return Patch(pod, {key: patch[key] for key in patch if key not in ("kind", "apiVersion")})


def merged(base: Any, patch: Any) -> Any:
    """Mappings are merged, and null removes a key. So are lists of named items; others replace."""
    if isinstance(base, dict) and isinstance(patch, dict):
        both = {key: merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in {**base, **both}.items() if value is not None}
    if _are_named(base) and _are_named(patch):
        found = list(base)
        for item in patch:
            same = [at for at, other in enumerate(found) if _key(other) == _key(item)]
            if same:
                found[same[0]] = merged(found[same[0]], item)
            else:
                found.append(item)
        return found
    return patch


def _are_named(items: object) -> bool:
    return isinstance(items, list) and all(isinstance(x, dict) and "name" in x for x in items)


def _key(item: Manifest) -> object:
    return item.get("mountPath", item["name"])  # one volume may be mounted twice
