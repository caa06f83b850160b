"""What `jax.distributed.initialize()` reads, and what scripts for Kubeflow pass to it."""

from __future__ import annotations

from ..system import network
from . import Framework, RankInfo

PREEMPTION_SERVICE = "JAX_ENABLE_PREEMPTION_SERVICE"


def _variables(rank_info: RankInfo) -> dict[str, str]:
    membership = rank_info.membership
    address, port = membership.address, membership.port
    rank, size = str(rank_info.rank), str(membership.world_size)
    listen = address if network.is_loopback(address) else "::"
    return {
        "JAX_COORDINATOR_ADDRESS": network.endpoint(address, port),
        "JAX_COORDINATOR_BIND_ADDRESS": network.endpoint(listen, port),
        "JAX_COORDINATOR_PORT": str(port),
        # JAX takes its rank and size from a cluster that it detects, and from nothing else. Of
        # those it tries Open MPI first, so these also win inside a Slurm step or a pod.
        "OMPI_MCA_orte_hnp_uri": "paceline",
        "OMPI_COMM_WORLD_SIZE": size,
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_LOCAL_RANK": str(rank_info.local_rank),
        # A TrainJob's, then a JAXJob's.
        "JAX_NUM_PROCESSES": size,
        "JAX_PROCESS_ID": rank,
        "COORDINATOR_ADDRESS": network.endpoint(address, port).rpartition(":")[0],
        "COORDINATOR_PORT": str(port),
        "NUM_PROCESSES": size,
        "PROCESS_ID": rank,
        # Without it, each process takes one device, however many the node has.
        **rank_info.unless_set({"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, rank_info.own_devices))}),
    }


# The preemption service swallows SIGTERM, so that no stop or regroup would be heard.
FRAMEWORK = Framework(_variables, defaults={PREEMPTION_SERVICE: "false"})
