"""Notices when nothing joins the ranks of a torch job, so that each trains a model of its own."""

from __future__ import annotations

import os
import sys

from ...formats.worker_messages import Tell, TrainsAlone
from . import hooks as torch_hooks

# Not the first: a script may take a step to fill an optimiser's state before it joins the others.
_STEPS_IN_DOUBT = 3
# These join the ranks by means of their own.
_OTHER_COLLECTIVES = ("horovod", "mpi4py.MPI", "torch_xla")

_NO_GROUP = (
    "the script makes no process group. Call torch.distributed.init_process_group() and wrap the "
    "model in DistributedDataParallel, or use --procs 1"
)
_ACCELERATE = (
    "that is Accelerate's default on CPUs. Add --env ACCELERATE_USE_CPU=true, or use --procs 1"
)


class LoneRanks:
    def __init__(self, framework: str, tell: Tell) -> None:
        self._tell = tell
        self._decided = framework != "torch" or int(os.environ["WORLD_SIZE"]) == 1
        self._has_met = False
        self._steps = 0
        self._collectives = 0

    def met(self) -> None:
        self._has_met = True

    def stepped(self) -> None:
        if self._decided:
            return
        self._steps += 1
        self._collectives = sum(torch_hooks.collectives().values())
        if torch_hooks.has_process_group():
            self.met()
        if self._steps >= _STEPS_IN_DOUBT:
            self.decide()

    def decide(self) -> None:
        """After a few steps, or else at the script's end."""
        if self._decided or not self._steps:
            return
        self._decided = True
        if reason := self._reason():
            self._tell(TrainsAlone(reason))

    def _reason(self) -> str:
        if any(name in sys.modules for name in _OTHER_COLLECTIVES):
            return ""
        # Accelerate makes a process group even then, which the script could use by itself.
        if _accelerate_is_alone_on_a_cpu() and self._collectives < self._steps:
            return _ACCELERATE
        # A quiet group proves nothing: pipelines only send, and local SGD averages seldom.
        if self._has_met or torch_hooks.has_process_group():
            return ""
        return _NO_GROUP


def _accelerate_is_alone_on_a_cpu() -> bool:
    owner = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    state = getattr(owner, "_shared_state", {})
    return state.get("num_processes") == 1 and str(state.get("device")) == "cpu"
