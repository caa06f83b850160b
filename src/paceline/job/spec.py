"""The job: one validated, immutable description of what to run."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, PlainValidator

from paceline.agent.emit import STRATEGIES
from paceline.agent.formats.agent_config import SAVE_EVERY, UNLIMITED
from paceline.agent.frameworks.catalogue import NAMES as FRAMEWORKS
from paceline.job import limits, resources, values
from paceline.job.errors import quote
from paceline.job.resources import Gpus, Mount
from paceline.job.values import NodeRange

_MOST_PROCS = 1024
_RESTARTS_FOR_AUTO = 100
_INTERPRETER = re.compile(r"python(3(\.\d+)?)?")


def _procs(value: object) -> int | Literal["auto"]:
    return "auto" if _is_auto(value) else values.count(value, 1, _MOST_PROCS, ", or auto")


def _positive_duration(value: object) -> float:
    if seconds := values.duration(value):
        return seconds
    raise ValueError("the time must be above zero. Leave the option out for its default.")


def _timeout_or_off(value: object) -> float | None:
    return None if values.text(value).lower() == "off" else _positive_duration(value)


def _is_auto(value: object) -> bool:
    return values.text(value).strip().lower() == "auto"


def _max_restarts(value: object) -> int | Literal["auto"]:
    return "auto" if _is_auto(value) else values.count(value, 0, UNLIMITED, ", or auto")


def _restart_delay(value: object) -> float | Literal["auto"]:
    return "auto" if _is_auto(value) else values.duration(value)


def _hang_timeout(value: object) -> float | Literal["auto"] | None:
    return "auto" if _is_auto(value) else _timeout_or_off(value)


def _name(value: object) -> str:
    name = values.filled(value)
    if len(name) > 200:
        raise ValueError(f"{quote(name)} is longer than 200 characters. Shorten it.")
    return name


def _image(value: object) -> str:
    name = values.filled(value)
    if name.startswith("-") or not name.isprintable() or (" " in name and not os.path.exists(name)):
        raise ValueError(f"{quote(name)} is not the name of an image. Write REGISTRY/NAME:TAG.")
    return name


def _command(value: object) -> tuple[str, ...]:
    words = values.words(value)
    if not words or not words[0]:
        raise ValueError("there is no script. Name one, as in: train.py --lr 0.1")
    return words


Text = Annotated[str, PlainValidator(values.filled)]
Switch = Annotated[bool, PlainValidator(values.switch)]
Duration = Annotated[float, PlainValidator(values.duration)]
Limit = Annotated[float | None, PlainValidator(_positive_duration)]
OptionalText = Annotated[str | None, PlainValidator(values.filled)]


class Job(BaseModel):
    """The fields are the job file's keys. Durations are in seconds."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    command: Annotated[tuple[str, ...], PlainValidator(_command)]
    """`SCRIPT ARGS...` or `-m MODULE ARGS...`; with `no_python`, a program and its arguments."""
    no_python: Switch = False
    nodes: Annotated[NodeRange, PlainValidator(values.node_range)] = NodeRange(1, 1)
    procs: Annotated[int | Literal["auto"], PlainValidator(_procs)] = "auto"
    framework: Annotated[str, PlainValidator(values.one_of(("auto", *FRAMEWORKS), "framework"))] = (
        "auto"
    )
    max_restarts: Annotated[int | Literal["auto"], PlainValidator(_max_restarts)] = 0
    restart_delay: Annotated[float | Literal["auto"], PlainValidator(_restart_delay)] = "auto"
    grace: Duration = 30.0
    time: Limit = None
    hang_timeout: Annotated[float | Literal["auto"] | None, PlainValidator(_hang_timeout)] = None
    start_timeout: Annotated[float | None, PlainValidator(_timeout_or_off)] = None
    node_timeout: Annotated[float, PlainValidator(_positive_duration)] = 20.0
    join_timeout: Annotated[float, PlainValidator(_positive_duration)] = 900.0
    hold: Annotated[float | None, PlainValidator(_timeout_or_off)] = None
    cold: Switch = False
    resume: Switch = False
    fresh: Switch = False
    save_every: Annotated[float, PlainValidator(_positive_duration)] = SAVE_EVERY
    resume_from: OptionalText = None
    resume_args: Annotated[tuple[str, ...] | None, PlainValidator(values.words)] = None
    strategy: Annotated[str | None, PlainValidator(values.one_of(STRATEGIES, "strategy"))] = None
    compile: Switch = False
    env: Annotated[dict[str, str], PlainValidator(values.variables)] = {}
    secret: Annotated[tuple[str, ...], PlainValidator(values.secret_names)] = ()
    on: Text = "local"
    option: Annotated[dict[str, str], PlainValidator(resources.options)] = {}
    image: Annotated[str | None, PlainValidator(_image)] = None
    gpus: Annotated[Gpus | None, PlainValidator(resources.gpus)] = None
    cpus: Annotated[float | None, PlainValidator(resources.cpus)] = None
    memory: Annotated[int | None, PlainValidator(resources.memory)] = None
    """In MiB."""
    code: Annotated[str | None, PlainValidator(resources.code)] = "."
    mount: Annotated[tuple[Mount, ...], PlainValidator(resources.mounts)] = ()
    python: OptionalText = None
    setup: OptionalText = None
    health_check: OptionalText = None
    output_dir: OptionalText = None
    show_ranks: Annotated[tuple[int, ...] | None, PlainValidator(values.ranks)] = None
    name: Annotated[str | None, PlainValidator(_name)] = None
    detach: Switch = False
    check: Annotated[limits.Limits, PlainValidator(limits.read)] = limits.Limits({})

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
        return {name: value for name, value in (dict(self) | spelled).items() if value is not None}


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
