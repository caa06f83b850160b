"""The template's process: imports once, then forks workers on request."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import shutil
import socket
import sys
import time
from random import Random
from typing import Callable, NoReturn

from ..imports.module_origin import ModuleOrigins, namespace, top_level
from ..system.channel import Channel, move_away
from . import after_fork, messages, plan
from .freshness import Freshness, site_digest
from .observer import Observer
from .prediction import predict
from .preloaded import Preloaded

_CARRIER_FD = 5
_FDS_PER_WORKER = 7
_JUST_BUILT = 0.1


def serve(channel: Channel, at_exit: list[Callable[[], None]]) -> Preloaded:
    """Return in each worker, and never in the template."""
    build = channel.receive(messages.parse_build)
    os.environ.pop(after_fork.PADDING, None)
    after_fork.set_title("paceline: template")
    # A worker's own descriptors go here, so no other may come to lie on these numbers.
    carrier = socket.socket(fileno=move_away(_CARRIER_FD))
    for number in range(3, _FDS_PER_WORKER):
        os.dup2(0, number, inheritable=False)
    # Collecting while importing frees next to nothing, and costs a tenth of the time.
    gc.disable()
    preloaded, generators = _build(channel, build)
    fresh_until = time.monotonic() + _JUST_BUILT
    # A collection would write to every object, and so copy every page into every worker.
    gc.freeze()
    gc.enable()
    if not build.trial:  # taking the libraries apart at exit can outlast a short measurement
        at_exit.append(gc.unfreeze)
    while True:
        request = channel.receive(messages.parse_request)
        if isinstance(request, messages.CheckFreshness):
            if time.monotonic() > fresh_until and (change := preloaded.freshness.change()):
                _give_up(channel, messages.Stale(change))
            fresh_until = 0
            channel.send(messages.Fresh())
            continue
        lines = [socket.recv_fds(carrier, 1, 1)[1][0] for _ in range(request.workers)]
        index = _fork(channel, len(lines))
        own = None if index is None else lines.pop(index)
        for fd in lines:
            os.close(fd)
        if own is not None:
            carrier.close()
            os.close(channel.fd)
            after_fork.reseed(generators)
            _stand_by(own)
            return preloaded


def _stand_by(line: int) -> None:
    """Wait, as a spare, for the descriptors that make this process a worker."""
    after_fork.set_title("paceline: spare worker")
    with socket.socket(fileno=line) as sock:
        fds = socket.recv_fds(sock, 1, _FDS_PER_WORKER)[1]
    if len(fds) < _FDS_PER_WORKER:
        os._exit(0)
    after_fork.take_descriptors(fds)
    after_fork.restart_the_log_clock()


def _give_up(channel: Channel, why: messages.Result) -> NoReturn:
    channel.send(why)
    os._exit(0)  # libraries' exit handlers are for workers


def _build(channel: Channel, build: messages.Build) -> tuple[Preloaded, list[Random]]:
    origins = ModuleOrigins()
    if shadowed := origins.shadowed():
        name = top_level(shadowed[0])
        _give_up(channel, messages.Refusal(f"your own module {name} hides the standard one"))
    site = site_digest(origins)
    left_out = build.left_out if site == build.site else {}
    channel.send(messages.SiteDigest(site))
    varying = set(build.varying)
    if build.steps is None:
        prediction = predict(build.command, origins, varying, build.opening)
        steps, own_packages = prediction.steps, prediction.own_packages
        channel.send(prediction)
    else:
        steps, own_packages = build.steps, build.own_packages
        for folder in own_packages.values():
            origins.count_as_installed(folder)
    steps = plan.without(steps, left_out)
    uses = {*build.uses, *plan.used_by_the_script(steps)}
    observer = Observer(
        origins,
        varying,
        left_out,
        uses,
        own_packages,
        lambda path: channel.send(messages.FolderMade(path)),
    )
    observer.run(steps, lambda module: channel.send(messages.Loading(module)))
    journal = observer.journal
    if journal.unsafe_modules:
        for path in observer.identity.temporary:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)
        if observer.variation.refusal:
            _give_up(channel, messages.Refusal(observer.variation.refusal, of_any_plan=True))
        blamed, rest = observer.verdict()
        found_unsafe = messages.FoundUnsafe(
            unsafe_modules={
                name: found for name, found in journal.unsafe_modules.items() if found.reason
            },
            left_out=blamed,
            seconds=sum(journal.seconds.get(name, 0) for name in blamed if name not in left_out),
            steps=rest,
            files=observer.own_packages.unsafe_files(),
        )
        _give_up(channel, found_unsafe)
    if observer.refusal:
        _give_up(channel, messages.Refusal(observer.refusal))

    files = {name: observer.tracer.files.get(name, set()) for name in journal.imports}
    loaded = 0
    for name, read in files.items():
        if isinstance(file := namespace(sys.modules.get(name)).get("__file__"), str):
            read.add(file)
            loaded += 1
    freshness = Freshness(origins, site, files)
    generators = [g for reference in observer.variation.generators.values() if (g := reference())]
    preloaded = Preloaded(journal, steps, origins, observer.patches, freshness)
    channel.send(messages.Built(loaded, preloaded.packages, observer.own_module))
    return preloaded, generators


def _fork(channel: Channel, count: int) -> int | None:
    """Return its index in each new process, and None in the template.

    A process in between forks them and exits, so that they become the agent's children.
    """
    read_end, write_end = os.pipe()
    intermediate = os.fork()
    if not intermediate:
        os.close(read_end)
        pids = []
        try:
            for index in range(count):
                pid = os.fork()
                if not pid:
                    os.close(write_end)
                    os.setsid()
                    return index
                pids.append(pid)
        except OSError:
            pass  # the agent sees that some are missing
        os.write(write_end, json.dumps(pids).encode())
        os._exit(0)
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(intermediate, 0)
    channel.send(messages.Forked(json.loads(answer)))
    return None
