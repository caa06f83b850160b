"""What the runner does once the script has loaded a framework. It never imports one itself.

Parts of this rest on private names. Where one is missing, we do without.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Callable

from ..formats.worker_messages import Meeting, Tell, WarnUser
from ..libraries.torch import flight_recorder
from ..libraries.torch import hooks as torch_hooks
from ..libraries.torch.lone_ranks import LoneRanks
from ..libraries.torch.store import StoreKeeper
from ..libraries.wrapping import wrap
from . import ending
from .probe import Probe
from .resuming import Resuming

_LONGEST_WAIT = 20.0


class Hooks:
    def __init__(
        self,
        framework: str,
        tell: Tell,
        stepped: Callable[[], None],
        resuming: Resuming,
        probe: Probe,
    ) -> None:
        self.store_keeper = StoreKeeper()
        self._framework = framework
        self._tell = tell
        self._stepped = stepped
        self._resuming = resuming
        self._probe = probe
        self._size = int(os.environ["WORLD_SIZE"])
        self._lone_ranks = LoneRanks(framework, tell)
        self.by_module: dict[str, Callable[[], None]] = {
            "torch": self._torch,
            "jax": self._jax,
            "horovod.common.basics": self._horovod,
            "mpi4py.MPI": self._mpi4py,
            "tensorflow.python.distribute.collective_all_reduce_strategy": self._tensorflow,
        }

    def succeeded(self) -> None:
        self._lone_ranks.decide()

    def failed(self) -> None:
        """At exit these wait for all ranks, and the others will never come."""
        state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
        if state and self._size > 1:
            state.shutdown = lambda: None
            if client := getattr(state, "client", None):
                _keep_for_ever(client, getattr(state, "service", None))
                ending.flush_open_files()  # JAX aborts the process as soon as rank 0 is gone
        abort_at_exit = getattr(sys.modules.get("mpi4py.MPI"), "_set_abort_status", None)
        if abort_at_exit and self._framework == "mpi":
            abort_at_exit(1)

    def _meeting(self, met: bool) -> None:
        self._lone_ranks.met()
        self._tell(Meeting(met))

    def _torch(self) -> None:
        def stepped(optimizer: Any) -> None:
            self._resuming.after_step(optimizer)
            self._stepped()
            self._lone_ranks.stepped()

        torch_hooks.on_optimizer_step(self._resuming.before_step, "pre")
        torch_hooks.on_optimizer_step(stepped)
        traffic = self._probe.whereabouts.traffic
        torch_hooks.watch_rendezvous(self._meeting, traffic.note_endpoint, self.store_keeper)
        torch_hooks.on_graph_replay(self._probe.replayed_a_graph)
        traffic.transfers.watch()
        flight_recorder.turn_on(str(getattr(sys.modules["torch"], "__version__", "")))

    def _jax(self) -> None:
        if self._framework != "jax":
            return

        def initialize(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._meeting(False)
            if os.environ.get("RANK") != "0":  # gRPC would sleep for a second after a refusal
                address = (os.environ.get("MASTER_ADDR", ""), int(os.environ["MASTER_PORT"]))
                torch_hooks.await_listener(*address, _LONGEST_WAIT)
            result = real(*args, **kwargs)
            self._meeting(True)
            return result

        def collectives(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """JAX's gloo ignores the variable, and resolves the host's name."""
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            if interface and not args and kwargs.keys() == {"distributed_client"}:
                kwargs["interface"] = interface
            return real(*args, **kwargs)

        wrap(getattr(sys.modules.get("jax._src.distributed"), "State", None), initialize)
        native = sys.modules.get("jaxlib._jax") or sys.modules.get("jaxlib.xla_extension")
        wrap(native, collectives, "make_gloo_tcp_collectives")

    def _horovod(self) -> None:
        def init(real: Callable[..., Any], basics: Any, *args: Any, **kwargs: Any) -> Any:
            if self._framework == "horovod" and not basics.gloo_built():
                raise RuntimeError(
                    "this Horovod was built without Gloo. Build it with HOROVOD_WITH_GLOO=1, or "
                    "use --framework mpi"
                )
            if self._framework not in ("horovod", "mpi") and self._size > 1:
                raise RuntimeError(self._alone("Horovod", "horovod"))
            self._meeting(False)
            result = real(basics, *args, **kwargs)
            self._meeting(True)
            if basics.size() == 1 < self._size and not any((*args, *kwargs.values())):
                raise RuntimeError(
                    f"Horovod sees 1 of {self._size} ranks. Leave its HOROVOD_* variables as they "
                    "were given, or under MPI use the mpirun that it was built for"
                )
            return result

        wrap(getattr(sys.modules["horovod.common.basics"], "HorovodBasics", None), init)

    def _mpi4py(self) -> None:
        mpi: Any = sys.modules["mpi4py.MPI"]
        if self._size == 1 or not hasattr(mpi, "Is_initialized") or not mpi.Is_initialized():
            return
        if self._framework != "mpi":
            self._tell(WarnUser(self._alone("mpi4py", "mpi")))
        elif mpi.COMM_WORLD.Get_size() != self._size:
            raise ImportError(
                f"mpi4py sees {mpi.COMM_WORLD.Get_size()} of {self._size} ranks: it loaded "
                f"{mpi.get_vendor()[0]}. Put that library's own mpirun first on PATH"
            )

    def _tensorflow(self) -> None:
        def __init__(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if "TF_CONFIG" not in os.environ and self._size > 1:
                self._tell(WarnUser(self._alone("TensorFlow", "tensorflow")))
            self._meeting(False)
            result = real(*args, **kwargs)
            self._meeting(True)
            return result

        module = sys.modules["tensorflow.python.distribute.collective_all_reduce_strategy"]
        wrap(getattr(module, "CollectiveAllReduceExtended", None), __init__)

    def _alone(self, library: str, framework: str) -> str:
        return (
            f"the job was started for {self._framework}, so {library} sees only one rank in each "
            f"worker. Use --framework {framework}"
        )


def _keep_for_ever(*objects: object) -> None:
    """Their destructors would wait."""
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))
