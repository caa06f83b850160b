"""What the script has changed around itself, as far as an import could notice."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from typing import Any, Callable, Optional

Changes = dict[str, Optional[str]]

CWD, ARGV, STDOUT, STDERR, HOOK = "cwd", "argv", "stdout", "stderr", "hook"
CPUS = "cpus"
PATCHED = "patched:"
AT_THE_TOP = "at the top of the script"

_WORDS = {
    CWD: "changes its folder",
    ARGV: "changes sys.argv",
    STDOUT: "replaces sys.stdout",
    STDERR: "replaces sys.stderr",
    CPUS: "chooses its CPUs",
    HOOK: "installs an import hook",
}


def _words(disturbance: str) -> str:
    return _WORDS.get(disturbance) or f"changes {disturbance[len(PATCHED) :]}"


def explain(disturbance: str) -> str:
    return f"is imported after the script {_words(disturbance)}"


def before(disturbance: str) -> str:
    """Where the import would have to stand."""
    return f"before the script {_words(disturbance)}"


def before_setting(variable: str) -> str:
    return f"before the script sets {variable}, if it can do without that value"


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Variables:
    """Follows writes to the process's environment, also those that bypass `os.environ`."""

    def __init__(self, ignored: Collection[str], on_write: Callable[[str, str | None], None]):
        self.changes: Changes = {}
        """Those that now differ from what the process began with."""
        self._inherited = dict(os.environ)
        self._ignored = ignored
        self._on_write = on_write
        self._real = put, unset = os.putenv, os.unsetenv

        def putenv(name: Any, value: Any, /) -> None:
            put(name, value)
            self._note(os.fsdecode(name), os.fsdecode(value))

        def unsetenv(name: Any, /) -> None:
            unset(name)
            self._note(os.fsdecode(name), None)

        os.putenv, os.unsetenv = putenv, unsetenv

    def undo(self) -> None:
        os.putenv, os.unsetenv = self._real
        for name in self.changes:
            os.unsetenv(name)
            set_variable(name, self._inherited.get(name))

    def _note(self, name: str, value: str | None) -> None:
        if name in self._ignored:
            return
        if value == self._inherited.get(name):
            self.changes.pop(name, None)
        else:
            self.changes[name] = value
        self._on_write(name, value)


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


class ProcessState:
    def __init__(self) -> None:
        self._began = self._now()

    def disturbed(self) -> set[str]:
        return {name for name, value in self._now().items() if value != self._began[name]}

    @staticmethod
    def _now() -> dict[str, object]:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        streams = {STDOUT: sys.stdout, STDERR: sys.stderr}
        return {CWD: _cwd(), ARGV: list(sys.argv), CPUS: cpus, **streams}
