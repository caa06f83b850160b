"""The variants that `--vary` describes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from paceline import backends
from paceline.job import secrets, settings
from paceline.job.errors import UsageError, quote
from paceline.job.load import load
from paceline.job.settings import Setting, Settings
from paceline.runs.measuring.trials import Subject

MOST_VARIANTS = 64

_WHERE = "--vary"
_NO_VARIANTS = ("check", "detach", "show_ranks")

Choice = dict[str, str]


def choices(varied: Sequence[str]) -> list[Choice]:
    axes: dict[str, list[str]] = {}
    for text in varied:
        key, _, listed = text.partition("=")
        key, values = key.strip(), [value.strip() for value in listed.split(",")]
        if not key.strip("-") or len(values) < 2 or not all(values):
            problem = f"got {quote(text)}. Give a key and two values or more, as in lr=0.1,0.01."
            raise UsageError(problem, _WHERE)
        if _identity(key) in map(_identity, axes):
            raise UsageError(f"{quote(key)} is varied twice. List its values once.", _WHERE)
        axes[key] = values
    if not axes:
        raise UsageError("there is nothing to compare. Add --vary KEY=A,B.")
    if (count := math.prod(map(len, axes.values()))) > MOST_VARIANTS:
        problem = (
            f"that makes {count} variants, and the limit is {MOST_VARIANTS}. Vary fewer values."
        )
        raise UsageError(problem, _WHERE)
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def label(choice: Choice) -> str:
    return " ".join(f"{key}={value}" for key, value in choice.items())


def subject(flags: Settings, file: Path | None, choice: Choice) -> Subject:
    flags, arguments = dict(flags), {}
    for key, value in choice.items():
        prefix, dot, inner = key.partition(".")
        name, where = _option(prefix), f"{_WHERE} {key}"
        if name in ("env", "option") and dot:
            value = f"{inner}={value}"
        if name is None or (dot and name not in ("env", "option")):
            arguments[key] = value
        elif name in ("env", "option", "mount", "secret"):
            given = flags[name].value if name in flags else ()
            assert isinstance(given, tuple)
            flags[name] = Setting((*given, value), where)
        elif name in _NO_VARIANTS:
            raise UsageError(
                "this option of Paceline's changes no measurement. To vary the script's own "
                f"flag, write --{key}.",
                where,
            )
        else:
            flags[name] = Setting(value, where)
    job, found = load(flags, file, backends.NAMES)
    secrets.refuse_in(choice, job.secret_values, _WHERE)  # it names the variant's runs
    named = replace(job, name=f"{job.title} {label(choice)}"[:200])
    return with_arguments(Subject(named, settings.origins(found)), arguments)


def _option(key: str) -> str | None:
    return None if key.startswith("-") else settings.field_of(key)


def _identity(key: str) -> str:
    return _option(key) or f"--{key.lstrip('-')}"


def with_arguments(subject: Subject, arguments: dict[str, str]) -> Subject:
    words = list(subject.job.command)
    for key, value in arguments.items():
        words = _with(words, key if key.startswith("-") else f"--{key}", value)
    return subject._replace(job=replace(subject.job, command=tuple(words)))


def _with(words: list[str], flag: str, value: str) -> list[str]:
    """Wherever the command has the flag already, else at the end of its flags."""
    # Apart from its flag, a value with a dash would pass for another flag.
    valued = [f"{flag}={value}"] if value.startswith("-") else [flag, value]
    new = {"with": [flag], "without": []}.get(value, valued)
    end = words.index("--") if "--" in words else len(words)
    places = [at for at in range(end) if words[at].partition("=")[0] == flag]
    result = list(words)
    for at in reversed(places):
        follows = words[at] == flag and at + 1 < end and not words[at + 1].startswith("--")
        result[at : at + 1 + (follows and new is valued)] = new
    return result if places else [*words[:end], *new, *words[end:]]
