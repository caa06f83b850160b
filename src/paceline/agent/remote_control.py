"""An agent's dealings with the platform that a back end started it on."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any

from . import platforms
from .context import AgentContext
from .decisions.succession import MARGIN
from .formats import codec, events
from .formats.agent_config import DISPLACED, DROPPED, FAILED, ORPHANED, AgentConfig, PlatformConfig
from .formats.commands import BY_LINE, Command
from .formats.memory import RestartHistory
from .formats.protocol import JobCounters, Verdict
from .node import Ending, Left, Node
from .platforms import shared_disk
from .system import network

_SAVE_EVERY = 30.0
_VERDICT_LIMIT = 1000
_TIME_TO_TAKE_OVER = MARGIN + 5
_STORED_COUNTERS = ("coordinator", "attempt", "round", "restarts", "elapsed", "is_decided")
_parse_memory = codec.parser(RestartHistory)


def resolve_on_node(config: AgentConfig, folder: str) -> AgentConfig:
    """Fill in what only the node can know, and enter the job's folder.

    Paths in the config are relative to `folder`, which holds it.
    """
    assert config.platform_config
    has_a_workdir = bool(config.platform_config.workdir)
    paths = ("workdir", "control", "counters", "private")
    absolute = {name: os.path.join(folder, getattr(config.platform_config, name)) for name in paths}
    platform_config = PlatformConfig(**{**config.platform_config._asdict(), **absolute})
    if config.platform_config.private:
        with open(platform_config.private, encoding="utf-8") as file:
            os.environ.update(json.load(file))
    config = config.with_secrets(os.environ)
    has_its_own_config = bool(config.name)  # as over SSH
    if not has_its_own_config:
        config = _find_our_place(config, platform_config, folder)
    if has_a_workdir:
        os.chdir(platform_config.workdir)
        os.environ["PWD"] = platform_config.workdir
    for path, target in platform_config.links.items():
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)
        elif not os.path.samefile(path, target):
            raise platforms.MisplacedError(f"the image has its own {path}. Mount it elsewhere")
    if not has_its_own_config:
        platform = platform_config.platform
        os.environ.update(platforms.expected_variables(platform, config.command, os.environ))
    output_dir = os.path.join(folder, config.output_dir)
    os.makedirs(output_dir, exist_ok=True)
    return config._replace(
        platform_config=platform_config,
        output_dir=output_dir,
        cache_dir=os.path.normpath(os.path.join(folder, config.cache_dir)),
        log=os.path.join(folder, config.log),
    )


def _find_our_place(
    config: AgentConfig, platform_config: PlatformConfig, folder: str
) -> AgentConfig:
    platform = platform_config.platform
    site: platforms.NodeLocation | None
    if platform_config.meets_on_disk:
        site = shared_disk.meet(folder, config, lambda: bool(stored_verdict(platform_config)))
    else:
        site = platforms.locate(platform, os.environ)
    if site is None and config.max_nodes > 1:
        raise platforms.MisplacedError(f"{platform} did not say which node this is")
    rank = site.node_rank if site else 0
    if rank is None:
        raise platforms.MisplacedError("this pod's name does not say which node it is")
    if site and config.max_nodes > 1:
        config = config._replace(host=site.host, port=site.port or config.port)
    return config._replace(
        name=platforms.node_name(os.environ),
        coordinates=rank == 0,
        node_rank=rank,
        # Each agent numbers its events from 0, so one that is started again needs a new log.
        log=f"{config.log}-{site.life if site else 0:04}-{rank}",
    )


def stored_verdict(platform_config: PlatformConfig) -> Verdict | None:
    """Of an earlier life, if the platform has started a job again that was over."""
    stored = _stored(platform_config).get("verdict")
    return Verdict(stored["state"], stored["exit_code"], stored["reason"]) if stored else None


def _stored(platform_config: PlatformConfig) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError), open(platform_config.counters) as file:
        return dict(json.load(file))
    return {}


class RemoteControl:
    """Takes commands from a file, which a client appends to, and keeps the job's counters."""

    def __init__(self, context: AgentContext, node: Node, platform_config: PlatformConfig) -> None:
        self._context = context
        self._node = node
        self._platform_config = platform_config
        self._first = bool(context.config.coordinates)
        self._retiring = platform_config.retiring
        self._save_at = time.monotonic() + _SAVE_EVERY
        self._taken = 0
        stored = _stored(platform_config)
        with contextlib.suppress(TypeError, KeyError):
            node.resume(JobCounters(**stored["past"]))
        with contextlib.suppress(KeyError, codec.MalformedError):
            node.resume(node.counters()._replace(memory=_parse_memory(stored["memory"])))
        if self._first and platform_config.announces:
            context.log.event(
                events.FirstNodeAddress(addresses=network.own_addresses(), port=context.config.port)
            )
        node.on_new_counters = self._on_new_counters
        # Of what an earlier life was told, only a stop still holds.
        self._carry_out([command for command in self._new_commands() if command.is_a_stop])
        self._poll()

    def on_sigterm(self) -> None:
        self._carry_out(self._new_commands())
        self._node.leave(preempted=not self._retiring)

    def close(self, ending: Ending) -> int:
        """Return the exit status."""
        verdict = ending if isinstance(ending, Verdict) else None
        has_led = self._node.ended_as_the_coordinator
        if has_led or not self._platform_config.shares_counters:
            self._save(verdict)
        if self._platform_config.requeues:
            self._tell_the_batch_script(ending if verdict and has_led and not self._first else None)
        if self._platform_config.verdict_file and ending.state != "succeeded":
            self._tell_the_platform(self._platform_config.verdict_file, ending)
        # The first node's log matters most. It ends last after a success, else first.
        outlasts = self._first == (ending.state == "succeeded")
        if verdict and outlasts and self._context.config.max_nodes > 1:
            time.sleep(self._platform_config.linger)
        if not verdict and self._is_orphaned():
            return ORPHANED
        if not verdict and self._node.dropped and ending.state == "failed":
            return DROPPED
        return exit_status(ending)

    def _on_new_counters(self) -> None:
        leads = self._node.link.speaks_for_the_job
        if leads or not self._platform_config.shares_counters:
            self._save(None)
        if leads:
            # A successor may not have read yet that the job is to stop.
            self._carry_out(self._new_commands())

    def _tell_the_batch_script(self, verdict: Ending | None) -> None:
        """`verdict`: a successor's. The script knows only the first node's exit status."""
        folder = os.path.dirname(self._platform_config.control)
        with contextlib.suppress(OSError):
            if self._node.dropped and self._node.dropped.is_the_nodes_fault:
                with open(f"{folder}/excluded", "a") as file:
                    print(os.environ.get("SLURMD_NODENAME", self._context.config.name), file=file)
            if verdict:
                with open(f"{folder}/status", "w") as file:
                    print(exit_status(verdict), file=file)

    def _tell_the_platform(self, path: str, ending: Ending) -> None:
        cause, words = self._node.last_failure, [ending.state, ending.reason]
        if cause and ending.state == "failed":
            if cause.rank is not None:
                words.append(f"rank {cause.rank}")
            words.append(cause.message)
        text = self._context.log.mask.text(": ".join(filter(None, words)))
        with contextlib.suppress(OSError), open(path, "ab") as file:
            if not file.tell():  # else the script has had its say
                file.write(text.encode(errors="replace")[:_VERDICT_LIMIT])

    def _is_orphaned(self) -> bool:
        limit = self._context.config.node_timeout + _TIME_TO_TAKE_OVER
        return self._platform_config.abandons and self._node.alone_for() > limit

    def _poll(self) -> None:
        self._carry_out(self._new_commands())
        leads = self._node.link.speaks_for_the_job
        if leads and time.monotonic() > self._save_at:
            self._save(None)
        if self._is_orphaned():
            self._node.leave(preempted=False, reason="the first node was lost")
        pause = 0.05
        if self._platform_config.shares_control:  # thousands must not hammer a shared disk
            pause = 0.25 if leads or self._first else 2.0
        self._context.loop.after(pause, self._poll)

    def _new_commands(self) -> list[Command]:
        try:
            with open(self._platform_config.control, errors="replace") as file:
                lines = file.read().split("\n")[:-1]
        except OSError:
            return []
        new, self._taken = lines[self._taken :], len(lines)
        return [BY_LINE[line] for line in new if line in BY_LINE]

    def _carry_out(self, commands: list[Command]) -> None:
        leads = self._node.link.leads
        for command in commands:
            self._retiring = self._retiring or command is Command.RETIRING
            if command is Command.TIME_IS_UP and leads:
                self._context.log.note(
                    "the allocation's time is nearly up, so the workers save, and the job goes on "
                    "in a new allocation"
                )
            if command is not Command.STACKS or leads or not self._platform_config.shares_control:
                self._node.obey(command)

    def _save(self, verdict: Verdict | None) -> None:
        counters, path = self._node.counters(), self._platform_config.counters
        self._save_at = time.monotonic() + _SAVE_EVERY
        partial = f"{path}.{os.getpid()}"
        past = {name: getattr(counters, name) for name in _STORED_COUNTERS}
        more = {"memory": codec.to_json(counters.memory), "verdict": codec.to_json(verdict)}
        with contextlib.suppress(OSError):
            with open(partial, "w") as file:
                json.dump({"past": past, **more}, file)
            os.replace(partial, path)


def exit_status(ending: Ending) -> int:
    """A job that was stopped must not be started again either, so to the platform it failed."""
    if ending.state == "succeeded":
        return 0
    return DISPLACED if isinstance(ending, Left) and ending.state == "stopped" else FAILED
