"""Finds out whether a run's folder holds anything that the job has saved."""

import os
import re
from collections.abc import Container, Mapping

from .code_folder import CodeFolder

_BOOKKEEPING = re.compile(r"__pycache__|\.paceline.*|[0-9a-f]+-checkpoints\.json")


def one_of(run: str, submitted: Mapping[str, str]) -> str:
    """The path of such a file, or nothing. `submitted`: see `CodeFolder`."""
    run = os.path.realpath(run)
    found, code = one_below(f"{run}/outputs"), f"{run}/code"
    if found or os.path.islink(code) or not os.path.isdir(code):  # a link leads to another run's
        return found
    return one_below(code, CodeFolder(run, submitted, 0).untouched())


def one_below(folder: str, sent: Container[str] = ()) -> str:
    for below, folders, files in os.walk(folder):
        folders[:] = sorted(filter(_may_be_a_result, folders))
        for name in sorted(filter(_may_be_a_result, files)):
            if (path := os.path.join(below, name)) not in sent:
                return path
    return ""


def _may_be_a_result(name: str) -> bool:
    return not _BOOKKEEPING.fullmatch(name)
