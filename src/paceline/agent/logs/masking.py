"""Keeps the values of secrets out of everything that is stored."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from ..formats.protocol import NodeBroken, NodeNews, Snapshots
from ..formats.reports import RankSnapshot, Report

_SHORTEST = 4  # masking "1" would wreck the output and hide nothing
_MASK = "***"
# These must survive a secret that happens to be one of them.
_OUR_WORDS = ("type", "kind", "state", "level", "key", "what", "data")


class SecretMask:
    def __init__(self, values: Iterable[str]) -> None:
        lines = {line for value in values for line in value.splitlines() if len(line) >= _SHORTEST}
        self._texts = sorted(lines, key=len, reverse=True)
        self._bytes = [os.fsencode(text) for text in self._texts]

    def data(self, data: bytes) -> bytes:
        for secret in self._bytes:
            data = data.replace(secret, _MASK.encode())
        return data

    def undecided(self, data: bytes) -> int:
        """How many of the last bytes may be the start of a secret."""
        return max(
            (
                length
                for secret in self._bytes
                for length in range(1, min(len(secret), len(data) + 1))
                if data.endswith(secret[:length])
            ),
            default=0,
        )

    def text(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, _MASK)
        return text

    def news(self, news: NodeNews) -> NodeNews:
        """Only what other nodes will show. A command for them to run must arrive as it is."""
        if isinstance(news, (Report, NodeBroken)):
            message, traceback = self.text(news.message), self.text(news.traceback)
            return news._replace(message=message, traceback=traceback)
        if isinstance(news, Snapshots):
            return news._replace(ranks=list(map(self._snapshot, news.ranks)))
        return news

    def _snapshot(self, snapshot: RankSnapshot) -> RankSnapshot:
        stack, place = self.text(snapshot.position.stack), self.text(snapshot.position.place)
        return snapshot._replace(position=snapshot.position._replace(stack=stack, place=place))

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        return {k: v if k in _OUR_WORDS else self._value(v) for k, v in message.items()}

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            value = self.text(value)
        elif isinstance(value, list):
            value = [self._value(item) for item in value]
        elif isinstance(value, dict):
            value = self.message(value)
        return value
