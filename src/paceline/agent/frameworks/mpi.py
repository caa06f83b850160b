"""One mpirun, on the first node, whose remote shell goes through the agents.

For each rank mpirun starts a proxy, which hands its variables to that node's agent. The agent then
starts the worker as its own child, so output, signals and blame work as for any other framework.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import signal
import socket
import sys
import tempfile
from typing import Callable

from ..context import AgentContext, null_input
from ..formats.agent_config import BOOT
from ..formats.protocol import NodeBroken, RunShell
from ..formats.records import FOLDED
from ..logs.output import Stream
from ..system import processes, spawning
from ..system.connection import Connection
from ..system.loop import Timer
from ..system.network import is_loopback
from . import Framework, RankInfo, Service, ServiceCallbacks, WorkerExtras, mpi_launchers
from .mpi_proxy import PMI_FD, Exit, ProxyCall, RankStarted, parse_call
from .mpi_relay import Relay

_PROXY = "PACELINE_MPI_PROXY"
_LAUNCH_TIMEOUT = 120.0
_SECOND_THOUGHT = 1.0  # mpirun also fails when a node is lost, which is then the better cause
# Inside a scheduler's job, mpirun would use that scheduler's hosts and launcher.
_SCHEDULERS = ("SLURM", "PBS_", "LSB_", "SGE_", "HYDRA_", "PACELINE_TOKEN")
_NOT_PASSED_ON = ("PWD", "OLDPWD", "SHLVL", "_", PMI_FD)
_OWN_SHELL = re.compile(r"""(plm_[rs]sh_agent"? +)("[^"]*"|\S+)""")
_OWN_INTERFACE = re.compile(r"""((?:oob_tcp|prte)_if_include"? +)\S+""")
# Reserved addresses, which only label the nodes: names would be looked up.
_LABEL = "240.0.{}.{}"


def _label(node_rank: int) -> str:
    return _LABEL.format(*divmod(node_rank, 256)) if node_rank else "localhost"


class _Mpi(Service):
    def __init__(self, context: AgentContext, callbacks: ServiceCallbacks, first: bool) -> None:
        self.ports = [0]  # none is needed, but the nodes' sizes are
        self._context = context
        self._callbacks = callbacks
        self._folders: list[str] = []
        self._listener: socket.socket | None = None
        self._callers: set[socket.socket] = set()
        self._lines: list[Connection[ProxyCall]] = []
        self._proxies: dict[int, tuple[Connection[ProxyCall], dict[str, str]]] = {}
        self._relays: dict[int, Relay] = {}
        self._env: dict[str, str] = {}
        self._pid = 0
        self._output: Stream | None = None
        self._timer = Timer()
        self._launching = False

    def begin(self, rank_info: RankInfo, then: Callable[[list[WorkerExtras]], None]) -> None:
        self._rank_info, self._then = rank_info, then
        self._launching = True
        waited = f"mpirun started no ranks in {_LAUNCH_TIMEOUT:g}s. Check the ports between nodes"
        self._timer = self._context.loop.after(_LAUNCH_TIMEOUT, lambda: self._fail(waited))
        config = self._context.config
        try:
            self._launcher = mpi_launchers.find(config.python, config.command[0], self._context.env)
            self._prepare()
            if not rank_info.membership.node_rank:
                self._start_mpirun()
        except (mpi_launchers.UnusableError, OSError) as error:
            self._fail(str(error))

    def run_shell(self, command: str) -> None:
        if self._launching and not self._pid:
            # mpirun passes on its own node's settings, which a daemon checks against this one.
            shell = shlex.quote(f"{self._folders[0]}/rsh")
            command = _OWN_SHELL.sub(lambda m: f"{m[1]}{shell}", command)
            if self._rank_info.interface and self._chose_interface:
                command = _OWN_INTERFACE.sub(
                    lambda m: f"{m[1]}{self._rank_info.interface}", command
                )
            self._start(["/bin/sh", "-c", command])

    def finished(self, local_rank: int) -> None:
        self.halt()
        self._proxies[local_rank][0].send(Exit())

    def halt(self) -> None:
        if self._output:
            self._output.muted = True  # all that it will say is that we ended it
        self._launching = False
        self._timer.cancel()

    def close(self) -> None:
        self.halt()
        if self._pid:
            for pid in (*processes.descendants(self._pid), -self._pid):
                processes.send(pid, signal.SIGKILL)
        for line in self._lines:
            line.close()
        for relay in self._relays.values():
            relay.close()
        for sock in filter(None, (self._listener, *self._callers)):
            self._context.loop.on_readable(sock.fileno(), None)
            sock.close()
        if self._output:
            self._output.close()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _prepare(self) -> None:
        context, rank_info = self._context, self._rank_info
        folder = tempfile.mkdtemp(prefix="paceline-")
        self._folders.append(folder)
        # Ours to remove, since killed ranks leave their segments; and apart from other nodes'.
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        self._folders.append(tempfile.mkdtemp(prefix="paceline-", dir=in_memory))
        self._listen(folder)
        for role in ("rank", "rsh"):
            words = [sys.executable, "-I", "-S", BOOT, "mpi", f"{folder}/socket", role]
            with open(os.open(f"{folder}/{role}", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
                file.write(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        env = {k: value for k, value in context.env.items() if not k.startswith(_SCHEDULERS)}
        name = "OMPI_MCA_oob_tcp" if self._launcher.major == 4 else "PRTE_MCA_prte"
        self._chose_interface = _may_choose(name, env) and not is_loopback(
            rank_info.membership.address
        )
        if self._chose_interface and rank_info.interface:
            env[f"{name}_if_include"] = rank_info.interface
        folders = [os.path.dirname(self._launcher.path), *os.get_exec_path(env)]
        self._env = {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",  # as most containers do
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            **env,
            "PATH": os.pathsep.join(folders),
            "TMPDIR": folder,
            _PROXY: f"{folder}/rank",
        }

    def _listen(self, folder: str) -> None:
        self._listener = listener = socket.socket(socket.AF_UNIX)
        if processes.LINUX:  # a short way to it, however long TMPDIR is
            fd = os.open(folder, os.O_RDONLY)
            try:
                listener.bind(f"/proc/self/fd/{fd}/socket")
            finally:
                os.close(fd)
        else:
            listener.bind(f"{folder}/socket")
        listener.listen(4096)
        self._context.loop.on_readable(listener.fileno(), lambda: self._accept(listener))

    def _start_mpirun(self) -> None:
        membership, folder = self._rank_info.membership, self._folders[0]
        sizes = [peer.procs for peer in membership.peers]
        with open(f"{folder}/hosts", "w") as file:
            file.write(self._launcher.host_lines(list(map(_label, range(len(sizes)))), sizes))
        words = self._launcher.command(file.name, sizes, f"{folder}/rsh", membership.address)
        # Paths differ between nodes, so each finds its own proxy in a variable.
        self._start([*words, "-wdir", "/", "/bin/sh", "-c", f'exec "${_PROXY}"'])

    def _start(self, command: list[str]) -> None:
        context = self._context
        # Stored and not shown, since it speaks of the proxies. A failed launch quotes it.
        self._output = Stream(context.loop, context.log, "mpi", FOLDED)
        fds = [null_input(), self._output.child_end]
        try:
            self._pid = spawning.spawn(command, self._env, [*fds, fds[1]])
        finally:
            for fd in fds:
                os.close(fd)
        # Other nodes need it when our own ranks are through.
        context.children.lasting.add(self._pid)
        context.children.watch(self._pid, self._exited)

    def _exited(self, code: int) -> None:
        self._pid = 0
        if self._launching:
            self._timer.cancel()
            problem = f"{self._launcher.path} ended with {code} before it had started the ranks"
            self._timer = self._context.loop.after(_SECOND_THOUGHT, lambda: self._fail(problem))

    def _fail(self, problem: str) -> None:
        self.halt()
        tail = self._output.tail.decode(errors="replace") if self._output else ""
        self._callbacks.tell(NodeBroken(problem, "\n".join(tail.splitlines()[-20:])))

    def _accept(self, listener: socket.socket) -> None:
        loop, sock = self._context.loop, listener.accept()[0]

        def greet() -> None:
            loop.on_readable(sock.fileno(), None)
            self._callers.remove(sock)
            fds = socket.recv_fds(sock, 1, 1)[1]
            for fd in fds:
                os.set_inheritable(fd, False)
            line: Connection[ProxyCall] = Connection(
                loop,
                sock,
                parse_call,
                lambda message: self._on_call(line, message, fds),
                lambda _: None,
            )
            self._lines.append(line)

        self._callers.add(sock)
        loop.on_readable(sock.fileno(), greet)

    def _on_call(self, line: Connection[ProxyCall], call: ProxyCall, fds: list[int]) -> None:
        if isinstance(call, RankStarted) and self._launching:
            self._on_rank(line, call.env, fds)
        elif isinstance(call, RankStarted):
            for fd in fds:
                os.close(fd)
        else:  # this node's own ranks may be running by now
            words = call.words
            labels = {_label(rank): rank for rank in range(self._rank_info.membership.nodes)}
            at = next(at for at, word in enumerate(words) if word in labels)
            command = " ".join(words[at + 1 :])  # quoted for a shell, as ssh expects
            self._callbacks.tell(RunShell(labels[words[at]], command))
            line.send(Exit())

    def _on_rank(self, line: Connection[ProxyCall], env: dict[str, str], fds: list[int]) -> None:
        rank_info = self._rank_info
        added = {k: v for k, v in env.items() if self._env.get(k) != v and k not in _NOT_PASSED_ON}
        for transport in ("vader", "sm"):
            added[f"OMPI_MCA_btl_{transport}_backing_directory"] = self._folders[1]
        rank = env.get("OMPI_COMM_WORLD_RANK") or env.get("PMI_RANK", "")
        local_rank = int(rank) - rank_info.rank if rank.isdigit() else -1
        self._proxies[local_rank] = (line, added)
        for fd in fds:
            abort = functools.partial(self._callbacks.abort, local_rank)
            self._relays[local_rank] = Relay(self._context.loop, fd, abort)
        if local_rank not in range(rank_info.procs):
            self._fail(f"mpirun put rank {rank} on the wrong node. Unset your mapping settings")
        elif len(self._proxies) == rank_info.procs:
            self._launching = False
            self._timer.cancel()
            self._then(list(map(self._addition, range(rank_info.procs))))

    def _addition(self, local_rank: int) -> WorkerExtras:
        relay = self._relays.get(local_rank)
        return WorkerExtras(
            self._proxies[local_rank][1], {PMI_FD: relay.hand_out()} if relay else {}
        )


def _may_choose(prefix: str, env: dict[str, str]) -> bool:
    """Open MPI refuses a list of interfaces to use beside one to avoid."""
    return f"{prefix}_if_include" not in env and f"{prefix}_if_exclude" not in env


def _variables(rank_info: RankInfo) -> dict[str, str]:
    membership = rank_info.membership
    if membership.nodes == 1:
        return {}
    chosen = {
        "FI_TCP_IFACE": rank_info.interface,
        # The name that MPICH would give its peers is our label for the node.
        "MPIR_CVAR_CH3_INTERFACE_HOSTNAME": membership.peers[membership.node_rank].address,
    }
    if _may_choose("OMPI_MCA_btl_tcp", dict(rank_info.inherited)):
        chosen["OMPI_MCA_btl_tcp_if_include"] = rank_info.interface
    if len({peer.address for peer in membership.peers}) < membership.nodes:
        chosen["OMPI_MCA_coll"] = "^han"  # it deadlocks where two nodes are one machine
    return rank_info.unless_set(chosen)


FRAMEWORK = Framework(_variables, service=_Mpi)
