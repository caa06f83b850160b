"""`TF_CONFIG`, for `MultiWorkerMirroredStrategy`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from ..system import network
from . import Framework, Outlet, Place, Service

if TYPE_CHECKING:
    from ..context import Host


class _Ports(Service):
    """Every worker listens, and must know where all the others do."""

    def __init__(self, host: Host, outlet: Outlet, first: bool) -> None:
        self.ports = []
        for _ in range(host.procs):
            self.ports.append(network.free_port(self.ports))


def _variables(place: Place) -> dict[str, str]:
    peers = place.membership.peers
    workers = [network.endpoint(peer.address, port) for peer in peers for port in peer.ports]
    config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": place.rank}}
    variables = {"TF_CONFIG": json.dumps(config)}
    if place.procs > 1 and place.devices:  # each worker takes all that it can see
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(place.devices[at] for at in place.own_devices)
    return variables


FRAMEWORK = Framework(_variables, service=_Ports)
