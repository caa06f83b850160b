"""The agent's process: `boot.py agent CONFIG [LAUNCHER_FD]`."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import resource
import signal
import socket
import sys
import time
from typing import TYPE_CHECKING

from . import compile_cache, platforms, remote_control
from .context import AgentContext, null_input
from .decisions.hangs import Timeouts
from .decisions.policy import RestartLimits
from .decisions.rules import Rules
from .formats import events
from .formats.agent_config import AGENT_KILLED, FAILED, NOTIFY_VARIABLE, TOKEN_VARIABLE, AgentConfig
from .formats.commands import BY_SIGNAL
from .formats.electors import Address
from .formats.numbered_lines import LineNumberer
from .formats.protocol import Verdict
from .formats.reports import LAUNCHER_KILLED
from .frameworks import Framework, catalogue, foreign, torch
from .logs.masking import SecretMask
from .logs.writer import Log
from .node import Ending, Left, Node, as_event
from .platforms import MisplacedError
from .script import Script
from .state.store import spares
from .state.store.keeper import SnapshotKeeper
from .system import cleaners, devices, folder_lock, guard, network, processes
from .system.checkpoint_locks import CheckpointLocks
from .system.folder_lock import FolderLock
from .system.loop import EventLoop
from .tracker_runs import OpenTrackerRuns
from .transport.credentials import Credentials
from .transport.link import LinkConfig
from .transport.server import AdmissionPolicy
from .workers import last_state
from .workers.resume_from import CheckpointFinder
from .workers.worker_spec import WorkerSpecs

if TYPE_CHECKING:
    from .notices.outlet import Notices
    from .saved_files.backup import Backups

_FDS_PER_WORKER = 15
_TIME_FOR_NOTICES, _TIME_IN_A_HURRY = 10.0, 2.0


def main(arguments: list[str]) -> None:
    config = AgentConfig.read(arguments[0])
    launcher = int(arguments[1]) if arguments[1:] else None
    if config.platform_config:
        config = _resolve_or_exit(config, os.path.dirname(os.path.abspath(arguments[0])))
    config = config.with_secrets(os.environ)
    _keep_descriptors_to_ourselves()
    guard_pipe = guard.split(tuple(BY_SIGNAL))
    adopts_orphans = processes.adopt_orphans()

    loop = EventLoop()
    token = os.environ.pop(TOKEN_VARIABLE, None) or None
    env = {**os.environ, **config.env}
    log, platform_config = _open_log(loop, config, env, launcher), config.platform_config
    if platform_config and (verdict := remote_control.stored_verdict(platform_config)):
        log.close(as_event(verdict))
        sys.exit(remote_control.exit_status(verdict))
    if config.python not in (None, sys.executable) and not (config.node_rank or platform_config):
        log.note(f"the workers' Python is {config.python}")
    if config.framework_reason and not config.node_rank:
        log.note(f"framework {config.framework}: {config.framework_reason}")
    found = devices.assumed(env)
    log.event(events.NodeStarted(name=config.name, hardware=devices.describe(found), recaps=True))
    procs = _count_workers(config, found, log)
    _warn_of_too_few_cpus(procs, found, log)
    children, framework = processes.Children(loop), catalogue.load(config.framework)
    context = AgentContext(
        loop=loop,
        log=log,
        children=children,
        config=config,
        procs=procs,
        env=env,
        adopts_orphans=adopts_orphans,
        devices=found.ids,
        began=time.time(),
        snapshots=SnapshotKeeper(procs, config.output_dir, spares.folders(config)),
        checkpoint_locks=CheckpointLocks(folder_lock.job_id(config), config.run_id),
        script=Script(config),
        tracker_runs=OpenTrackerRuns(),
    )
    notices = _notices_for(context)
    _settle_variables(context, framework)
    _make_room_for(_descriptors_needed(context))
    backups = _restore_or_exit(context)

    control, kept = None, last_state.Kept()
    tells_of_the_ending, has_time = bool(config.coordinates), True
    folder = FolderLock(config, agent=os.urandom(6).hex())
    try:
        listener = _claim_the_address(config)
    except OSError as error:
        where = network.endpoint(config.host, config.port)
        reason = f"cannot listen on {where}: {os.strerror(error.errno or 0)}. Choose another port"
        ending: Ending = Left("failed", 2, reason)
    else:
        node = _make_node(context, framework, listener, token, folder, notices)
        _listen(loop, node, guard_pipe, launcher)
        if platform_config:
            control = remote_control.RemoteControl(context, node, platform_config)
            loop.on_signal(signal.SIGTERM, control.on_sigterm)
        if backups:
            node.on_start = backups.follow
        ending = _run(context, node, notices.courier if notices else [])
        tells_of_the_ending, has_time = node.tells_of_the_ending, node.has_time_to_save
        kept = last_state.keep(context, ending.state, has_time)
        if isinstance(ending, Verdict) or not config.allows_takeover:
            for problem in context.tracker_runs.end(ending.state, config.python, env):
                log.warn(problem)
    if config.epilogue:
        _run_the_epilogue([*config.epilogue, ending.state], log)
    lost_files = backups.close() if backups else ""
    folder.release()
    last_event = as_event(ending, **kept._asdict(), lost_files=lost_files)
    if notices:
        patience = _TIME_FOR_NOTICES if has_time else _TIME_IN_A_HURRY
        notices.close(last_event if tells_of_the_ending else None, patience)
    log.close(last_event)
    sys.exit(control.close(ending) if control else remote_control.exit_status(ending))


def _notices_for(context: AgentContext) -> Notices | None:
    """The address is none of the workers' business."""
    config, url = context.config, context.env.pop(NOTIFY_VARIABLE, None)
    url = url if NOTIFY_VARIABLE in config.secrets else None
    if not (url or config.on_event):
        return None
    from .notices.outlet import Notices

    return Notices(context, url)


def _run(context: AgentContext, node: Node, spared: list[int]) -> Ending:
    reserve = [null_input() for _ in range(8)]  # it takes descriptors to find our descendants
    try:
        try:
            context.loop.run()
        finally:
            for fd in reserve:
                os.close(fd)
        cleaners.wait_for_all()
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        reason = (
            f"out of file descriptors: {context.procs} workers need about "
            f"{_descriptors_needed(context)}, and the limit is {limit}. Raise `ulimit -Hn`, or "
            "use fewer workers"
        )
        return Left("failed", 1, reason)
    finally:
        processes.kill_descendants(spare=spared)
    assert node.ending
    return node.ending


def _descriptors_needed(context: AgentContext) -> int:
    return 256 + context.procs * _FDS_PER_WORKER + 3 * context.config.max_nodes


def _open_log(
    loop: EventLoop, config: AgentConfig, env: dict[str, str], launcher: int | None
) -> Log:
    mask = SecretMask(env.get(name, "") for name in config.secrets)
    if not (config.platform_config and config.platform_config.to_stdout):
        return Log(loop, config.log, launcher, mask)
    log = Log(loop, None, os.dup(1), mask)
    if folder := config.platform_config.log_copies:
        log.copy_to(folder, f"node-{config.node_rank}-{time.time():.0f}")
    if config.platform_config.numbered:
        numberer = LineNumberer(f"{config.node_rank}.{time.time_ns() // 1000:014x}")
        log.number_lines = numberer.number_lines
    return log


def _run_the_epilogue(command: list[str], log: Log) -> None:
    import subprocess

    done = subprocess.run(command, capture_output=True, errors="replace")
    for line in (done.stdout + done.stderr).splitlines()[:20]:
        log.warn(line)


def _resolve_or_exit(config: AgentConfig, folder: str) -> AgentConfig:
    try:
        return remote_control.resolve_on_node(config, folder)
    except (OSError, MisplacedError) as error:
        print(f"paceline: this node cannot start: {error}", file=sys.stderr)
        sys.exit(FAILED)


def _restore_or_exit(context: AgentContext) -> Backups | None:
    platform = context.config.platform_config
    if not (platform and platform.backs_up):
        return None
    from .saved_files import backup

    try:
        return backup.open_for(context)
    except OSError as error:
        reason = f"cannot bring back what the job saved beside its code: {error}"
        context.log.close(as_event(Left("failed", 1, reason)))
        sys.exit(FAILED)


def _settle_variables(context: AgentContext, framework: Framework) -> None:
    config, env = context.config, context.env
    env.update({**framework.defaults, **env, **torch.job_variables(config, context.procs, env)})
    if compile_cache.VARIABLE not in env and (
        cache := compile_cache.claim(config, context.log.warn)
    ):
        env[compile_cache.VARIABLE] = cache
    for name in WorkerSpecs(context, framework).varying():
        env.pop(name, None)
    if not config.torchrun:
        for name in [name for name in env if name.startswith(foreign.DROPPED)]:
            if name not in config.env and not name.startswith("PMIX_MCA_"):
                del env[name]
        several = context.procs > 1 or config.max_nodes > 1
        if several and config.python is None and config.framework not in ("horovod", "mpi"):
            from .frameworks.horovod import TRIPWIRE  # in a Python worker, the runner sees to it

            env.update({**TRIPWIRE, **env})


def _claim_the_address(config: AgentConfig) -> socket.socket | None:
    """Node rank 0 coordinates; with no ranks, whoever owns the address and binds it first."""
    if config.coordinates is not None:
        return network.listen(config.host, config.port) if config.coordinates else None
    try:
        return network.listen(config.host, config.port) if network.is_ours(config.host) else None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise


def _credentials(context: AgentContext, token: str | None) -> Credentials:
    script = None
    if token is None:
        from .transport.script_versions import ScriptVersions

        script = ScriptVersions(context.config, context.env)
    return Credentials(token, script, folder_lock.job_id(context.config))


def _make_node(
    context: AgentContext,
    framework: Framework,
    listener: socket.socket | None,
    token: str | None,
    folder: FolderLock,
    notices: Notices | None,
) -> Node:
    config, is_first = context.config, listener is not None
    if is_first and token is None and not network.is_loopback(config.host):
        context.log.warn(
            f"port {config.port} is open to the network with no token. Set one {TOKEN_VARIABLE} on "
            "all nodes, so that nobody else who has the script can join or stop the job"
        )
    others, platform = platforms.other_nodes(config), config.platform_config
    if listener is None and config.allows_takeover:
        is_apart = platform and platform.is_on_users_hosts and not network.is_ours(config.host)
        listener = _listen_as_a_successor(config, on_the_jobs_port=bool(others or is_apart))
    link = LinkConfig(
        home=Address(config.host, config.port),
        rules=_rules(config),
        admission=AdmissionPolicy(
            job=config.job,
            credentials=_credentials(context, token),
            own_id=folder.agent,
            node_timeout=config.node_timeout,
            framework=config.framework,
            expects_probes=platform is not None and platform.expects_probes,
        ),
        listener=listener,
        is_first=is_first,
        others=others if is_first else [],
        warn=context.log.warn,
        find_checkpoint=CheckpointFinder(context).newest,
        claimants=folder.claimants,
    )
    return Node(context, framework, link, folder, notices)


def _listen_as_a_successor(config: AgentConfig, on_the_jobs_port: bool) -> socket.socket:
    """A pod or a host has the job's port to itself. Elsewhere another agent may need it."""
    if on_the_jobs_port:
        with contextlib.suppress(OSError):
            return network.listen(config.host, config.port)
    return network.listen(config.host, 0)


def _rules(config: AgentConfig) -> Rules:
    platform = config.platform_config
    max_restarts = None if config.restarts_by_progress else config.max_restarts
    return Rules(
        config.min_nodes,
        config.max_nodes,
        RestartLimits(max_restarts, config.restart_delay, config.hold, config.on_divergence),
        Timeouts(config.hang_timeout, config.start_timeout, config.learns_hang_timeout),
        time_limit=config.time_limit,
        join_timeout=config.join_timeout,
        last_call=config.last_call,
        checks_health=config.health_check is not None,
        allows_takeover=config.allows_takeover,
        expects_newcomers=config.independent and platform is None,
        is_requeued=platform is not None and platform.requeues,
    )


def _keep_descriptors_to_ourselves() -> None:
    for name in os.listdir("/dev/fd"):
        if int(name) > 2:
            with contextlib.suppress(OSError):
                os.set_inheritable(int(name), False)


def _make_room_for(descriptors: int) -> None:
    """Raise the open-file limit only when we must, since the workers inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < descriptors:
        wanted = descriptors if hard < 0 else min(descriptors, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _count_workers(config: AgentConfig, found: devices.Devices, log: Log) -> int:
    count = len(found.ids)
    if config.procs is None:
        is_granted = os.environ.get("SLURM_GPUS_ON_NODE") == str(count)
        if count > 1 and not (found.has_a_driver or is_granted):
            log.warn(
                f"{found.source}, but this machine has no GPU driver, so one worker starts. To "
                "start more, give --procs"
            )
            return 1
        return max(count, 1)
    if 0 < count < config.procs:
        gpus = "1 GPU" if count == 1 else f"{count} GPUs"
        log.warn(
            f"{config.procs} workers, but only {gpus} ({found.source}). "
            f"Use --procs {count} unless the script shares devices on purpose"
        )
    return config.procs


def _warn_of_too_few_cpus(procs: int, found: devices.Devices, log: Log) -> None:
    """Unless its site says otherwise, Slurm gives a job one CPU, however many GPUs it has."""
    cpus = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if found.ids and cpus.isdecimal() and int(cpus) < procs:
        log.warn(f"{procs} workers, but Slurm gave this node only {cpus} of its CPUs. Ask for more")


def _listen(loop: EventLoop, node: Node, guard_pipe: int, launcher: int | None) -> None:
    for number, command in BY_SIGNAL.items():
        loop.on_signal(number, functools.partial(node.obey, command))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, BY_SIGNAL)

    def when_closed(fd: int, reason: str, whole_job: bool) -> None:
        def closed() -> None:
            loop.on_readable(fd, None)
            node.abandon(reason, whole_job)

        loop.on_readable(fd, closed)

    when_closed(guard_pipe, AGENT_KILLED, whole_job=False)
    if launcher is not None:
        when_closed(launcher, LAUNCHER_KILLED, whole_job=True)
