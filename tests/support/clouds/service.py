"""What both stand-ins share: the server, injected faults, nodes, and an unreliable log."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from support.clusters import CRDS, Cluster
from support.clusters.base import skip_without_the_vendors_data

GOLDEN = CRDS.parent / "golden"
LOST = "the request is carried out, and its reply is lost"


def golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


class RefusalError(Exception):
    """Its arguments: the status, the code and the message."""


THROTTLED = RefusalError(429, "ThrottlingException", "slow down")
FAILED = RefusalError(500, "InternalFailure", "try again")


class Node:
    """Its lines reach the log late, out of order, some twice, as text with no trailing space."""

    def __init__(self, command, env, cwd, log, **labels):
        self.process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=self._carry, args=(log, labels), daemon=True).start()

    def _carry(self, log, labels):
        dice = random.Random(0)
        with self.process.stdout as lines:
            for line in lines:
                for _ in range(1 + (dice.random() < 0.2)):
                    text, now = line.decode(errors="replace").rstrip(), time.time()
                    times = {"time": now + dice.uniform(-0.5, 0.5), "due": now + dice.uniform(0, 2)}
                    log.append({"id": os.urandom(8).hex(), "text": text, **times, **labels})

    def signal(self, number=signal.SIGTERM):
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(number)


class Service(Cluster):
    is_cloud = True

    def __init__(self, box, need):
        super().__init__(box)
        skip_without_the_vendors_data()
        self.requests, self.log, self.nodes, self.faults = [], [], [], {}
        """`faults`: for an operation, what to do with each of its next calls."""
        self._lock = threading.Lock()
        self._is_unreliable, self._counts = False, collections.Counter()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        for name in [name for name in box.env if name.upper().startswith(("AWS_", "OCI_"))]:
            del box.env[name]
        box.env.update(HOME=str(box.root), NO_PROXY="*", no_proxy="*", DO_NOT_TRACK="1")
        self.node_env = {key: box.env[key] for key in ("PATH", "SANDBOX", "CUDA_VISIBLE_DEVICES")}
        self.node_env |= {"TMPDIR": str(box.root), "OMP_NUM_THREADS": "1"}
        self.on = ("--image", "registry.invalid/train:1", "--python", sys.executable)

    def living(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        yield self
        self._server.shutdown()
        self._server.server_close()
        for node in self.nodes:
            node.process.wait(20)

    def options(self, *arguments):
        # The scripts meet the test in its own folder, which no bucket could stand for.
        return (*self.on, "--env", f"MEETING={self.box.work}", *arguments)

    def misbehave(self):
        self._is_unreliable = True

    def page(self, items, token, size):
        """Return some of the items, and the token for the rest, or None."""
        at, was_empty = int(str(token or 0).rstrip("e")), str(token).endswith("e")
        if self._is_unreliable and not was_empty:
            return [], f"{at}e"  # only a missing token ends a listing
        return items[at : at + size], str(at + size) if items[at + size :] else None

    def _fault_for(self, operation):
        if planned := self.faults.get(operation):
            return planned.pop(0)
        self._counts[operation] += self._is_unreliable
        return {1: THROTTLED, 6: FAILED}.get(self._counts[operation] % 12)

    def calls(self, operation):
        return [body for name, body in self.requests if name == operation]

    def visible(self, start, end, **labels):
        found = [x for x in self.log if x["due"] < time.time() and labels.items() <= x.items()]
        return sorted((x for x in found if start <= x["time"] <= end), key=lambda x: x["time"])

    def _handler(self):
        service = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def answer(self):
                self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
                self.route, self.query = urlsplit(self.path).path, urlsplit(self.path).query
                self.query, self.more = dict(parse_qsl(self.query)), {}
                time.sleep(0.02)
                with service._lock:
                    status, reply = service._serve(self)
                if status is None:
                    self.close_connection = True
                    return
                data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                self.send_response(status)
                for pair in {"content-length": len(data), **self.more}.items():
                    self.send_header(*pair)
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = do_PUT = do_DELETE = answer

            def log_message(self, *_):
                pass

        return Handler

    def _serve(self, request):
        try:
            operation, arguments = self.route(request)
            fault = self._fault_for(operation)
            if isinstance(fault, RefusalError):
                raise fault
            self.requests.append((operation, arguments[-1]))
            reply = getattr(self, operation)(request, *arguments)
        except RefusalError as refusal:
            return refusal.args[0], self.refusal(request, *refusal.args[1:])
        return (None, None) if fault == LOST else (200, reply)
