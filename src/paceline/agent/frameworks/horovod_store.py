"""The HTTP key-value store through which Horovod's ranks exchange their addresses."""

from __future__ import annotations

import contextlib
import re
import socket

from ..system.loop import EventLoop, Timer

_REQUEST = re.compile(rb"(GET|PUT|DELETE) (/\S{0,1000}) HTTP/1\.[01]\r\n")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,9})\r\n", re.IGNORECASE)
_REQUEST_LIMIT = 1 << 20
_STORE_LIMIT = 256 << 20
_HOLD = 1.0  # the client would ask again every 10 ms; its own timeout counts between answers
_PATIENCE = 30.0


class _Client:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.received = b""
        self.timer = Timer()


class Store:
    """One request for each connection, as Horovod's client makes them. It has no authentication."""

    def __init__(self, loop: EventLoop, address: str) -> None:
        self._loop = loop
        self._listener = socket.create_server((address, 0), backlog=4096)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._values: dict[bytes, bytes] = {}
        self._size = 0
        self._clients: set[_Client] = set()
        self._waiting: dict[bytes, list[_Client]] = {}
        self._retry = Timer()
        self._listen()

    def close(self) -> None:
        self._retry.cancel()
        for client in list(self._clients):
            self._drop(client)
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()

    def _listen(self) -> None:
        self._loop.on_readable(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            client = _Client(self._listener.accept()[0])
        except BlockingIOError:
            return
        except OSError:  # out of descriptors: make room, and try again
            for key in list(self._waiting):
                self._answer_those_waiting(key)
            self._loop.on_readable(self._listener.fileno(), None)
            self._retry = self._loop.after(0.01, self._listen)
            return
        client.socket.setblocking(False)
        client.timer = self._loop.after(_PATIENCE, lambda: self._drop(client))
        self._clients.add(client)
        self._loop.on_readable(client.socket.fileno(), lambda: self._read(client))

    def _read(self, client: _Client) -> None:
        try:
            data = client.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        client.received += data
        head, blank, body = client.received.partition(b"\r\n\r\n")
        request, length = _REQUEST.match(head + blank), _LENGTH.search(head + blank)
        if not data or len(client.received) > _REQUEST_LIMIT or (blank and not request):
            self._drop(client)
        elif request and blank and len(body) >= int(length[1] if length else 0):
            self._loop.on_readable(client.socket.fileno(), None)
            self._serve(client, request[1], request[2], body)

    def _serve(self, client: _Client, method: bytes, key: bytes, body: bytes) -> None:
        if method == b"GET":
            waiting = self._waiting.setdefault(key, [])
            waiting.append(client)
            if key in self._values:
                self._answer_those_waiting(key)
            elif len(waiting) == 1:
                client.timer.cancel()
                client.timer = self._loop.after(_HOLD, lambda: self._answer_those_waiting(key))
        elif method == b"DELETE":
            self._values.pop(key, None)
            self._answer(client, b"200 OK", b"")
        elif self._size > _STORE_LIMIT:
            self._answer(client, b"507 Insufficient Storage", b"")
        else:
            self._values[key] = body
            self._size += len(client.received)
            self._answer(client, b"200 OK", b"")
            self._answer_those_waiting(key)

    def _answer_those_waiting(self, key: bytes) -> None:
        status = b"200 OK" if key in self._values else b"404 Not Found"
        for client in self._waiting.pop(key, ()):
            self._answer(client, status, self._values.get(key, b""))

    def _answer(self, client: _Client, status: bytes, body: bytes) -> None:
        head = b"HTTP/1.1 %s\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"
        unsent = bytearray(head % (status, len(body)) + body)

        def flush() -> None:
            try:
                with contextlib.suppress(BlockingIOError):
                    del unsent[: client.socket.send(unsent)]
            except OSError:
                unsent.clear()
            if unsent:
                self._loop.on_writable(client.socket.fileno(), flush)
            else:
                self._drop(client)

        flush()

    def _drop(self, client: _Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            client.timer.cancel()
            self._loop.on_readable(client.socket.fileno(), None)
            self._loop.on_writable(client.socket.fileno(), None)
            client.socket.close()
