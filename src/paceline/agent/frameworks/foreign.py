"""The ranks that srun or mpirun gave the agent itself, which a worker must not take for its own."""

from __future__ import annotations

from . import RankInfo

DROPPED = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def corrected(rank_info: RankInfo) -> dict[str, str]:
    """Slurm's are put right rather than dropped, so that a script written for srun works too."""
    membership = rank_info.membership
    ours = {
        "SLURM_PROCID": rank_info.rank,
        "SLURM_LOCALID": rank_info.local_rank,
        "SLURM_NODEID": membership.node_rank,
        "SLURM_NTASKS": membership.world_size,
        "SLURM_NPROCS": membership.world_size,
        "SLURM_STEP_NUM_TASKS": membership.world_size,
        "SLURM_NTASKS_PER_NODE": rank_info.procs,
        "SLURM_NNODES": membership.nodes,
    }
    in_a_step = "SLURM_STEP_ID" in rank_info.inherited
    return {name: str(value) for name, value in ours.items() if in_a_step}
