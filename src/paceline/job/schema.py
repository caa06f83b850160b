"""The JSON Schema of job files. It guides an editor; `load` has the last word."""

from __future__ import annotations

from collections.abc import Mapping

from paceline.job import jobfile, settings
from paceline.job.kinds import Schema
from paceline.job.options import OPTIONS


def job_schema(backends: Mapping[str, Mapping[str, str]]) -> Schema:
    """`backends` has the description of each setting of each back end."""
    properties: Schema = {
        "version": {
            "enum": [jobfile.FORMAT, str(jobfile.FORMAT)],
            "description": "The version of the file's format. It is 1, and may be left out.",
        }
    }
    for name, option in OPTIONS.items():
        properties[name] = {"description": option.help, **option.kind.schema}
    # Only offers: a target or another package's back end may have any other name.
    properties["on"]["examples"] = list(backends)
    properties["option"]["properties"] = _backend_settings(backends)
    for spelling in (*OPTIONS, *settings.ALIASES):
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
