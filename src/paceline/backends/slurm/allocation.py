"""`paceline node` in the user's own batch script."""

from __future__ import annotations

import os
import shutil
import sys

from paceline.agent.platforms.slurm import in_a_step


def spread_over_the_nodes(most: int | None) -> None:
    """In the batch shell of several nodes, become an srun of this command on each, or on `most`."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if most and nodes.isdigit():
        nodes = str(min(most, int(nodes)))
    srun = shutil.which("srun")
    if srun and nodes.isdigit() and int(nodes) > 1 and not in_a_step(os.environ):
        options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole"]
        # One token for the step, since nobody has set one.
        os.environ.setdefault("PACELINE_TOKEN", os.urandom(16).hex())
        command = [sys.executable, "-m", "paceline", *sys.argv[1:]]
        os.execv(srun, [srun, *options, "--cpu-bind=none", "--export=ALL", *command])
