"""Delivers notices, in a process of its own, so that no receiver can hold up the agent.

Its first line of input has the command and the address, and each other a notice. Each line of its
output is a problem. It ends once its input is closed and all is delivered.
"""

from __future__ import annotations

import functools
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from typing import Callable

from ..formats.commands import BY_SIGNAL
from ..system import processes
from . import forms

_COMMAND_TIME, _POST_TIME = 30.0, 5.0
_PAUSES = (0.0, 1.0, 2.0)
_TOO_MANY_REQUESTS, _SERVER_ERROR = 429, 500


def main(_: list[str]) -> None:
    for number in (signal.SIGHUP, *BY_SIGNAL):  # a scheduler signals every process of the job
        signal.signal(number, lambda *_: None)
    processes.adopt_orphans()  # or the agent would take a command's children for a worker's
    command, url = json.loads(sys.stdin.buffer.readline())
    routes = [_Route(functools.partial(_run, command))] if command else []
    routes += [_Route(functools.partial(_post, url))] if url else []
    for line in sys.stdin.buffer:
        for route in routes:
            route.lines.put(line)
    for route in routes:
        route.lines.put(b"")
    for route in routes:
        route.thread.join()


class _Route:
    """One receiver, which gets the notices in their order and is complained of once."""

    def __init__(self, deliver: Callable[[bytes], str]) -> None:
        self.lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, args=(deliver,))
        self.thread.start()

    def _work(self, deliver: Callable[[bytes], str]) -> None:
        has_complained = False
        while line := self.lines.get():
            if (problem := deliver(line)) and not has_complained:
                has_complained = True
                os.write(1, json.dumps(problem).encode() + b"\n")


def _run(command: str, line: bytes) -> str:
    try:
        # Not a pipe, which something that the command leaves running would keep open.
        with tempfile.TemporaryFile() as output:
            child = subprocess.Popen(
                ["/bin/sh", "-c", command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                child.communicate(line, _COMMAND_TIME)
            except subprocess.TimeoutExpired:
                processes.send(-child.pid, signal.SIGKILL)
                return f"--on-event did not end within {_COMMAND_TIME:g}s"
            output.seek(max(output.seek(0, os.SEEK_END) - 4096, 0))
            last = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        return f"--on-event cannot be run: {error}"
    if not child.returncode:
        return ""
    return f"--on-event exited with {child.returncode}: {last}".rstrip(": ")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected post would arrive as an empty GET."""

    def redirect_request(self, *_: object) -> None:
        return None


def _post(url: str, line: bytes) -> str:
    """The problem never quotes the address."""
    problem = ""
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            post = forms.post_for(url, json.loads(line))
            request = urllib.request.Request(post.url, post.body, post.headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_POST_TIME).close()
        except urllib.error.HTTPError as error:
            problem = f"the answer was {error.code}"
            if error.code < _SERVER_ERROR and error.code != _TOO_MANY_REQUESTS:
                break
        except urllib.error.URLError as error:
            problem = str(error.reason)
        except Exception as error:  # it may have arrived, so it is not sent again
            problem = f"no proper answer came ({type(error).__name__})"
            break
        else:
            return ""
    return f"--notify could not post: {problem}"
