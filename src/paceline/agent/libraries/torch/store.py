"""Keeps rank 0's store up until every rank has ended, as torchrun's agent does its own.

Other ranks may need it late: a new group meets through it, and so does NCCL's first collective.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from typing import Any, Callable

_USUAL_LAG = 1.0  # between the ends of ranks that finish together
# These talk to the other ranks once more, after the last exit handler.
_NEED_THEIR_SOCKETS = ("mpi4py.MPI", "horovod", "jax")


class StoreKeeper:
    def __init__(self) -> None:
        self.store: object = None
        """Its server runs for as long as anything holds it."""
        self._port = os.environ.get("MASTER_PORT")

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
