"""`-o patch=FILE`: the user's changes to the main object."""

from __future__ import annotations

from typing import Any, NamedTuple

from paceline.backends import patching
from paceline.backends.kubernetes.kinds import JobKind, Manifest
from paceline.job.errors import UsageError

_REMEDY = "Start with 'spec:', and 'template:' below it."
_MARKS = ("labels", "annotations")
_FIXED = {"name", "namespace"}
_NEEDED = {"labels", "containers", "volumes"}
_LEFT_TO_THE_RUNTIME = {"dnsPolicy", "hostIPC", "hostNetwork", "priorityClassName", "schedulerName"}


class ManifestPatch(NamedTuple):
    pod: Manifest
    """Its `spec.template`, which goes to the pods of any kind."""
    rest: Manifest


def read(file: str | None, kind: JobKind) -> ManifestPatch:
    if file is None:
        return ManifestPatch({}, {})
    patch = patching.read(file, _REMEDY)
    try:
        pod = patch.get("spec", {}).pop("template", {})
        for container in pod.get("spec", {}).get("containers", []):
            if container.get("name", "paceline") == "paceline":
                container["name"] = kind.container
        fixed = sorted(patch.get("metadata", {}).keys() & _FIXED)
        parts = (pod, patch.get("spec", {}), pod.get("spec", {}), pod.get("metadata", {}))
        fixed += [key for part in parts for key in _NEEDED & part.keys() if not part[key]]
        marks = [x.get("metadata", {}) for x in (patch, pod)]
        if not all(isinstance(x.get(key) or {}, dict) for x in marks for key in _MARKS):
            raise TypeError
    except (TypeError, AttributeError):
        raise UsageError("a patch must be a part of a manifest.", file, remedy=_REMEDY) from None
    if fixed:
        raise UsageError(
            f"a patch cannot set or empty the {fixed[0]}.", file, remedy="Leave that key out."
        )
    foreign = sorted(pod.get("spec", {}).keys() & _LEFT_TO_THE_RUNTIME)
    if foreign and kind.name == "TrainJob":
        remedy = "Choose an -o runtime that sets it, or use -o kind=pytorchjob."
        raise UsageError(f"a TrainJob cannot set its pods' {foreign[0]}.", file, remedy=remedy)
    return ManifestPatch(
        pod, {key: patch[key] for key in patch if key not in ("kind", "apiVersion")}
    )


def merged(base: Any, patch: Any) -> Any:
    return patching.merged(base, patch, ("mountPath", "name"))  # one volume may be mounted twice
