"""What a node and the first node say to each other, a line of JSON at a time."""

from typing import NamedTuple, Optional

from .folder import Stamp

SERVICE = "files"
TIME_TO_LIST = 600.0
"""Each side walks its whole folder before an `Inquiry`, a `Listing` or the first `Wanted`."""


class Inquiry(NamedTuple):
    folder: int
    id: str
    attempt: Optional[int]
    """What has been written since it began is left for later. None: nothing is."""
    source: str = ""
    copies: list[str] = []  # noqa: RUF012
    """Those that the caller has from `source`. They follow it, even if it is the user's by now."""


class Listing(NamedTuple):
    id: str
    files: dict[str, Stamp]
    too_new: list[str]
    problem: str = ""


class Wanted(NamedTuple):
    """Of the folder that was last listed. An empty name ends that folder."""

    name: str


class Header(NamedTuple):
    """Before a file's bytes. After them comes another, which is the same if the file still is."""

    stamp: Optional[Stamp]
    """None if it is gone."""
    mode: int = 0
