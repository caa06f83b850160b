"""torchrun's variables, which every worker gets."""

from __future__ import annotations

from collections.abc import Mapping

from ..formats.agent_config import Orders
from . import Framework, Place

SIGNALS_TO_HANDLE = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def job_variables(orders: Orders, procs: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Those that hold for the node's whole life."""
    ours = {"PACELINE_RUN_ID": orders.run_id, "PACELINE_OUTPUT_DIR": orders.output_dir}
    if not orders.dialect.gives_ranks:
        return {**ours, "WORLD_SIZE": "1"}  # the runner reads this one
    defaults = {}
    if orders.dialect.gives_defaults:
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        if procs > 1:
            defaults["OMP_NUM_THREADS"] = "1"
    return {
        **{name: value for name, value in defaults.items() if name not in inherited},
        "LOCAL_WORLD_SIZE": str(procs),
        "ROLE_NAME": orders.torchrun["role"] if orders.torchrun else "default",
        "TORCHELASTIC_RUN_ID": orders.job,
        "TORCHELASTIC_MAX_RESTARTS": str(orders.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": orders.torchrun["signals"]
        if orders.torchrun
        else SIGNALS_TO_HANDLE,
        # Rank 0 serves a fresh store in each attempt, so that no dead peer's address lingers.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        **ours,
    }


def worker_variables(place: Place, error_file: str) -> dict[str, str]:
    """Those that can differ between workers or attempts."""
    membership, rank = place.membership, str(place.rank)
    return {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": str(place.local_rank),
        "WORLD_SIZE": str(membership.world_size),
        "ROLE_WORLD_SIZE": str(membership.world_size),
        "GROUP_RANK": str(membership.node_rank),
        "GROUP_WORLD_SIZE": str(membership.nodes),
        "MASTER_ADDR": membership.address,
        "MASTER_PORT": str(membership.port),
        "TORCHELASTIC_RESTART_COUNT": str(membership.restarts),
        "TORCHELASTIC_ERROR_FILE": error_file,
        # Without these, gloo resolves the host's name, which often gives 127.0.1.1 or nothing.
        **place.unless_set(dict.fromkeys(_INTERFACES, place.interface)),
    }


FRAMEWORK = Framework()
