"""Tries whether one host can reach another, and by which address."""

import contextlib
import errno
import queue
import socket
import threading
from typing import NamedTuple

from paceline.agent.system import network

_TIMEOUT, _FOR_THE_REST = 3.0, 0.02
_PORTS_TO_TRY = 100
_STRANGER = "another program answers"
_UNLIKELY = (_STRANGER, "network is unreachable")
"""Such an address was never the way to that host."""

_listeners: list[socket.socket] = []


class CallResult(NamedTuple):
    address: str
    own_address: str
    """Ours, on the way there. Empty if it was not reached."""
    problem: str


def listen(port: int, word: str) -> int:
    """Say `word` to every caller, on that port or the next free one. Return the port."""
    for candidate in range(port, port + _PORTS_TO_TRY):
        with contextlib.suppress(OSError):
            _listeners.append(network.listen("", candidate))
            threading.Thread(target=_answer, args=(_listeners[-1], word), daemon=True).start()
            return candidate
    raise OSError(f"none of the ports {port} to {candidate} is free")


def stop_listening() -> None:
    while _listeners:
        with _listeners.pop() as listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)  # which ends the thread's wait


def dial(addresses: list[str], port: int, word: str) -> list[CallResult]:
    """All at once. Once one has answered, those that are silent are left out.

    The word tells the wanted host from another that has the same private address.
    """
    ended = _begin([(address, port, word) for address in addresses])
    trials: list[CallResult] = []
    with contextlib.suppress(queue.Empty):
        for _ in addresses:
            has_one = any(trial.own_address for trial in trials)
            trials.append(ended.get(timeout=_FOR_THE_REST if has_one else None)[1])
    return sorted(trials, key=lambda x: (x.problem in _UNLIKELY, addresses.index(x.address)))


def dial_each(targets: list[tuple[str, int, str]]) -> list[CallResult]:
    """Each is another host, with its address, port and word."""
    ended = _begin(targets)
    return [trial for _, trial in sorted(ended.get() for _ in targets)]


def _begin(targets: list[tuple[str, int, str]]) -> "queue.SimpleQueue[tuple[int, CallResult]]":
    ended: queue.SimpleQueue[tuple[int, CallResult]] = queue.SimpleQueue()

    def run(index: int) -> None:
        ended.put((index, _try(*targets[index])))

    for index in range(len(targets)):
        threading.Thread(target=run, args=(index,), daemon=True).start()
    return ended


def _answer(listener: socket.socket, word: str) -> None:
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as caller, contextlib.suppress(OSError):
                caller.sendall(word.encode())


def _try(address: str, port: int, word: str) -> CallResult:
    try:
        with socket.socket(network.family(address)) as line:
            line.settimeout(_TIMEOUT)
            line.connect((address, port))
            if word and line.makefile("rb").read(len(word)) != word.encode():
                raise OSError(errno.EPROTO, _STRANGER)
            return CallResult(address, network.plain(line.getsockname()[0]), "")
    except OSError as error:
        return CallResult(address, "", (error.strerror or "no answer").lower())
