"""What describes one rank's part of a snapshot, in memory and in a file alike.

A part is a header, an index that holds all but the tensors, and the tensors' bytes.
"""

import json
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple, Optional

FORMAT = 1
SIZE = 4096

_PREFIX = struct.Struct("<II")  # the length and the CRC-32 of the JSON that follows


class NewerFormatError(Exception):
    """The part was written by a later release."""


class Identity(NamedTuple):
    """Which snapshot a part belongs to. The newer one sorts last."""

    step: int
    writer: str
    """Drawn anew in each attempt, so that two attempts' parts of one step are never mixed."""


class Header(NamedTuple):
    series: int
    """Which `train()`, `fit()` or `Checkpoint` of the script, counted from 0."""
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
    """A checksum of the shapes. Shares fit together only where it is the same."""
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

    @property
    def identity(self) -> Identity:
        return Identity(self.step, self.writer)


def encode(header: Header) -> bytes:
    text = json.dumps({"format": FORMAT, **header._asdict()}).encode()
    return _PREFIX.pack(len(text), zlib.crc32(text)) + text


def decode(data: bytes) -> Optional[Header]:
    """None if it is empty or damaged."""
    length, checksum = _PREFIX.unpack_from(data.ljust(_PREFIX.size, b"\0"))
    text = data[_PREFIX.size : _PREFIX.size + length]
    if not text or zlib.crc32(text) != checksum:
        return None
    fields = json.loads(text)
    if fields.pop("format") > FORMAT:
        raise NewerFormatError
    return Header(**fields)


def is_whole(headers: Iterable[Header]) -> bool:
    """Whether these parts of one snapshot hold all of the model and the optimiser."""
    found = list(headers)
    for header in found:
        if header.shares:
            alike = (x for x in found if (x.shares, x.layout) == (header.shares, header.layout))
            if len({x.share for x in alike}) == header.shares:
                return True
    sharded = {header.rank for header in found if not header.shares}
    return bool(sharded) and len(sharded) == found[0].world_size
