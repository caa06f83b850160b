"""Membership to variables, a file for each framework."""

from __future__ import annotations

from typing import NamedTuple


class Membership(NamedTuple):
    """One node's place in one attempt."""

    attempt: int
    restarts: int
    node_rank: int
    nodes: int
    first_rank: int
    world_size: int
    address: str
    """Of the first node."""
    port: int
