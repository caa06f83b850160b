"""What a worker hears from the processes that its script starts with torch's `mp.spawn`."""

import _thread
import contextlib
import os
import sys
from typing import Any, Callable, NamedTuple, Optional, Union

from ..decisions.blame import lost_a_peer
from ..formats import codec
from ..formats.worker_messages import Tell, WarnUser
from ..system.channel import Channel

HINT = "the script starts its own ranks with mp.spawn, so run it with --procs 1"


class ChildFailure(NamedTuple):
    process: int
    """As `mp.spawn` numbers them."""
    message: str
    traceback: str
    origin: str


class ChildStarted(NamedTuple):
    process: int


class ChildAdvanced(NamedTuple):
    """It has shown progress."""


class ChildIsARank(NamedTuple):
    """It has made a process group."""


FromChild = Union[ChildStarted, ChildAdvanced, ChildIsARank, ChildFailure]
_parse: Callable[[object], FromChild] = codec.parser(FromChild)


class SpawnedProcesses:
    """`spawn_entry` is the other end."""

    def __init__(self, tell: Tell) -> None:
        self.advances = 0
        """How often one of them has shown progress."""
        self.needs_hint = False
        """They are ranks, and so each of this node's several workers starts a whole job."""
        self._tell = tell
        self._has_siblings = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
        self._inbox: Optional[Channel] = None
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
            while inbox and inbox.has_word(0) and (message := inbox.listen(_parse)) is not None:
                self._hear(message)

    def cause_of(self, error: BaseException) -> Optional[ChildFailure]:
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

    def _hear(self, message: FromChild) -> None:
        if isinstance(message, ChildStarted):
            self._failures.pop(message.process, None)  # of an earlier call of mp.spawn
        elif isinstance(message, ChildAdvanced):
            self.advances += 1
        elif isinstance(message, ChildFailure):
            self._failures[message.process] = message
        elif self._has_siblings and not self.needs_hint:
            self.needs_hint = True
            self._tell(WarnUser(HINT))
