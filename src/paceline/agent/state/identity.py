"""Makes the identity of a training from what it was given, and from where the script stands."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import itertools
import math
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

from .. import stacks
from ..formats.origin import Identity
from ..system import digests
from .interface import Description

_SAMPLE, _ITEMS = 32, 200
_CLOCK = 1e9
_MOMENT = re.compile(r"[0-9]{8,}([-_T][0-9]{6})?|([0-9]{2,4}[-_:]){2}[0-9]{2}")
"""In a name."""
_MOST_MODULES = 500
_PLAIN = (bool, int, float, str, type(None))


def of(description: Description, frames: Sequence[FrameType]) -> Identity:
    """`frames`: the script's own, around the call."""
    weights = [x if math.isfinite(x) else 0.0 for x in description.weights]
    loops, site = of_the_call(frames)
    return Identity(
        shapes=digests.of_value(sorted(description.shapes.items())),
        weights=digests.of_value(weights),
        weight_sample=[float(f"{x:.6g}") for x in weights[:: len(weights) // _SAMPLE + 1]],
        data=digests.of_value(description.data),
        seed=digests.of_value(description.seed),
        settings=digests.of_value(description.settings),
        folder=digests.of_value(description.folder),
        loops=loops,
        site=site,
    )


def of_the_call(frames: Sequence[FrameType]) -> tuple[str, str]:
    """`loops` and `site`, as in `Identity`."""
    loops = digests.of_value([x for frame in frames for x in _loop_variables(frame)])
    return loops, digests.of_value([(frame.f_code.co_name, frame.f_lineno) for frame in frames])


def of_all(by_rank: Sequence[Identity]) -> Identity:
    """Rank 0's, since DDP gives its weights to all. But each rank may have data of its own."""
    data = [identity.data for identity in by_rank]
    if len(set(data)) == 1:
        return by_rank[0]
    return by_rank[0]._replace(data=f"{len(data)}:{digests.of_value(data)}")


def is_the_scripts(file: str) -> bool:
    # The script may import another copy of Paceline than the one that was sent with the job.
    ours = getattr(sys.modules.get("paceline"), "__path__", ())
    return stacks.is_the_users(file) and not any(file.startswith(x + os.sep) for x in ours)


def script_frames() -> list[FrameType]:
    """The innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        is_main = frame.f_globals.get("__name__") == "__main__"  # which may be installed
        if is_main or is_the_scripts(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return [frame for frame in frames if not frame.f_code.co_filename.endswith("/agent/boot.py")]


def script_modules() -> dict[str, ModuleType]:
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if name == "__main__" or (
            isinstance(file, str) and file[:1] == "/" and is_the_scripts(file)
        ):
            found[name] = module
    found.pop("__mp_main__", None)
    return dict(sorted(found.items(), key=lambda x: (x[0] != "__main__", x[0]))[:_MOST_MODULES])


def of_code() -> str:
    """Of the script and of its own modules."""
    checksums = []
    for module in script_modules().values():
        with contextlib.suppress(OSError, KeyError), open(vars(module)["__file__"], "rb") as file:
            checksums.append(zlib.crc32(file.read()))
    return digests.of_value(checksums)


def _loop_variables(frame: FrameType) -> Iterator[object]:
    """They tell one fold or trial from another, even if the script skips those that are done."""
    instructions = [x for x in dis.get_instructions(frame.f_code) if x.opname != "EXTENDED_ARG"]
    variables = {**frame.f_globals, **frame.f_locals}
    for at, loop in enumerate(instructions):
        if loop.opname != "FOR_ITER" or not loop.offset < frame.f_lasti < loop.argval:
            continue
        for store in instructions[at + 1 :]:
            if not store.opname.startswith(("STORE_", "UNPACK_")):
                break
            if store.opname.startswith("STORE_"):
                # From Python 3.13 on, one instruction may store two names, or store and load.
                names = store.argval if isinstance(store.argval, tuple) else [store.argval]
                for name in names[: store.opname.count("STORE_")]:
                    yield _plain(variables.get(name), depth=5)
                if "LOAD_" in store.opname:
                    break


def _plain(value: Any, depth: int) -> object:
    """What tells it from the loop's other values, and is the same in every attempt."""
    kind = type(value)
    if isinstance(value, (str, os.PathLike, enum.Enum)):
        return _MOMENT.sub("", str(value))
    if isinstance(value, _PLAIN):
        return None if isinstance(value, float) and value > _CLOCK else value
    if isinstance(value, (type, FunctionType)):
        return value.__qualname__
    if kind.__module__ == "numpy" and hasattr(value, "flat"):
        return value.size, str(value.flat[:_SAMPLE].tolist())
    if not depth or hasattr(kind, "forward"):
        return kind.__name__
    with contextlib.suppress(Exception):  # a config may refuse to give a value that it lacks
        if isinstance(value, functools.partial):
            value = value.func, value.args, value.keywords
        elif not isinstance(value, (list, tuple, Mapping)):
            public = getattr(value, "__dict__", {}).items()
            value = {"": kind.__name__, **{name: x for name, x in public if name[0] != "_"}}
        items = value.items() if isinstance(value, Mapping) else value
        return [_plain(x, depth - 1) for x in itertools.islice(items, _ITEMS)]
    return kind.__name__
