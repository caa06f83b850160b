"""What describes one rank's part of a snapshot, in memory and in a file alike.

A part is a header, an index that holds all but the tensors, and the tensors' bytes.
"""

import json
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple, Optional

from . import codec
from .origin import Origin, Witness

FORMAT = 2
SIZE = 4096

_PREFIX = struct.Struct("<II")  # the length and the CRC-32 of the JSON that follows


class NewerFormatError(Exception):
    """The part was written by a later release."""


class SnapshotId(NamedTuple):
    """Which of a training's snapshots a part belongs to. The newer one sorts last."""

    step: int
    writer: str
    """Drawn anew in each attempt, so that two attempts' parts of one step are never mixed."""


@codec.stored_as("snapshot")
class SnapshotHeader(NamedTuple):
    origin: Origin
    step: int
    writer: str
    previous_step: int
    """Of the snapshot before it."""
    interval: int
    """The steps between snapshots at the time."""
    rank: int
    world_size: int
    share: int
    shares: int
    """The ranks of a node divide replicated state into this many. 0 for sharded state."""
    layout: int
    """A checksum of the shapes and of sampled values. Shares fit only where it is the same."""
    index_size: int
    data_size: int
    checkpoint: int = 0
    """The number of `Checkpoint`'s newest folder at the time."""
    is_trusted: bool = False
    """Every rank is known to have reached this step, so it is sound without their parts."""
    is_everywhere: bool = False
    """Every rank has finished its part."""
    checksum: int = 0
    """In a file: the CRC-32 of the index and the data."""
    witness: Optional[Witness] = None
    """None until the next step has ended."""
    is_last_finite: bool = False
    """The weights were not finite after it, so it is kept even if the run succeeds."""
    is_rescued: bool = False
    """Survivors took it after a failure, so the next step never ended."""
    is_proven: bool = False
    """An earlier resume of this code has passed the proof of a whole step."""
    format: int = FORMAT

    @property
    def id(self) -> SnapshotId:
        return SnapshotId(self.step, self.writer)

    @property
    def training(self) -> str:
        return self.origin.training


_parse = codec.parser(SnapshotHeader)


def encode(header: SnapshotHeader) -> bytes:
    text = codec.encode(header)
    assert _PREFIX.size + len(text) <= SIZE
    return _PREFIX.pack(len(text), zlib.crc32(text)) + text


def decode(data: bytes) -> Optional[SnapshotHeader]:
    """None if it is empty or damaged."""
    length, checksum = _PREFIX.unpack_from(data.ljust(_PREFIX.size, b"\0"))
    text = data[_PREFIX.size : _PREFIX.size + length]
    if not text or zlib.crc32(text) != checksum:
        return None
    fields = json.loads(text)
    if fields["format"] > FORMAT:
        raise NewerFormatError
    if "series" in fields:  # format 1 knows a training only by the count of its call
        call = fields.pop("series")
        return SnapshotHeader(Origin(str(call), call, world_size=fields["world_size"]), **fields)
    header: SnapshotHeader = _parse(fields)
    return header


def is_whole(headers: Iterable[SnapshotHeader]) -> bool:
    """Whether these parts of one snapshot hold all of the model and the optimiser."""
    found = list(headers)
    for header in found:
        if header.shares:
            alike = (x for x in found if (x.shares, x.layout) == (header.shares, header.layout))
            if len({x.share for x in alike}) == header.shares:
                return True
    sharded = {header.rank for header in found if not header.shares}
    return bool(sharded) and len(sharded) == found[0].world_size
