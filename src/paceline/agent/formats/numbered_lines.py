"""Numbers a node's log lines, for a platform that merges, repeats, reorders and rewrites them.

NODE:NUMBER text        a line, in printable UTF-8
NODE:NUMBER+ text       a part of a longer one
"""

from __future__ import annotations

import re
from typing import NamedTuple

_LONGEST = 1000  # bytes, each of which may be escaped to four
_UNSAFE = re.compile("[\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ufffd\udc80-\udcff]|\\s$")
_LINE = re.compile(r"(\d{1,6}\.[0-9a-f]{14}):(\d{1,15})(\+?)(?: (.*))?")


class Piece(NamedTuple):
    node: str
    """Its rank, then when its agent started."""
    number: int
    text: str
    """With a newline if it ends its line."""


def _escape(found: re.Match[str]) -> str:
    return "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))


class LineNumberer:
    def __init__(self, node: str) -> None:
        self._node = node
        self._count = 0

    def number_lines(self, lines: bytes) -> bytes:
        numbered = []
        for line in lines.split(b"\n")[:-1]:
            for at in range(0, len(line), _LONGEST):
                text = _UNSAFE.sub(
                    _escape, line[at : at + _LONGEST].decode(errors="surrogateescape")
                )
                more = "+" if at + _LONGEST < len(line) else ""
                numbered.append(f"{self._node}:{self._count}{more} {text}\n")
                self._count += 1
        return "".join(numbered).encode()


def parse(message: str) -> Piece | None:
    found = _LINE.fullmatch(message.rstrip("\r\n"))
    if not found:
        return None
    node, number, more, text = found.groups(default="")
    return Piece(node, int(number), text if more else f"{text}\n")


def unescape(text: str) -> bytes:
    data = text.encode(errors="replace")
    return re.sub(rb"\\x([0-9a-f]{2})", lambda found: bytes([int(found[1], 16)]), data)
