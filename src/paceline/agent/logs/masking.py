"""Keeps the values of secrets out of everything that is stored."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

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

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        return {k: v if k in _OUR_WORDS else self._value(v) for k, v in message.items()}

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self._texts:
                value = value.replace(secret, _MASK)
        elif isinstance(value, list):
            value = [self._value(item) for item in value]
        elif isinstance(value, dict):
            value = self.message(value)
        return value
