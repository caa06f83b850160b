"""Looks for a text in requests and files, also inside archives and base64."""

import base64
import contextlib
import gzip
import io
import json
import os
import re
import zipfile
import zlib
from pathlib import Path

from paceline.agent.formats.agent_config import AgentConfig
from paceline.job.bundle import Bundle

PRIVATE = "private.json"
"""The one place for secrets: a file of this name, or this entry of a Kubernetes Secret."""


def places_of(text, thing, place=""):
    """A `Path` stands for all that is stored below it. Case is ignored, since names lose it."""
    if isinstance(thing, Path):
        for folder, _, names in os.walk(thing):
            yield from places_of(text, [folder, names], folder)
            for path in (Path(folder, name) for name in names if name != PRIVATE):
                with contextlib.suppress(FileNotFoundError):
                    yield from places_of(text, path.is_file() and path.read_bytes(), str(path))
    elif isinstance(thing, AgentConfig):
        yield from places_of(text, json.dumps(thing.to_json()), place)
    elif isinstance(thing, Bundle):
        yield from places_of(text, {entry.name: entry.read() for entry in thing.entries}, place)
    elif isinstance(thing, dict):
        for key in (key for key in thing if os.path.basename(str(key)) != PRIVATE):
            yield from places_of(text, [key, thing[key]], f"{place}/{key}")
    elif isinstance(thing, list | tuple):
        for item in thing:
            yield from places_of(text, item, place)
    elif isinstance(thing, str | bytes):
        data = os.fsencode(thing)
        if text.lower().encode() in data.lower():
            yield place
        yield from places_of(text, _unpacked(data), place)


def _unpacked(data):
    if data.startswith(b"PK") and zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    for decompress in (gzip.decompress, zlib.decompress):
        with contextlib.suppress(OSError, EOFError, zlib.error):
            return decompress(data) or None
    runs = re.findall(rb"[A-Za-z0-9+/]{24,}", data)
    return [base64.b64decode(run[: len(run) // 4 * 4]) for run in runs]


def joined_code(manifests):
    """The archive that Kubernetes' Secrets hold in parts."""
    parts = (part for x in manifests for part in x.get("data", {}).values())
    return b"".join(map(base64.b64decode, parts))
