"""The figures in the `all_results.json` that a Hugging Face `Trainer` script leaves."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
from collections.abc import Iterator, Sequence

_NAME = "all_results.json"
_SIZE_LIMIT = 1 << 20
_MOST_VALUES = 100
_MOST_FOLDERS = 1000
_CLOCK_TICK = 0.01  # a file's time is coarser than ours


def read(command: Sequence[str], output_dir: str, since: float) -> dict[str, float]:
    """Of the file written after `since`. Where several were, some are other jobs', so none is."""
    for paths in _origins(command, output_dir):
        fresh = [path for path in paths if _modified(path) >= since - _CLOCK_TICK]
        if fresh:
            return _less_the_stale(fresh[0], since) if len(fresh) == 1 else {}
    return {}


def _less_the_stale(path: str, since: float) -> dict[str, float]:
    """`Trainer` merges into the file that it finds. Each split's own file tells what is new."""
    old, new = set[str](), set[str]()
    for part in glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*_results.json")):
        if os.path.basename(part) != _NAME:
            (new if _modified(part) >= since - _CLOCK_TICK else old).update(_numbers(part))
    stale = old - new
    return {name: value for name, value in _numbers(path).items() if name not in stale}


def _origins(command: Sequence[str], output_dir: str) -> Iterator[list[str]]:
    for word, following in zip(command, [*command[1:], ""]):
        flag, equals, value = word.partition("=")
        if flag in ("--output_dir", "--output-dir"):
            yield [os.path.join(value if equals else following, _NAME)]
            return
    for folder in (output_dir, "."):
        yield [os.path.join(folder, _NAME)]
        inner = itertools.islice(glob.iglob(os.path.join(glob.escape(folder), "*")), _MOST_FOLDERS)
        yield [os.path.join(path, _NAME) for path in inner]


def _modified(path: str) -> float:
    with contextlib.suppress(OSError):
        return os.path.getmtime(path) if os.path.isfile(path) else 0.0
    return 0.0


def _numbers(path: str) -> dict[str, float]:
    try:
        with open(path, "rb") as file:
            found = dict(json.loads(file.read(_SIZE_LIMIT)))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
    numbers = (
        (str(name), x) for name, x in found.items() if type(x) in (int, float) and abs(x) < 2**53
    )
    return {name: float(value) for name, value in itertools.islice(numbers, _MOST_VALUES)}
