"""The messages that the coordinator's decisions have made, until the transport takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..formats import protocol
from ..formats.codec import Message


class Send(NamedTuple):
    to: str | None
    """A member's id; None for every member."""
    message: Message


class Outbox:
    def __init__(self, key: str) -> None:
        """`key`: unlike that of any other coordinator of the job."""
        self._key = key
        self._sends: list[Send] = []
        self._serial = 0

    def take(self) -> list[Send]:
        sends, self._sends = self._sends, []
        return sends

    def send(self, to: str | None, message: Message) -> None:
        self._sends.append(Send(to, message))

    def announce(self, type: str, **fields: Any) -> None:
        """Every node logs the event. Readers know the copies by their key."""
        self._serial += 1
        event = {"type": type, "key": f"{self._key}.{self._serial}", **fields}
        self.send(None, protocol.Announcement(event))

    def note(self, text: str, awaited: str = "") -> None:
        self.announce("note", level="info", text=text, awaited=awaited)
