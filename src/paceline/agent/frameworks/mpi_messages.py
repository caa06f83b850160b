"""What an agent and the proxies that mpirun starts say to each other."""

from typing import Callable, NamedTuple, Union

from ..formats import codec


class RankStarted(NamedTuple):
    env: dict[str, str]


class ShellWanted(NamedTuple):
    words: list[str]
    """What mpirun would have given to ssh."""


class Exit(NamedTuple):
    """The agent's answer, once the proxy may end with 0."""


ProxyCall = Union[RankStarted, ShellWanted]

parse_call: Callable[[object], ProxyCall] = codec.parser(ProxyCall)
