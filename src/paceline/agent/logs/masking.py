"""Keeps the values of secrets out of everything that is stored."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from ..formats.agent_config import SHORTEST_SECRET, spellings

MASK = "***"
# These must survive a secret that happens to be one of them.
_OUR_WORDS = ("type", "kind", "state", "level", "key", "what", "data", "addresses")


class SecretMask:
    def __init__(self, values: Iterable[str]) -> None:
        forms = {x for value in values for x in spellings(value)[1:] if len(x) >= SHORTEST_SECRET}
        self._texts = sorted(forms, key=len, reverse=True)
        self._bytes = [os.fsencode(text) for text in self._texts]

    def data(self, data: bytes) -> bytes:
        for secret in self._bytes:
            data = data.replace(secret, MASK.encode())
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
            text = text.replace(secret, MASK)
        return text

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        masked = {k: v if k in _OUR_WORDS else self._value(v) for k, v in message.items()}
        if message.get("type") in ("metrics", "recap"):  # their keys are the script's
            masked["values"] = {self.text(name): x for name, x in message["values"].items()}
        return masked

    def file(self, path: str) -> None:
        """One that a worker has written for us."""
        if self._texts:
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                data = self.data(file.read())
                file.seek(0)
                file.write(data)
                file.truncate()

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            value = self.text(value)
        elif isinstance(value, (list, tuple)):
            value = [self._value(item) for item in value]
        elif isinstance(value, dict):
            value = self.message(value)
        return value
