"""A Python worker or the template: `boot.py python SCRIPT ARGS...`."""

from __future__ import annotations

import atexit
import faulthandler
import functools
import os
import sys
import time
from typing import TYPE_CHECKING, Callable

from .. import stacks
from ..formats.worker_messages import (
    BecomeTemplate,
    Finished,
    FromWorker,
    RunScript,
    parse_greeting,
    parse_run_script,
)
from ..imports.module_origin import ModuleOrigins, OwnPackage
from ..libraries import catalogue
from ..system.channel import Channel, move_away
from . import ending, fresh_children, own_files, script, seeds, sigterm, spawn_entry
from .hooks import Hooks
from .locks import LockWatch
from .probe import Probe
from .recorder import Recorder
from .resuming import Resuming
from .stale_files import EarlierAttempts

if TYPE_CHECKING:
    from ..template.preloaded import Preloaded

LIFELINE_FD, CHANNEL_FD, FAULTS_FD, MEMORY_FD = 3, 4, 5, 6


def main(command: list[str]) -> None:
    exit_handlers: list[Callable[[], None]] = []
    atexit.register(_call_each, exit_handlers)  # registered first, so run last
    channel = Channel(CHANNEL_FD)
    greeting = channel.receive(parse_greeting)
    sys.meta_path.append(OwnPackage())
    preloaded = None
    if isinstance(greeting, BecomeTemplate):
        from ..template import after_fork  # before the user's folder is on sys.path
        from ..template.main import serve

        script.arrange(command)
        title = after_fork.title()
        preloaded = serve(channel, exit_handlers)  # returns in a worker only
        after_fork.set_title(*title)
        channel = Channel(CHANNEL_FD)
        greeting = channel.receive(parse_run_script)
        after_fork.take_variables(greeting.variables)
    else:
        script.arrange(command)
        for name in ModuleOrigins().shadowed():
            del sys.modules[name]  # we loaded the standard one; the script must get its own
    _work(command, channel, greeting, preloaded, exit_handlers)


def _call_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _work(
    command: list[str],
    channel: Channel,
    greeting: RunScript,
    preloaded: Preloaded | None,
    exit_handlers: list[Callable[[], None]],
) -> None:
    pid = os.getpid()

    def tell(message: FromWorker) -> None:
        if os.getpid() == pid:  # a child that the script forked does not speak for it
            channel.send(message)

    move_away(LIFELINE_FD)
    faults = move_away(FAULTS_FD)
    faulthandler.enable(faults)
    faulthandler.register(stacks.DUMP_SIGNAL, faults, all_threads=False)
    sigterm.watch(channel, tell)
    locks = LockWatch(greeting.locks)
    probe = vars(sys.modules["_paceline"])["probe"] = Probe(channel, tell)
    resuming = probe.resuming = Resuming(greeting, move_away(MEMORY_FD), tell, probe.losses)

    ending.secrets[:] = greeting.secrets
    earlier = EarlierAttempts(greeting.first_attempt_at, time.time())
    if greeting.local_rank and "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = _skip_breakpoint

    unseeded = list(seeds.give(greeting.resume.first_seed, int(os.environ.get("RANK", 0))))
    recorder = Recorder(channel, tell, greeting.advice, preloaded)
    # They may differ from the template's. Set now, so that it counts as a change.
    sys.argv[1:] = greeting.command[2 if command[0] == "-m" else 1 :]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = ["-u", *greeting.command]

    compares_code = greeting.local_rank == 0 and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"

    def tell_own_files() -> None:
        if compares_code:
            tell(own_files.loaded())

    def stepped() -> None:
        probe.stepped()
        locks.stepped()
        resuming.time_the_first_step()
        if probe.steps.count == 1:
            recorder.settle()
            tell_own_files()
            probe.check_for_distribute()

    hooks = Hooks(greeting, tell, stepped, resuming, probe)
    has_succeeded = False

    def finish() -> None:
        if os.getpid() == pid:
            probe.retire()
            keeps_the_store = has_succeeded and hooks.store_keeper.is_needed
            tell(Finished(keeps_the_store))
            if keeps_the_store:
                hooks.store_keeper.serve(probe.wait_for_release)

    exit_handlers.insert(0, finish)
    for module, hook in unseeded:
        recorder.when_loaded(module, hook)
    for module in catalogue.ADAPTERS:
        recorder.when_loaded(module, functools.partial(catalogue.attach, hooks, module))
    recorder.when_loaded(spawn_entry.MODULE, lambda: spawn_entry.install(probe.spawned))
    for module in fresh_children.MODULES:
        equip = functools.partial(fresh_children.equip, module, faults, greeting.locks)
        recorder.when_loaded(module, equip)

    tell_own_files()
    failure: BaseException | None = None
    try:
        script.run(command)
    except BaseException as error:
        failure = error
    if os.getpid() == pid and not ending.is_failure(failure):
        try:
            _call_each(probe.last_checks)
        except Exception as error:
            failure = error
    recorder.stop()
    ours = os.getpid() == pid
    if ours and failure and ending.is_failure(failure):
        resuming.after_an_error(failure)
        probe.tell_how_far(stacks.of_error(failure))
        hooks.failed()
    elif ours:
        has_succeeded = True
        probe.losses.close()
        hooks.succeeded()
        tell_own_files()
        tell(probe.whereabouts.after_success(asked_to_exit=failure is not None))

    def tell_where_it_waited(error: BaseException) -> None:
        """After the report: reading the recorder takes a moment, which a restart need not wait."""
        if ours and ending.is_a_lost_peer(error):
            tell(probe.whereabouts.after_a_lost_peer(error))

    if isinstance(failure, SystemExit):
        code = failure.code
        if ours:
            ending.exited(channel, failure, probe.spawned, earlier)
            tell_where_it_waited(failure)
        del failure  # its frames hold the script's objects, whose finalisers must run
        sys.exit(code)
    if failure is not None:
        status = ending.raised(channel if ours else None, failure, probe.spawned, earlier)
        tell_where_it_waited(failure)
        sys.exit(status)
    if ours:
        probe.check_for_distribute()
        ending.done(channel)


def _skip_breakpoint(*_: object, **__: object) -> None:
    print("breakpoint() skipped: only local rank 0 has standard input", file=sys.stderr)
