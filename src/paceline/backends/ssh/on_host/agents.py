"""Starts a host's agent apart from the session, and looks after it.

Each file has the node's number in its name, since hosts may share the run's folder.
"""

import binascii
import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

from paceline.backends.ssh.on_host import reaching, serving

_CHUNK = 1 << 20
_POLL, _LONGEST_WAIT, _TIME_TO_DIE = 0.03, 20.0, 30.0
_OF_THE_SESSION = ("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY")


class LogPiece(NamedTuple):
    name: str
    offset: int
    encoded: str


class News(NamedTuple):
    is_alive: bool
    """As it was before the logs were read."""
    pieces: list[LogPiece]
    idle: float
    """For how long nothing of the node's has been written."""
    complaint: str
    """What an agent that has ended printed outside its log."""

    @property
    def has_more(self) -> bool:
        return any(len(piece.encoded) > _CHUNK for piece in self.pieces)


def log_names(node: int) -> "re.Pattern[str]":
    """Of all its lives."""
    return re.compile(rf"node-([0-9]{{4,9}})-{node}\.(events|log(\.[0-9]{{1,9}})?)")


def start(run: str, node: int, boot: str, config: dict[str, Any], private: dict[str, str]) -> None:
    """`private`: the token and the secrets, which only the agent's environment gets."""
    reaching.stop_listening()
    with open(f"{run}/lock-{node}", "a") as lock:
        if not _takes(lock.fileno()):
            return
        open(f"{run}/control-{node}", "w").close()
        with open(f"{run}/orders-{node}.json", "w") as orders:
            json.dump(config, orders)
        env = {name: x for name, x in os.environ.items() if name not in _OF_THE_SESSION}
        programs, path = os.path.dirname(sys.executable), env.get("PATH", os.defpath)
        if programs not in path.split(":"):  # as if its environment were active
            env["PATH"] = f"{programs}:{path}"
        with open(f"{run}/agent-{node}.out", "wb") as output:
            guard = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", boot, "agent", orders.name],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**env, **private},
                pass_fds=[lock.fileno()],  # so the lock is held for as long as the agent lives
                start_new_session=True,
            )
        threading.Thread(target=guard.wait, daemon=True).start()
        lock.truncate(0)
        lock.write(str(guard.pid))


def watch(run: str, node: int, sizes: dict[str, int], known: "bool | None") -> News:
    """Wait until a log is longer than in `sizes`, or it is no longer `known` whether it lives."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        is_alive = _is_alive(run, node)
        pieces = _new_pieces(run, node, sizes)
        if pieces or is_alive != known or time.monotonic() > deadline or serving.is_wanted(_POLL):
            break
    if is_alive:
        return News(True, pieces, 0.0, "")
    written, complaint = 0.0, ""
    for name in (*_logs(run, node), f"counters-{node}.json"):
        with contextlib.suppress(OSError):
            written = max(written, os.path.getmtime(f"{run}/{name}"))
    with contextlib.suppress(OSError), open(f"{run}/agent-{node}.out", errors="replace") as file:
        complaint = file.read()[-2000:].strip()
    return News(False, pieces, time.time() - written, complaint)


def tell(run: str, node: int, lines: list[str]) -> None:
    """See `agent.remote_control`."""
    with open(f"{run}/control-{node}", "a") as file:
        file.writelines(f"{line}\n" for line in lines)


def store(path: str, contents: bytes) -> None:
    with open(f"{path}.{os.urandom(4).hex()}", "wb") as file:
        file.write(contents)
    os.replace(file.name, path)


def kill(run: str, node: int) -> None:
    """Its guard, that is. The agent then kills all that it has started, and ends."""
    if not _is_alive(run, node):
        return
    with contextlib.suppress(ProcessLookupError, ValueError), open(f"{run}/lock-{node}") as lock:
        pid = int(lock.read())
        os.killpg(pid, signal.SIGCONT)
        os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + _TIME_TO_DIE
    while _is_alive(run, node):
        if time.monotonic() > deadline:
            raise OSError("its agent does not end, as happens when a device or a disk hangs")
        time.sleep(_POLL)


def _takes(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_alive(run: str, node: int) -> bool:
    try:
        with open(f"{run}/lock-{node}", "r+") as lock:
            return not _takes(lock.fileno())
    except FileNotFoundError:
        return False


def _logs(run: str, node: int) -> list[str]:
    try:
        return sorted(filter(log_names(node).fullmatch, os.listdir(run)))
    except FileNotFoundError:
        return []


def _new_pieces(run: str, node: int, sizes: dict[str, int]) -> list[LogPiece]:
    pieces = []
    # A reader takes a segment for whole once the next exists, so they go in order.
    for name in sorted(_logs(run, node), key=len):
        offset = sizes.get(name, 0)
        with contextlib.suppress(FileNotFoundError), open(f"{run}/{name}", "rb") as file:
            if data := os.pread(file.fileno(), _CHUNK, offset):
                pieces.append(LogPiece(name, offset, binascii.b2a_base64(data).decode()))
            if len(data) == _CHUNK and ".log" in name:
                break
    return pieces
