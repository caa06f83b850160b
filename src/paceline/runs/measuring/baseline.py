"""The file beside a job file that holds what the job once measured, for each kind of hardware."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from paceline.job import files, settings
from paceline.job.errors import UsageError
from paceline.job.secrets import mask_for
from paceline.job.spec import Job

FORMAT = 1

# The keys that can change what a run measures. The code is not among them: it is what is checked.
_DEFINING = """command no_python nodes procs framework cold strategy compile env image gpus cpus
    memory setup"""


class Baseline(BaseModel):
    job: dict[str, Any]
    metrics: dict[str, FiniteFloat]

    def changes(self, job: Job, path: Path) -> list[str]:
        now, then = definition(job, path), mask_for(job).message(self.job)
        return sorted(key for key in {*now, *then} if now.get(key) != then.get(key))


class _File(BaseModel):
    hardware: dict[str, Baseline]


def path_for(job_file: Path) -> Path:
    return job_file.with_name(f"{job_file.stem}.baseline.json")


def definition(job: Job, path: Path) -> dict[str, Any]:
    """Less its defaults, so that a key which a later release adds changes nothing."""
    spelled = json.loads(json.dumps(mask_for(job).message(job.to_json())))
    script = job.command[0]
    elsewhere = os.path.isabs(script) and not script.startswith(os.path.abspath(path.parent))
    if os.path.isfile(script) and not elsewhere:  # the same from whichever folder we are in
        spelled["command"][0] = Path(os.path.relpath(script, path.parent)).as_posix()
    defaults = vars(Job(command=()))
    keys = [key for key in _DEFINING.split() if getattr(job, key) != defaults[key]]
    return {key: spelled[key] for key in keys}


def read(path: Path) -> dict[str, Baseline]:
    if not os.path.lexists(path):
        return {}
    remedy = "Restore it, or delete it and use --record."
    try:
        stored = json.loads(settings.read_text(path))
    except (ValueError, RecursionError) as error:
        where = f"{path}:{getattr(error, 'lineno', 1)}"
        raise UsageError(f"not valid JSON. {remedy}", where) from None
    if not isinstance(stored, dict) or type(stored.get("format")) is not int:
        raise UsageError(
            f"this is not a baseline, since it has no key 'format'. {remedy}", str(path)
        )
    if stored["format"] != FORMAT:
        raise UsageError(f"this release reads format {FORMAT}. Upgrade Paceline.", str(path))
    try:
        return _File.model_validate(stored).hardware
    except ValidationError as error:
        first = error.errors()[0]
        where = f"{path}: {'.'.join(map(str, first['loc']))}"
        raise UsageError(f"{first['msg'].lower()}. {remedy}", where) from None


def record(path: Path, hardware: str, baseline: Baseline) -> None:
    entries = sorted({**read(path), hardware: baseline}.items())
    stored = {"format": FORMAT, "hardware": {name: entry.model_dump() for name, entry in entries}}
    try:
        files.write_json(path.resolve(), stored)
    except OSError as error:
        raise UsageError(f"cannot write it: {error.strerror}.", str(path)) from None
