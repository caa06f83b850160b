"""The messages that the coordinator's decisions have made, until the transport takes them."""

from __future__ import annotations

from typing import NamedTuple

from ..formats import events, protocol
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

    def announce(self, event: events.JobEvent) -> None:
        """Every node logs the event. Readers know the copies by their key."""
        self._serial += 1
        event.key = f"{self._key}.{self._serial}"
        self.send(None, protocol.Announcement(event))

    def note(self, text: str, awaited: str = "") -> None:
        self.announce(events.Note(level="info", text=text, awaited=awaited))

    def warn(self, text: str) -> None:
        self.announce(events.Note(level="warning", text=text))
