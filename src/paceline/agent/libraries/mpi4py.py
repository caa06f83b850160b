"""mpi4py."""

from __future__ import annotations

from typing import Any

from .interface import Runner, started_for_another


def attach(runner: Runner, mpi: Any) -> None:
    if runner.framework == "mpi" and hasattr(mpi, "_set_abort_status"):
        # At exit it would wait for all ranks, and the others will never come.
        runner.after_a_failure.append(lambda: mpi._set_abort_status(1))
    if runner.size == 1 or not hasattr(mpi, "Is_initialized") or not mpi.Is_initialized():
        return
    if runner.framework != "mpi":
        runner.warn(started_for_another(runner, "mpi4py", "mpi"))
    elif mpi.COMM_WORLD.Get_size() != runner.size:
        raise ImportError(
            f"mpi4py sees {mpi.COMM_WORLD.Get_size()} of {runner.size} ranks: it loaded "
            f"{mpi.get_vendor()[0]}. Put that library's own mpirun first on PATH"
        )
    else:
        runner.computes()
