"""torchrun's variables, which every worker gets."""

from __future__ import annotations

from collections.abc import Mapping

from ..formats.agent_config import AgentConfig
from . import Framework, RankInfo

SIGNALS_TO_HANDLE = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"

_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def job_variables(config: AgentConfig, procs: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Those that hold for the node's whole life."""
    ours = {"PACELINE_RUN_ID": config.run_id, "PACELINE_OUTPUT_DIR": config.output_dir}
    if not config.dialect.gives_ranks:
        return {**ours, "WORLD_SIZE": "1"}  # the runner reads this one
    defaults = {}
    if inherited.keys().isdisjoint(_RECORDER_SIZES):  # older versions of torch leave it off
        defaults[_RECORDER_SIZES[0]] = "2000"
    if config.dialect.gives_defaults:
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        if procs > 1:
            defaults["OMP_NUM_THREADS"] = "1"
    return {
        **{name: value for name, value in defaults.items() if name not in inherited},
        "LOCAL_WORLD_SIZE": str(procs),
        "ROLE_NAME": config.torchrun["role"] if config.torchrun else "default",
        "TORCHELASTIC_RUN_ID": config.job,
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": config.torchrun["signals"]
        if config.torchrun
        else SIGNALS_TO_HANDLE,
        # Rank 0 serves a fresh store in each attempt, so that no dead peer's address lingers.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        **ours,
    }


def worker_variables(rank_info: RankInfo, error_file: str) -> dict[str, str]:
    """Those that can differ between workers or attempts."""
    membership, rank = rank_info.membership, str(rank_info.rank)
    return {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": str(rank_info.local_rank),
        "WORLD_SIZE": str(membership.world_size),
        "ROLE_WORLD_SIZE": str(membership.world_size),
        "GROUP_RANK": str(membership.node_rank),
        "GROUP_WORLD_SIZE": str(membership.nodes),
        "MASTER_ADDR": membership.address,
        "MASTER_PORT": str(membership.port),
        "TORCHELASTIC_RESTART_COUNT": str(membership.restarts),
        "TORCHELASTIC_ERROR_FILE": error_file,
        # Without it, gloo resolves the host's name, which often gives 127.0.1.1 or nothing. NCCL
        # does not, and its own variable would override the site's /etc/nccl.conf.
        **rank_info.unless_set({"GLOO_SOCKET_IFNAME": rank_info.interface}),
    }


FRAMEWORK = Framework()
