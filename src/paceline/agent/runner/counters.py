"""Reads the script's own variables that say how far it is."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence

from .. import stacks
from ..formats.worker_messages import Reached

_COUNTER = re.compile(
    r"(global_|cur_|current_|train_)?(step|epoch|iter|iteration)(_num|_idx)?|batch_idx"
)


def read(frames: Sequence[stacks.LiveFrame]) -> Reached:
    numbers: dict[str, int] = {}
    for frame, _ in frames:
        if stacks.is_the_users(frame.f_code.co_filename):
            for name, value in stacks.variables(frame).items():
                if type(value) is int and abs(value) < 2**53:
                    numbers[str(name)] = value
    counters = {name: value for name, value in numbers.items() if _COUNTER.fullmatch(name)}
    return Reached(None, counters, f"{zlib.crc32(ascii(numbers).encode()):08x}" if numbers else "")
