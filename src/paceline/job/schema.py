"""The JSON Schema of job files. It guides an editor; `load` has the last word."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paceline.agent.emit import STRATEGIES
from paceline.agent.frameworks.catalogue import NAMES as FRAMEWORKS
from paceline.job import jobfile, settings
from paceline.job.spec import Job

Schema = dict[str, Any]

_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_SWITCH = {"enum": [True, False, "true", "false", "yes", "no", "on", "off", None]}
_LIST = {"type": ["string", "number", "array", "null"], "items": _SCALAR}
_VARIABLES = {
    **_LIST,
    "type": ["object", "array", "string", "null"],
    "additionalProperties": _SCALAR,
}
_NESTED = {**_VARIABLES, "additionalProperties": True}


def _number_or(pattern: str, kind: str = "integer", least: int = 0) -> Schema:
    return {"type": [kind, "string", "null"], "minimum": least, "pattern": f"^({pattern})$"}


_TIME = r"[\d.]+|([\d.]+ ?(ms|[dhms]) ?)+|(\d+-)?\d+:[0-5]\d:[0-5]\d"
_DURATION = _number_or(_TIME, "number")
_SHAPES: dict[str, Schema] = {
    **dict.fromkeys(("no_python", "cold", "resume", "fresh", "compile", "detach"), _SWITCH),
    **dict.fromkeys(("grace", "time", "node_timeout", "join_timeout", "save_every"), _DURATION),
    **dict.fromkeys(("secret", "mount", "show_ranks", "resume_args"), _LIST),
    "command": {"type": ["string", "array"], "items": _SCALAR, "minItems": 1},
    "nodes": _number_or(r"\d+(:\d+)?", least=1),
    "procs": _number_or(r"\d+|auto", least=1),
    "max_restarts": _number_or(r"\d+|auto"),
    "restart_delay": _number_or(f"{_TIME}|auto", "number"),
    "hang_timeout": _number_or(f"{_TIME}|off|auto", "number"),
    **dict.fromkeys(("start_timeout", "hold"), _number_or(f"{_TIME}|off", "number")),
    "framework": {"enum": ["auto", *FRAMEWORKS, None]},
    "strategy": {"enum": [*STRATEGIES, None]},
    "gpus": _number_or(r"([\w./-]+:)?\d+"),
    "cpus": _number_or(r"[\d.]+", "number"),
    "memory": {"type": ["string", "null"], "pattern": r"^[\d.]+ ?[MGTmgt]i?[Bb]?$"},
    "env": _VARIABLES,
    "option": _NESTED,
    "check": _NESTED,
}
_DESCRIPTIONS = {
    "command": (
        "The script and its arguments, as a list or as one string that is split as a shell would "
        "split it."
    ),
    "check": (
        "The limits for paceline check. Give a factor or off for quality, throughput, run_time "
        "or one metric."
    ),
}


def job_schema(
    descriptions: Mapping[str, str | None], backends: Mapping[str, Mapping[str, str]]
) -> Schema:
    """`backends` has the description of each setting of each back end."""
    properties: Schema = {
        "version": {
            "enum": [jobfile.FORMAT, str(jobfile.FORMAT)],
            "description": "The version of the file's format. It is 1, and may be left out.",
        }
    }
    for name in Job.model_fields:
        description = _DESCRIPTIONS.get(name) or descriptions[name]
        properties[name] = {"description": description, **_SHAPES.get(name, _SCALAR)}
    # Only offers: a target or another package's back end may have any other name.
    properties["on"]["examples"] = list(backends)
    properties["option"]["properties"] = _backend_settings(backends)
    for spelling in (*Job.model_fields, *settings.ALIASES):
        reference = {"$ref": f"#/properties/{settings.field_of(spelling)}"}
        for key in (spelling, spelling.replace("_", "-")):
            properties.setdefault(key, reference)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Paceline job file",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
    }


def _backend_settings(backends: Mapping[str, Mapping[str, str]]) -> Schema:
    lines: dict[str, list[str]] = {}
    for backend, known in backends.items():
        for key, description in known.items():
            lines.setdefault(key.removesuffix(".NAME"), []).append(f"{backend}: {description}")
    return {key: {"description": "\n".join(texts)} for key, texts in lines.items()}
