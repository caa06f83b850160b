"""A blocking connection between two agents, for a thread that moves a lot of data.

Each side first proves that it has the job's secret. A message is a line of JSON, and raw bytes may
follow it.
"""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from typing import Callable, NamedTuple, Optional, TypeVar

from ..formats import codec, protocol

T = TypeVar("T")

TIMEOUT = 30.0
_LONGEST_LINE, _LONGEST_GREETING = 1 << 30, 1 << 10
_MOST_CALLERS = 64


class Greeting(NamedTuple):
    challenge: str
    proof: Optional[str] = None


class Line:
    """Its methods raise OSError."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(TIMEOUT)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.incoming = connected.makefile("rb")

    def greet(self, secret: str, service: str) -> None:
        """As the caller. `service` keeps a proof for one port from opening another."""
        proof = protocol.proof(secret, f"caller of {service}", self.receive(Greeting).challenge)
        self.send(Greeting(challenge := os.urandom(16).hex(), proof))
        if not protocol.proves(self.receive(Greeting).proof, secret, service, challenge):
            raise OSError("another program answers")

    def admit(self, secret: str, service: str) -> None:
        self.send(Greeting(challenge := os.urandom(16).hex()))
        theirs = self.receive(Greeting)
        if not protocol.proves(theirs.proof, secret, f"caller of {service}", challenge):
            raise OSError("the caller is not of this job")
        self.send(Greeting("", protocol.proof(secret, service, theirs.challenge)))

    def send(self, message: codec.Message) -> None:
        self.socket.sendall(codec.encode(message))

    def receive(self, kind: type[T], timeout: float = TIMEOUT) -> T:
        limit = _LONGEST_GREETING if kind is Greeting else _LONGEST_LINE
        self.socket.settimeout(timeout)
        try:
            message: T = codec.parser(kind)(json.loads(self.incoming.readline(limit)))
        except (ValueError, RecursionError):
            raise ConnectionError("the connection was closed") from None
        self.socket.settimeout(TIMEOUT)
        return message

    def close(self) -> None:
        self.incoming.close()
        self.socket.close()


def serve(
    listener: socket.socket,
    secret: Callable[[], str],
    service: str,
    attend: Callable[[Line], None],
) -> None:
    """For good, so call it in a thread. `attend` gets each caller that has proved itself."""
    room = threading.Semaphore(_MOST_CALLERS)

    def answer(caller: socket.socket) -> None:
        with contextlib.suppress(OSError), caller, contextlib.closing(Line(caller)) as line:
            line.admit(secret(), service)
            attend(line)
        room.release()

    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while room.acquire():
        try:
            caller = listener.accept()[0]
        except OSError:
            room.release()
            time.sleep(0.1)
            continue
        threading.Thread(target=answer, args=(caller,), daemon=True).start()


def cut(connection: Optional[socket.socket]) -> None:
    """From another thread than the one that waits on it."""
    if connection:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
