"""`-o patch` on CreateJob, checked against the SDK's models, which the SDK itself does not do."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from paceline.backends import patching
from paceline.backends.base import Request
from paceline.job.errors import UsageError, given_at, missing_extra, suggest

_REMEDY = "Write the keys of CreateJobDetails, as in 'freeformTags: {team: vision}'."
_OURS = {
    *("displayName", "projectId", "compartmentId", "enableLogging", "logGroupId"),
    *("entrypoint", "cmd", "replicas", "NODE_COUNT", "JOB_RUN_ENTRYPOINT"),
}
_PLAIN: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "text"),
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "bool": ((bool,), "true or false"),
}

Place = tuple[str, ...]


def applied(body: Request, file: str, is_dry: bool) -> Request:
    patched: Request = patching.merged(body, patching.read(file, _REMEDY), ("name",))
    now = dict(_values(patched))
    for place, value in _values(body):
        if place[-1] in _OURS and now.get(place) != value:
            raise UsageError(f"a patch cannot change {place[-1]}.", file, "Leave that key out.")
    os.environ.setdefault("OCI_PYTHON_SDK_NO_SERVICE_IMPORTS", "true")
    try:
        from oci.data_science import models
    except ImportError:
        if is_dry:
            return patched
        raise missing_extra("oci") from None
    with given_at(file):
        _check(patched, "CreateJobDetails", (), models)
    return patched


def _values(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """At every depth."""
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else items:
        yield (*place, str(key)), item
        yield from _values(item, (*place, str(key)))


def _check(value: Any, kind: str, place: Place, models: Any) -> None:
    """`kind`: as the SDK spells types. Raises ValueError with the remedy."""
    if inner := re.fullmatch(r"list\[(.*)\]", kind):
        _expect(value, (list,), "a list", place)
        for at, item in enumerate(value):
            _check(item, inner[1], (*place, str(at)), models)
    elif inner := re.fullmatch(r"dict\(str, (.*)\)", kind):
        _expect(value, (dict,), "a mapping", place)
        for key, item in value.items():
            _check(item, inner[1], (*place, key), models)
    elif kind in _PLAIN:
        _expect(value, *_PLAIN[kind], place)
    elif hasattr(models, kind):
        _expect(value, (dict,), "a mapping", place)
        _check_a_model(value, getattr(models, kind), place, models)


def _check_a_model(value: Request, base: Any, place: Place, models: Any) -> None:
    try:
        model = (
            getattr(models, base.get_subtype(value)) if hasattr(base, "get_subtype") else base
        )()
    except KeyError as error:
        raise ValueError(f"{'.'.join(place)} lacks {error}, which says its kind. Add it.") from None
    attributes = {key: attribute for attribute, key in model.attribute_map.items()}
    for key, item in value.items():
        name = ".".join((*place, key))
        if key not in attributes:
            raise ValueError(f"this SDK knows no key {name}. {suggest(key, attributes, 'keys')}")
        _check(item, model.swagger_types[attributes[key]], (*place, key), models)
        prefix = f"{attributes[key].upper()}_"
        choices = [getattr(model, x) for x in dir(model) if x.startswith(prefix)]
        if choices and isinstance(item, str) and item not in choices:
            raise ValueError(f"{name} cannot be {item!r}. Give one of: {', '.join(choices)}.")


def _expect(value: object, types: tuple[type, ...], noun: str, place: Place) -> None:
    if type(value) not in types:
        raise ValueError(f"{'.'.join(place)} must be {noun}. Correct it.")
