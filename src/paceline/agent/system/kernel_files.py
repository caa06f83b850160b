"""Reads the files of /proc and /sys. One that cannot be read counts as empty."""

import contextlib
from collections.abc import Iterator


def read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip()
    return ""


def fields(path: str) -> Iterator[tuple[str, str]]:
    """Of a file whose lines are `name: value` or `name value`."""
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        for line in file:
            name, _, value = line.partition(":" if ":" in line else " ")
            yield name.strip(), value.strip()


def field(path: str, name: str) -> str:
    return next((value for key, value in fields(path) if key == name), "")
