"""Lists the user's own modules, so that nodes can compare their copies."""

from __future__ import annotations

import contextlib
import os
import sys

from .. import stacks
from ..formats.worker_messages import OwnFiles
from ..imports.module_origin import namespace
from ..system.digests import OWN_LINE

_MOST = 200


def _is_written_on_each_node(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return OWN_LINE.encode() in file.read()
    return False


def loaded() -> OwnFiles:
    paths = {}
    for name, module in list(sys.modules.items()):
        path = namespace(module).get("__file__")
        if isinstance(path, str) and path.endswith(".py") and stacks.is_the_users(path):
            is_the_script = name in ("__main__", "__mp_main__")
            if is_the_script and _is_written_on_each_node(path):
                continue
            paths[os.path.basename(path) if is_the_script else f"the module {name}"] = path
    return OwnFiles(dict(list(paths.items())[:_MOST]))
