"""The front ends' log files: torchrun's tree, and DeepSpeed's file for each rank."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import string
from collections.abc import Mapping
from typing import Callable, NamedTuple

from ..formats.agent_config import TorchrunOptions

Sink = Callable[[bytes], None]

STREAM_BITS = {"stdout": 1, "stderr": 2}


class Sinks(NamedTuple):
    stdout: Sink | None = None
    stderr: Sink | None = None


def selects(setting: Mapping[str, int], local_rank: int, stream: str) -> bool:
    """`setting` is `--tee` or `--redirects`: the streams for each local rank, or for `*`."""
    return bool(setting.get(str(local_rank), setting.get("*", 0)) & STREAM_BITS[stream])


def is_shown(extras: TorchrunOptions, local_rank: int) -> bool:
    return not extras["shown"] or local_rank in extras["shown"]


def prefix(extras: TorchrunOptions, rank: int, local_rank: int) -> bytes:
    text = string.Template(extras["prefix"]).safe_substitute(
        role_name=extras["role"], rank=rank, local_rank=local_rank, hostname=socket.gethostname()
    )
    return os.fsencode(text)


def _append(path: str, data: bytes) -> None:
    with contextlib.suppress(OSError), open(path, "ab") as file:
        file.write(data)


def one_file(path: str) -> Sinks:
    """For both streams, and all attempts."""
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    _append(path, b"")
    write = functools.partial(_append, path)
    return Sinks(write, write)


class LogTree:
    def __init__(self, extras: TorchrunOptions, base: str, attempt: int) -> None:
        self._extras = extras
        self._folder = os.path.join(base, f"attempt_{attempt}")
        with contextlib.suppress(OSError):  # private, as torchrun's is
            os.makedirs(base, mode=0o700, exist_ok=True)

    def error_file(self, local_rank: int) -> str:
        folder = os.path.join(self._folder, str(local_rank))
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, "error.json")

    def sinks(self, rank: int, local_rank: int) -> Sinks:
        return Sinks(*(self._sink(rank, local_rank, stream) for stream in STREAM_BITS))

    def _sink(self, rank: int, local_rank: int, stream: str) -> Sink | None:
        extras = self._extras
        teed = selects(extras["tee"], local_rank, stream)
        if not (teed or selects(extras["redirects"], local_rank, stream)):
            return None
        path = os.path.join(self._folder, str(local_rank), f"{stream}.log")
        filtered = os.path.join(self._folder, f"filtered_{stream}.log")
        shown = teed and is_shown(extras, local_rank)
        wanted = [os.fsencode(text) for text in extras["filters"][stream] if shown]
        label, unfinished = prefix(extras, rank, local_rank), b""
        _append(path, b"")

        def write(data: bytes) -> None:
            nonlocal unfinished
            _append(path, data)
            if wanted:
                *lines, unfinished = (unfinished[-(1 << 20) :] + data).split(b"\n")
                matches = (line for line in lines if any(text in line for text in wanted))
                _append(filtered, b"".join(label + line + b"\n" for line in matches))

        return write
