"""Reads revisions, and changes the job's copy of the code to match one."""

from __future__ import annotations

import contextlib
import json
import os

from ..formats import revision
from ..formats.revision import Revision
from . import digests
from .code_folder import CodeFolder, LeftAlone


def read(path: str) -> Revision:
    """That of the submission, if there is no other."""
    with contextlib.suppress(OSError, ValueError):
        os.listdir(os.path.dirname(path))  # or NFS may still say that there is no such file
        with open(path, "rb") as file:
            return revision.parse(json.load(file))
    return Revision()


def apply(new: Revision, folder: CodeFolder) -> LeftAlone:
    """Raises OSError."""
    files = {file.name: (file.mode, file.contents) for file in new.files}
    wanted = {name: digests.of_file(*file) for name, file in files.items()}
    return folder.update(wanted, new.removed, files.__getitem__)
