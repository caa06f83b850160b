"""Notices nodes that run different code. Pure."""

from __future__ import annotations

from collections.abc import Mapping


class CodeVersions:
    def __init__(self) -> None:
        self._first: dict[str, tuple[str, str]] = {}
        """For each file, the digest that was heard first, and its node."""
        self._has_warned = False

    def add(self, node: str, digests: Mapping[str, str]) -> str | None:
        """Return a warning, for the first difference."""
        for file, digest in digests.items():
            first_digest, first_node = self._first.setdefault(file, (digest, node))
            if digest != first_digest and not self._has_warned:
                self._has_warned = True
                return (
                    f"the nodes run different code: {file} differs between {first_node} and "
                    f"{node}. Copy the same files to all nodes"
                )
        return None
