"""Horovod over Gloo, with a rendezvous store of ours in place of horovodrun's."""

from __future__ import annotations

import socket
from typing import Callable

from ..context import AgentContext
from ..formats.protocol import Membership, NodeBroken
from ..system import network
from . import Framework, RankInfo, Service, ServiceCallbacks, WorkerExtras
from .horovod_store import Store

# With no controller named, each process trains alone and exits with 0. With an unknown one, it
# aborts, as a Horovod program must if it was taken for something else.
TRIPWIRE = {"HOROVOD_CONTROLLER": "needs paceline's --framework horovod"}


class _Rendezvous(Service):
    """A new store for each attempt: a crash would leave dead addresses in the old one."""

    def __init__(self, context: AgentContext, callbacks: ServiceCallbacks, first: bool) -> None:
        self._callbacks = callbacks
        address = "127.0.0.1" if network.is_loopback(context.config.host) else ""
        self._store = Store(context.loop, address) if first else None
        self.ports = [self._store.port if self._store else 0]

    def begin(self, rank_info: RankInfo, then: Callable[[list[WorkerExtras]], None]) -> None:
        if problem := _obstacle(rank_info.membership):
            self._callbacks.tell(NodeBroken(problem))
        else:
            then([])

    def close(self) -> None:
        if self._store:
            self._store.close()


def _obstacle(membership: Membership) -> str | None:
    if ":" in membership.address:
        return "Horovod's rendezvous knows no IPv6. Give the coordinator's IPv4 address"
    # Its process sets ignore HOROVOD_GLOO_IFACE and use the host's name: they crash if that
    # resolves to nothing, and hang if it is a loopback address.
    name, own = socket.gethostname(), membership.peers[membership.node_rank].address
    found = network.resolve(name)
    one_machine = all(peer.address == own for peer in membership.peers)
    if found and (one_machine or not network.is_loopback(found[0])):
        return None
    return (
        f"Horovod needs the host's name to lead to it, but {name} resolves to "
        f"{found[0] if found else 'nothing'}. Put '{own} {name}' in /etc/hosts"
    )


def _variables(rank_info: RankInfo) -> dict[str, str]:
    membership = rank_info.membership
    # Nodes may differ in size, and a cross rank counts only those that have this local rank.
    has_it = [peer.procs > rank_info.local_rank for peer in membership.peers]
    return {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": membership.address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(membership.peers[0].ports[0] if has_it else 0),
        "HOROVOD_HOSTNAME": f"node-{membership.node_rank}",
        "HOROVOD_RANK": str(rank_info.rank),
        "HOROVOD_SIZE": str(membership.world_size),
        "HOROVOD_LOCAL_RANK": str(rank_info.local_rank),
        "HOROVOD_LOCAL_SIZE": str(rank_info.procs),
        "HOROVOD_CROSS_RANK": str(sum(has_it[: membership.node_rank])),
        "HOROVOD_CROSS_SIZE": str(sum(has_it)),
        **rank_info.unless_set({"HOROVOD_GLOO_IFACE": rank_info.interface}),
    }


# Horovod's own 30 s fail a job whose ranks start unevenly. This is torch's default.
FRAMEWORK = Framework(_variables, {"HOROVOD_GLOO_TIMEOUT_SECONDS": "1800"}, _Rendezvous)
