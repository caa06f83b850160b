"""The job: one validated, immutable description of what to run."""

from __future__ import annotations

import os
import re
from typing import Any

from paceline.job.errors import quote
from paceline.job.options import Options

_RESTARTS_FOR_AUTO = 100
_INTERPRETER = re.compile(r"python(3(\.\d+)?)?")


class Job(Options):
    """Its `command` is `SCRIPT ARGS...` or `-m MODULE ARGS...`; with `no_python`, a program's."""

    @property
    def title(self) -> str:
        """The name, or else the script's."""
        if self.name:
            return self.name
        if self.command[0] == "-m":
            return self.command[1]
        return os.path.basename(self.command[0]).removesuffix(".py")

    @property
    def platform_restarts(self) -> int:
        """For a platform that wants a number."""
        return _RESTARTS_FOR_AUTO if self.max_restarts == "auto" else self.max_restarts

    @property
    def secret_values(self) -> dict[str, str]:
        """By name, of the secrets that are set."""
        known = {**os.environ, **self.env}
        return {name: known[name] for name in self.secret if name in known}

    def to_json(self) -> dict[str, Any]:
        spelled = {
            "nodes": str(self.nodes),
            "gpus": self.gpus and str(self.gpus),
            "memory": self.memory and f"{self.memory}M",
            "code": self.code or "none",
            "mount": list(map(str, self.mount)),
            "check": None,  # no part of what runs
        }
        return {name: value for name, value in (vars(self) | spelled).items() if value is not None}


def without_interpreter(command: tuple[str, ...]) -> tuple[str | None, tuple[str, ...]]:
    """Split off a leading `python -u`. The first result is the interpreter, if it is a path."""
    python = None
    if _INTERPRETER.fullmatch(os.path.basename(command[0])):
        python = command[0] if command[0] not in ("python", "python3") else None
        command = command[2:] if command[1:2] == ("-u",) else command[1:]
    if not command or command == ("-m",):
        raise ValueError("there is no script or module. Name one, as in: train.py --lr 0.1")
    if command[0].startswith("-") and command[0] != "-m":
        raise ValueError(
            f"{quote(command[0])} is not a script. Paceline takes only -u and -m of Python's own "
            "flags. For another, set its variable with --env, such as PYTHONOPTIMIZE or "
            "PYTHONWARNINGS."
        )
    return python, command
