"""What the shell is offered."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from click import Context, Parameter, get_current_context

from paceline.job.errors import UsageError
from paceline.job.options import OPTIONS

SHELLS = ("bash", "zsh", "fish")

_RUNS = 20


def completion_script(shell: str) -> str:
    from click.shell_completion import get_completion_class

    writer = get_completion_class(shell)
    assert writer
    root = get_current_context().find_root().command
    return writer(root, {}, "paceline", "_PACELINE_COMPLETE").source()


def _starting(start: str, words: list[str]) -> list[str]:
    """One that the shell would need quoted, or could expand, is left out."""
    safe = (word for word in dict.fromkeys(words) if re.fullmatch(r"\w[\w.-]*", word))
    return [word for word in safe if word.startswith(start)]


def complete_files(context: Context, parameter: Parameter, start: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(start, type="file")]


def complete_runs(context: Context, parameter: Parameter, start: str) -> list[str]:
    from paceline.runs import store

    with contextlib.suppress(UsageError):
        return _starting(start, [x for run in store.all_runs()[:_RUNS] for x in (run.id, run.name)])
    return []


def complete_value(context: Context, parameter: Parameter, start: str) -> list[Any]:
    kind = OPTIONS[str(parameter.name)].kind
    if kind.is_path:
        return complete_files(context, parameter, start)
    if parameter.name == "on":
        return _starting(start, _places())
    if parameter.name == "option":
        return _starting(start, _settings(context.params.get("on") or "local"))
    return _starting(start, list(kind.words))


def _settings(place: str) -> list[str]:
    from paceline.backends.known_settings import SETTINGS

    backend = _targets().get(place, place)
    return [key.removesuffix("NAME") for key in SETTINGS.get(backend, ())]


def _places() -> list[str]:
    from paceline import backends

    return [*backends.NAMES, *_targets()]


def _targets() -> dict[str, str]:
    """The back end of each."""
    from paceline.job import targets

    found: dict[str, str] = {}
    with contextlib.suppress(UsageError):
        for path in targets.files():
            found |= {name: str(target["on"].value) for name, target in targets.read(path).items()}
    return found
