"""A small file for each training, beside its snapshots: its origin, and its checkpoints."""

from __future__ import annotations

import contextlib
import json
import os
import re

from ...formats import codec
from ...formats.origin import NotedCheckpoint, Origin, TrainingRecord
from ...formats.snapshot_header import NewerFormatError
from . import files

_NAME = re.compile(r"([0-9a-f]+)-checkpoints\.json")
_parse = codec.parser(TrainingRecord)


def path(folder: str, training: str) -> str:
    return os.path.join(folder, f"{training}-checkpoints.json")


def read_all(folder: str) -> dict[str, TrainingRecord]:
    """By training. One that is damaged is left out."""
    found = {}
    with contextlib.suppress(OSError):
        for name in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
            if record := read(folder, name[1]):
                found[name[1]] = record
    return found


def read(folder: str, training: str) -> TrainingRecord | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with open(path(folder, training), encoding="utf-8") as file:
            fields = json.load(file)
        if fields["format"] > TrainingRecord._field_defaults["format"]:
            raise NewerFormatError
        if fields["format"] == 1:
            noted = [NotedCheckpoint(x["step"], x["path"]) for x in fields["checkpoints"]]
            # It does not say whether its training has finished, so only a restart continues it.
            return TrainingRecord(Origin(training, int(training), is_finished=True), noted)
        record: TrainingRecord = _parse(fields)
        return record
    return None


def write(folder: str, record: TrainingRecord) -> None:
    """A full disk must not end the training. The folder's parent must exist."""
    whole = path(folder, record.origin.training)
    partial = f"{whole}.{os.urandom(4).hex()}.partial"  # several nodes may write it at once
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        with open(partial, "wb") as file:
            file.write(codec.encode(record))
        os.replace(partial, whole)
    except OSError:
        files.discard(partial)
