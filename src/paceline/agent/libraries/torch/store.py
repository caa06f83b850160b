"""Keeps rank 0's store off the network if it can, and up until every rank has ended.

Other ranks may need it late: a new group meets through it, and so does NCCL's first collective.
torchrun's agent keeps its own store up as long.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any, Callable

from ..wrapping import replaced

_USUAL_LAG = 1.0  # between the ends of ranks that finish together
# These talk to the other ranks once more, after the last exit handler.
_NEED_THEIR_SOCKETS = ("mpi4py.MPI", "horovod", "jax")


class StoreKeeper:
    def __init__(self, is_on_one_machine: bool) -> None:
        self.store: object = None
        """Its server runs for as long as anything holds it."""
        self._port = os.environ.get("MASTER_PORT")
        self._is_on_one_machine = is_on_one_machine

    @contextlib.contextmanager
    def kept_private(self, rendezvous: Any, host: str, port: int) -> Iterator[None]:
        """Around the making of the store, which torch would open to anyone on every interface."""
        from ...system import network  # not before torch has loaded what this imports

        def make(real: Any, *args: Any, **kwargs: Any) -> Any:
            takes_a_socket = "master_listen_fd" in (real.__init__.__doc__ or "")
            if takes_a_socket and self._is_on_one_machine and network.is_loopback(host):
                # If the port is taken, torch shares its earlier server, or gives its own error.
                with contextlib.suppress(OSError):
                    kwargs["master_listen_fd"] = network.listen(host, port).detach()
            return real(*args, **kwargs)

        with replaced(rendezvous, "TCPStore", make):
            yield

    @property
    def is_needed(self) -> bool:
        return self.store is not None and sys.modules.keys().isdisjoint(_NEED_THEIR_SOCKETS)

    def serve(self, wait_for_the_others: Callable[[float], bool]) -> None:
        """The argument takes a timeout, or -1 for none, and returns whether they have ended."""
        if not wait_for_the_others(_USUAL_LAG):
            self._hang_up_on_peers()
            wait_for_the_others(-1)

    def _hang_up_on_peers(self) -> None:
        """A rank that waits for us in a collective must get the error that our exit would give."""
        socket: Any = sys.modules["socket"]  # torch has loaded it
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                    continue
                with socket.socket(fileno=os.dup(fd)) as sock:
                    if sock.family not in (socket.AF_INET, socket.AF_INET6):
                        continue
                    if self._port not in (str(sock.getsockname()[1]), str(sock.getpeername()[1])):
                        sock.shutdown(socket.SHUT_RDWR)
