"""What the shell is offered."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from click import Context, Parameter, get_current_context

from paceline.job.errors import UsageError

SHELLS = ("bash", "zsh", "fish")

_RUNS = 20
_PATHS = ("file", "python", "output_dir", "resume_from", "code", "mount")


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
    from paceline.agent.emit import STRATEGIES
    from paceline.agent.frameworks.catalogue import NAMES as FRAMEWORKS

    if parameter.name in _PATHS:
        return complete_files(context, parameter, start)
    if parameter.name == "on":
        return _starting(start, _places())
    offers = {"framework": ["auto", *FRAMEWORKS], "strategy": [*STRATEGIES], "procs": ["auto"]}
    return _starting(start, offers.get(parameter.name or "", []))


def _places() -> list[str]:
    from paceline import backends
    from paceline.job import targets

    places = list(backends.NAMES)
    with contextlib.suppress(UsageError):
        places += [name for path in targets.files() for name in targets.read(path)]
    return places
