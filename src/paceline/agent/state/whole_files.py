"""Tells a checkpoint that was written to its end from one that was cut off."""

from __future__ import annotations

import json
import os
import re
import zipfile

_TEMPORARY = re.compile(r"^tmp[-_.]|[._](tmp|temp|part|partial|incomplete)$")
_NO_SPACE = re.compile(r"\S")
_LARGEST_JSON = 100 << 20


def is_whole(path: str) -> bool:
    """A format that does not record its own end passes, unless the file is empty."""
    if _TEMPORARY.search(os.path.basename(path)):
        return False
    try:
        if not os.path.isdir(path):
            return os.path.getsize(path) > 0 and _reaches_its_end(path)
        files = [os.path.join(path, name) for name in files_in(path)]
        return bool(files) and all(map(_may_be_in_a_whole_folder, files))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def files_in(folder: str) -> list[str]:
    """Relative to it."""
    return [
        os.path.relpath(os.path.join(below, name), folder)
        for below, _, names in os.walk(folder)
        for name in names
    ]


def _may_be_in_a_whole_folder(path: str) -> bool:
    """Some libraries mark a folder as done with an empty file."""
    if path.endswith((".pt", ".pth", ".bin", ".ckpt", ".distcp")) and not os.path.getsize(path):
        return False
    return _reaches_its_end(path)


def _reaches_its_end(path: str) -> bool:
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = file.read(8)
        if start.startswith(b"PK\x03\x04"):  # torch.save, Keras and numpy's savez
            return zipfile.is_zipfile(file)
        if path.endswith(".safetensors"):
            length = min(int.from_bytes(start, "little"), _LARGEST_JSON)
            tensors = json.loads(file.read(length))
            ends = [x["data_offsets"][1] for name, x in tensors.items() if name != "__metadata__"]
            return bool(8 + length + max(ends, default=0) <= size)
        if path.endswith(".json") and size < _LARGEST_JSON:
            _parse_json((start + file.read()).decode("utf-8-sig"))
    return True


def _parse_json(text: str) -> None:
    """A log of many records is often called `.json` too."""
    decoder, end = json.JSONDecoder(), 0
    while found := _NO_SPACE.search(text, end):
        end = decoder.raw_decode(text, found.start())[1]
    if not end:
        raise ValueError("it is empty")
