"""Notices nodes that run other code than the first node. Pure."""

from __future__ import annotations

from collections.abc import Mapping


class CodeVersions:
    def __init__(self) -> None:
        self._digests: dict[int, dict[str, str]] = {0: {}}
        """For each node and file, the digest that was heard first."""
        self._has_found_one = False

    def add(self, node: int, digests: Mapping[str, str]) -> tuple[int, str] | None:
        """Return the node and the file, for the first difference."""
        self._digests[node] = {**digests, **self._digests.get(node, {})}
        first = self._digests[0]
        for other in [node] if node else self._digests:
            for file, digest in self._digests[other].items():
                if first.get(file, digest) != digest and not self._has_found_one:
                    self._has_found_one = True
                    return other, file
        return None
