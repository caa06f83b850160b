"""What a worker hears from the processes that its script starts with torch's `mp.spawn`."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
from typing import Any, Callable, NamedTuple

from ..decisions.blame import lost_a_peer
from ..system.channel import Channel

HINT = "the script starts its own ranks with mp.spawn, so run it with --procs 1"


class ChildFailure(NamedTuple):
    process: int
    """As `mp.spawn` numbers them."""
    message: str
    traceback: str
    origin: str


class SpawnedProcesses:
    """`spawn_entry` is the other end."""

    def __init__(self, tell: Callable[..., None]) -> None:
        self.advances = 0
        """How often one of them has shown progress."""
        self.needs_hint = False
        """They are ranks, and so each of this node's several workers starts a whole job."""
        self._tell = tell
        self._has_siblings = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
        self._inbox: Channel | None = None
        self._failures: dict[int, ChildFailure] = {}
        self._lock = _thread.allocate_lock()

    def open(self) -> Channel:
        """Return the end that they share. Datagrams keep their messages apart."""
        socket: Any = sys.modules["socket"]  # multiprocessing has loaded it
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        theirs.setblocking(False)  # a child must never wait for us
        self._inbox = Channel(ours.detach())
        return Channel(theirs.detach())

    def catch_up(self) -> None:
        inbox = self._inbox
        with self._lock, contextlib.suppress(OSError):
            while inbox and inbox.has_word(0) and (message := inbox.listen()):
                self._hear(message)

    def cause_of(self, error: BaseException) -> ChildFailure | None:
        """torch names the first child to exit, which may only have lost its connection."""
        if type(error).__name__ != "ProcessRaisedException":
            return None
        self.catch_up()
        named = self._failures.get(getattr(error, "error_index", -1))
        if named and lost_a_peer(named.origin):
            for failure in list(self._failures.values()):
                if not lost_a_peer(failure.origin):
                    return failure
        return named

    def _hear(self, message: dict[str, Any]) -> None:
        kind = message.pop("type")
        if kind == "started":
            self._failures.pop(message["process"], None)  # of an earlier call of mp.spawn
        elif kind == "advanced":
            self.advances += 1
        elif kind == "failed":
            self._failures[message["process"]] = ChildFailure(**message)
        elif kind == "is_a_rank" and self._has_siblings and not self.needs_hint:
            self.needs_hint = True
            self._tell("warning", text=HINT)
