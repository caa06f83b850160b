"""Keeps a job's secrets out of the requests and the records that are made of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pydantic import ValidationError

from paceline.agent.formats.agent_config import WITH_PLACEHOLDERS
from paceline.agent.logs.masking import SecretMask
from paceline.job.errors import UsageError
from paceline.job.settings import Setting, Settings
from paceline.job.spec import Job


def mask_for(job: Job) -> SecretMask:
    return SecretMask(os.environ.get(name, "") for name in job.secret)


def refuse_in(value: object, names: Iterable[str], where: str) -> None:
    """For what becomes part of a path, a name or a request. `names` are those of the secrets."""
    if name := _found_in(value, names):
        problem = f"this holds the value of the secret {name}, which others could then read."
        remedy = "Take it out, and let the script read it from its variable."
        raise UsageError(problem, where, remedy)


def check_settings(layers: Iterable[Settings], names: Sequence[str]) -> None:
    """A value is refused in every option of the job, unless a placeholder can stand for it."""
    for option, setting in (item for layer in layers for item in layer.items()):
        for name in names:
            if _found_in(setting.value, [name]) and not _is_safe(option, setting, name):
                refuse_in(setting.value, [name], setting.where or "the command")


def _is_safe(option: str, setting: Setting, name: str) -> bool:
    if setting.is_stored or option not in WITH_PLACEHOLDERS:
        return setting.is_stored
    try:
        read = getattr(Job.model_validate({"command": ["-"], option: setting.value}), option)
    except ValidationError:
        return False
    if isinstance(read, dict) and _found_in(list(read), [name]):
        return False
    return bool(_found_in(read, [name]))  # unless it has been split into words


def _found_in(value: object, names: Iterable[str]) -> str | None:
    for name in names:
        mask = SecretMask([os.environ.get(name, "")])
        if any(mask.text(text) != text for text in _texts(value)):
            return name
    return None


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts(item)
