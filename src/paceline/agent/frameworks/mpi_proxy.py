"""What mpirun runs in place of ssh, and in place of each rank: `boot.py mpi SOCKET ROLE...`."""

import os
import socket
import sys
from typing import Callable, NamedTuple, Union

from ..formats.codec import encode, parser

PMI_FD = "PMI_FD"


class RankStarted(NamedTuple):
    env: dict[str, str]


class ShellWanted(NamedTuple):
    words: list[str]
    """What mpirun would have given to ssh."""


class Exit(NamedTuple):
    """The agent's answer, once the proxy may end with 0."""


ProxyCall = Union[RankStarted, ShellWanted]
parse_call: Callable[[object], ProxyCall] = parser(ProxyCall)


def main(arguments: list[str]) -> None:
    """Hand our arguments, variables and line to mpirun over, and exit as the agent says."""
    os.chdir(os.path.dirname(arguments[0]))  # a socket's path may be about 100 bytes long
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(os.path.basename(arguments[0]))
        fds = [int(os.environ[PMI_FD])] if PMI_FD in os.environ else []
        socket.send_fds(agent, [b"."], fds)
        for fd in fds:
            os.close(fd)
        is_rank = arguments[1] == "rank"
        agent.sendall(
            encode(RankStarted(dict(os.environ)) if is_rank else ShellWanted(arguments[2:]))
        )
        sys.exit(0 if agent.recv(1) else 1)
