"""One connection to a host, through the system's ssh, which calls the functions in `on_host`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from paceline.agent.formats import codec
from paceline.backends import retrying
from paceline.backends.ssh import problems
from paceline.backends.ssh.on_host.serving import MARK
from paceline.backends.ssh.problems import HostError
from paceline.backends.ssh.site import SshSettings

T = TypeVar("T")

_TIME_TO_LOG_IN, _TIME_TO_ANSWER, _TIME_TO_CLOSE = 30.0, 300.0, 2.0
_TRIES = 6
_LONGEST_ANSWER = 64 << 20
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3"),
    # What a config sets up for a person at a terminal. A master that is there is still used.
    *("ClearAllForwardings=yes", "RemoteCommand=none", "ControlMaster=no"),
)
# The login shell may be fish or csh, so this is one fixed line. All else comes on standard input.
_COMMAND = (
    'sh -c \'read -r first; read -r second; read -r code; for python in "$first" "$second"; do '
    'case $python in "~/"*) python=$HOME/${python#??};; esac; '
    'command -v "$python" >/dev/null && exec "$python" -I -S -X utf8 -c "$code"; done; '
    f"echo {problems.NO_PYTHON} >&2'"
)
# It reads no byte more than it should, so that `serving` can go on from there.
_READER = (
    f"import sys; sys.version_info < (3, 9) and sys.exit('{problems.OLD_PYTHON}'); import json; "
    "sources = json.loads(sys.stdin.buffer.readline()); exec(sources.pop('loader'))"
)
_LOADER = """
from importlib.machinery import ModuleSpec

class Loader:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "paceline":
            return ModuleSpec(name, self, is_package=name not in sources)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        exec(compile(sources.get(module.__name__, ""), module.__name__, "exec"), vars(module))

sys.meta_path.insert(0, Loader())
from paceline.backends.ssh.on_host import serving
serving.serve()
"""
_FROM_THE_AGENT = (
    *("formats/codec.py", "system/code_folder.py", "system/digests.py", "system/network.py"),
    *("system/results.py", "unpack.py"),
)


def command_for(site: SshSettings, name: str) -> list[str]:
    options = [word for option in _OPTIONS for word in ("-o", option)]
    config = ["-F", site.config] if site.config else []
    return ["ssh", "-T", "-x", "-a", *options, *config, "--", name, _COMMAND]


@functools.cache
def _sources() -> bytes:
    package = Path(__file__).parents[2]
    paths = [package / "agent" / name for name in _FROM_THE_AGENT]
    paths += Path(__file__).with_name("on_host").glob("[a-z]*.py")
    names = {path: path.relative_to(package.parent).with_suffix("").parts for path in paths}
    sources = {".".join(parts): path.read_text("utf-8") for path, parts in names.items()}
    return json.dumps({"loader": _LOADER, **sources}).encode()


class Session:
    """For one thread at a time, though any may `abort` it. Its methods raise HostError."""

    def __init__(self, site: SshSettings, name: str) -> None:
        self.name = name
        self._site = site
        self._process: subprocess.Popen[bytes] | None = None
        self._printed: IO[bytes] | None = None
        self._received = bytearray()
        self._is_aborted = False
        self._starting = threading.Lock()

    def open(self) -> None:
        pythons = self._site.pythons
        opening = os.fsencode(f"{pythons[0]}\n{pythons[-1]}\n{_READER}\n") + _sources() + b"\n"
        printed = ""

        def try_once() -> None:
            nonlocal printed
            self._start()
            try:
                self._send(opening)
                self._answer(_TIME_TO_LOG_IN)
            except (OSError, EOFError, ValueError):
                printed = self.close()
                raise problems.explain(self._site, self.name, printed) from None

        pauses = [random.uniform(0.1, 0.5) * tries for tries in range(1, _TRIES)]
        retrying.call(try_once, pauses, lambda _: problems.is_throttled(printed))

    def call(self, function: Callable[..., T], *arguments: object, until: int | None = None) -> T:
        """A last argument may be bytes. A function that waits stops once `until` is readable."""
        last = arguments[-1] if arguments and isinstance(arguments[-1], bytes) else None
        request = {
            "module": function.__module__,
            "function": function.__name__,
            "arguments": arguments if last is None else arguments[:-1],
            "size": None if last is None else len(last),
        }
        try:
            self._send(json.dumps(request).encode() + b"\n")
            self._send(last or b"")
            answer = self._answer(_TIME_TO_ANSWER, until)
            if "error" in answer:
                remedy = "Fix that, or name another place with -o folder or --output-dir."
                raise HostError(f"on {self.name}: {answer['error']}.", remedy)
            kind = function.__annotations__["return"]
            return cast(T, None if kind is None else codec.parser(kind)(answer.get("result")))
        except (OSError, EOFError, ValueError):
            raise problems.explain(self._site, self.name, self.close()) from None

    def abort(self) -> None:
        """With its own children, such as the ssh to a jump host."""
        with self._starting, contextlib.suppress(ProcessLookupError, PermissionError):
            self._is_aborted = True
            if self._process and self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> str:
        """Return what ssh and the host have printed."""
        process, printed, self._printed = self._process, self._printed, None
        if not (process and printed and process.stdin and process.stdout):
            return ""
        process.stdin.close()
        try:
            process.wait(_TIME_TO_CLOSE)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        process.stdout.close()
        with printed:
            printed.seek(max(printed.seek(0, os.SEEK_END) - 8000, 0))
            return printed.read().decode(errors="replace").replace("\r", "")

    def _start(self) -> None:
        with self._starting:
            if self._is_aborted:
                raise problems.explain(self._site, self.name, "")
            self._received.clear()
            self._printed = tempfile.TemporaryFile()  # noqa: SIM115
            # With no terminal, not even the ssh to a jump host can stop to ask for a password.
            self._process = subprocess.Popen(
                command_for(self._site, self.name),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._printed,
                cwd=self._site.cwd if os.path.isdir(self._site.cwd) else None,
                env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
            )

    def _send(self, data: bytes) -> None:
        assert self._process and self._process.stdin
        rest = memoryview(data)
        while rest:
            rest = rest[self._process.stdin.write(rest) :]

    def _answer(self, timeout: float, until: int | None = None) -> dict[str, Any]:
        assert self._process and self._process.stdout
        output, deadline = self._process.stdout.fileno(), time.monotonic() + timeout
        poller = select.poll()
        for fd in (output,) if until is None else (output, until):
            poller.register(fd, select.POLLIN)
        while True:
            while (end := self._received.find(b"\n")) >= 0:
                line, self._received = self._received[:end], self._received[end + 1 :]
                if line.startswith(MARK):
                    return dict(json.loads(line[len(MARK) :]))
            ready = [fd for fd, _ in poller.poll(max(deadline - time.monotonic(), 0) * 1000)]
            if until is not None and ready == [until]:
                poller.unregister(until)
                self._send(b"\n")
                continue
            data = os.read(output, 1 << 20) if ready else b""
            if not data or len(self._received) > _LONGEST_ANSWER:
                raise EOFError
            self._received += data
