"""What `paceline restart` hands to a live job: the script's arguments, and the files that differ.

A revision holds every change since the submission, so a node needs only the newest.
"""

import base64
import json
import zlib
from typing import Callable, NamedTuple, Optional

from . import codec

FILE_NAME = "revision.json"


@codec.stored_as("file")
class File(NamedTuple):
    name: str
    """Below the folder that holds the code's own."""
    mode: int
    """Also says whether it is a symbolic link, whose contents are its target."""
    packed: str

    @classmethod
    def of(cls, name: str, mode: int, contents: bytes) -> "File":
        return cls(name, mode, base64.b64encode(zlib.compress(contents, 1)).decode())

    @property
    def contents(self) -> bytes:
        return zlib.decompress(base64.b64decode(self.packed))


@codec.stored_as("revision")
class Revision(NamedTuple):
    number: int = 0
    arguments: Optional[list[str]] = None
    """None: those of the submission."""
    files: list[File] = []  # noqa: RUF012
    removed: list[str] = []  # noqa: RUF012
    submitted: dict[str, str] = {}  # noqa: RUF012
    """The digests that those of `names` had when the nodes' code folder was made."""
    submitted_at: float = 0.0
    back_to: Optional[int] = None
    skip: int = 0
    """Both as in `Course`."""
    format: int = 1

    @property
    def names(self) -> list[str]:
        return [*self.removed, *(file.name for file in self.files)]

    def encode(self) -> bytes:
        """With no course unless there is one, since a job of an earlier release knows of none."""
        fields = codec.to_json(self)
        if not (self.back_to or self.skip):
            del fields["back_to"], fields["skip"]
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


parse: Callable[[object], Revision] = codec.parser(Revision)
