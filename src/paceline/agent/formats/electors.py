"""The nodes that may take over from the coordinator, and what they tell each other."""

from enum import Enum
from typing import NamedTuple, Optional


class Address(NamedTuple):
    host: str
    port: int


class Elector(NamedTuple):
    id: str
    name: str
    node_rank: Optional[int]
    address: Address


class View(NamedTuple):
    """One list of electors. The first coordinates, and the others follow in this order."""

    number: int
    electors: list[Elector]


class Views(NamedTuple):
    """The last view that was agreed on, and those that have been proposed since."""

    agreed: int = 0
    views: list[View] = []  # noqa: RUF012


class Role(Enum):
    LEADS = "leads"
    FOLLOWS = "follows"
    """It has a coordinator, or is still bound to one that it has lost."""
    SEEKS = "seeks"


class Standing(NamedTuple):
    """What a node answers when another asks who coordinates."""

    id: str
    port: int
    role: Role
    agreed: int = 0
    has_quorum: bool = False
    leader: Optional[Address] = None
