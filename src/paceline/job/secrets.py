"""Keeps a job's secrets out of the requests and the records that are made of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from paceline.agent.formats.agent_config import NOTIFY_VARIABLE
from paceline.agent.logs.masking import SecretMask
from paceline.job.errors import UsageError
from paceline.job.options import OPTIONS, Mark
from paceline.job.settings import Setting, Settings
from paceline.job.spec import Job

_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.IGNORECASE
)
_VALUE = re.compile(r"(?![<\[].*[>\]]$).{8}", re.DOTALL)  # not a switch, nor EOS_TOKEN=<|end|>
_OF_A_TOKENIZER = re.compile(r"(?i:TOKEN)=([a-z]+(_[a-z]+)+|[0-9]+)$")  # PAD_TOKEN=eos_token
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:[^/@\s]+@")


def with_the_undeclared(job: Job) -> Job:
    """A variable that evidently holds a credential is a secret, whichever option has set it."""
    mask = mask_for(job)
    found = [
        name
        for name, value in job.env.items()
        if (_NAME.search(name) and _VALUE.match(value)) or _PASSWORD_IN_URL.search(value)
        if not _OF_A_TOKENIZER.search(f"{name}={value}")
        if mask.text(value) == value  # otherwise a placeholder already stands for it
    ]
    return replace(job, secret=(*job.secret, *found))


def with_the_address(job: Job) -> Job:
    """That of `--notify` travels as a secret, since whoever has it can post to it."""
    if not job.notify:
        return job
    env = {**job.env, NOTIFY_VARIABLE: job.notify}
    return replace(
        job, notify=None, env=env, secret=(*dict.fromkeys((*job.secret, NOTIFY_VARIABLE)),)
    )


def without_notices(job: Job) -> Job:
    """For trials, of which nobody wants to be told."""
    env = {name: value for name, value in job.env.items() if name != NOTIFY_VARIABLE}
    secret = tuple(name for name in job.secret if name != NOTIFY_VARIABLE)
    return replace(job, env=env, secret=secret, on_event=None)


def mask_for(job: Job) -> SecretMask:
    return SecretMask(job.secret_values.values())


def record_of(job: Job) -> dict[str, Any]:
    """A run that continues it takes each secret from its own environment."""
    env = {name: value for name, value in job.env.items() if name not in job.secret}
    return mask_for(job).message({**job.to_json(), "env": env})


def refuse_in(value: object, secrets: Mapping[str, str], where: str) -> None:
    """For what becomes part of a path, a name or a request."""
    for name, secret in secrets.items():
        if _holds(value, secret):
            problem = f"this holds the value of the secret {name}, which others could then read."
            remedy = "Take it out, and let the script read it from its variable."
            raise UsageError(problem, where, remedy)


def check_settings(layers: Iterable[Settings], secrets: Mapping[str, str]) -> None:
    """A value is refused in every option of the job, unless a placeholder can stand for it."""
    for option, setting in (item for layer in layers for item in layer.items()):
        for name, secret in secrets.items():
            if _holds(setting.value, secret) and not _is_safe(option, setting, secret):
                refuse_in(setting.value, {name: secret}, setting.where or "the command")


def _is_safe(option: str, setting: Setting, secret: str) -> bool:
    if Mark.MAY_HOLD_SECRETS not in OPTIONS[option].marks:
        return False
    try:
        read = OPTIONS[option].kind.read(setting.value)
    except ValueError:
        return False
    if isinstance(read, dict) and _holds(list(read), secret):
        return False
    return _holds(read, secret)  # unless it has been split into words


def _holds(value: object, secret: str) -> bool:
    mask = SecretMask([secret])
    return any(mask.text(text) != text for text in _texts(value))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts(item)
