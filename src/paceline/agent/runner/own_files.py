"""Lists the user's own modules, so that nodes can compare their copies."""

from __future__ import annotations

import os
import sys

from .. import stacks
from ..formats.worker_messages import OwnFiles
from ..imports.module_origin import namespace

_MOST = 200


def loaded() -> OwnFiles:
    paths = {}
    for name, module in list(sys.modules.items()):
        path = namespace(module).get("__file__")
        if isinstance(path, str) and path.endswith(".py") and stacks.is_the_users(path):
            is_the_script = name in ("__main__", "__mp_main__")
            paths[os.path.basename(path) if is_the_script else f"the module {name}"] = path
    return OwnFiles(dict(list(paths.items())[:_MOST]))
