"""`TF_CONFIG`, for `MultiWorkerMirroredStrategy`."""

from __future__ import annotations

import json

from ..context import AgentContext
from ..system import network
from . import Framework, RankInfo, Service, ServiceCallbacks


class _Ports(Service):
    """Every worker listens, and must know where all the others do."""

    def __init__(self, context: AgentContext, callbacks: ServiceCallbacks, first: bool) -> None:
        self.ports = []
        for _ in range(context.procs):
            self.ports.append(network.free_port(self.ports))


def _variables(rank_info: RankInfo) -> dict[str, str]:
    peers = rank_info.membership.peers
    workers = [network.endpoint(peer.address, port) for peer in peers for port in peer.ports]
    config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank_info.rank}}
    variables = {"TF_CONFIG": json.dumps(config)}
    if rank_info.procs > 1 and rank_info.devices:  # each worker takes all that it can see
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(
            rank_info.devices[at] for at in rank_info.own_devices
        )
    return variables


FRAMEWORK = Framework(_variables, service=_Ports)
