"""Where a job runs. Private."""

from __future__ import annotations

import importlib
from pathlib import Path

from paceline.backends.base import Backend

_BUILT_IN = {"local": "paceline.backends.local:Local"}

NAMES = tuple(_BUILT_IN)


def open_backend(name: str, folder: Path) -> Backend:
    """The back end of the run that is kept in `folder`."""
    module, _, attribute = _BUILT_IN[name].partition(":")
    backend: Backend = getattr(importlib.import_module(module), attribute)(folder)
    return backend
