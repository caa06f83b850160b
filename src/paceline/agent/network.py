"""Ports and interfaces."""

from __future__ import annotations

import os
import socket

# Below the range that the kernel hands out, so that no outgoing connection takes the port in the
# moments before rank 0 listens on it.
_PORTS = range(20000, 29400)


def free_port() -> int:
    for _ in range(100):
        port = _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port
    with socket.create_server(("", 0)) as any_port:
        return int(any_port.getsockname()[1])


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
