"""What each of a node's workers is started with in one attempt."""

from __future__ import annotations

import contextlib
import os
import string
from typing import NamedTuple

from ..context import AgentContext
from ..formats.agent_config import AgentConfig
from ..formats.protocol import Membership
from ..frameworks import Framework, RankInfo, foreign, torch
from ..logs.torchrun_logs import LogTree, Sinks, one_file

_DEVICES = "CUDA_VISIBLE_DEVICES"


class WorkerSpec(NamedTuple):
    rank: int
    local_rank: int
    variables: dict[str, str]
    command: list[str]
    """As in `AgentConfig`."""
    sinks: Sinks


class WorkerSpecs:
    def __init__(self, context: AgentContext, framework: Framework) -> None:
        self._context = context
        self._framework = framework

    def varying(self) -> list[str]:
        """The variables whose values are not known before an attempt starts."""
        return list(self._variables(self.rank_info(Membership(), "any"), ""))

    def rank_info(
        self, membership: Membership, interface: str | None, local_rank: int = 0
    ) -> RankInfo:
        procs, devices, env = self._context.procs, self._context.devices, self._context.env
        return RankInfo(membership, local_rank, procs, interface, devices, env)

    def for_attempt(self, membership: Membership, interface: str | None) -> list[WorkerSpec]:
        local_ranks = range(self._context.procs)
        return [self._spec(self.rank_info(membership, interface, at)) for at in local_ranks]

    def _spec(self, info: RankInfo) -> WorkerSpec:
        config, torchrun = self._context.config, self._context.config.torchrun
        attempt, local_rank = info.membership.attempt, info.local_rank
        if torchrun and torchrun["log_dir"]:
            tree = LogTree(torchrun, torchrun["log_dir"], attempt)
            error_file, sinks = tree.error_file(local_rank), tree.sinks(info.rank, local_rank)
        else:
            error_file, sinks = f"{config.log}.errors/attempt_{attempt}.{local_rank}.json", Sinks()
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(error_file), exist_ok=True)
        if config.dialect.rank_logs:
            sinks = one_file(f"{config.dialect.rank_logs}{info.rank}.log")
        variables = self._variables(info, error_file)
        if torchrun:
            variables.update(torchrun["variables"])
        if torchrun and torchrun["virtual_local_rank"]:
            listed = self._context.env.get(_DEVICES)
            device = listed.split(",")[local_rank].strip() if listed else str(local_rank)
            variables.update({"LOCAL_RANK": "0", _DEVICES: device})
        command = _command(config, self._context.script.command, local_rank)
        if checkpoint := info.membership.checkpoint:
            command += [word.replace("{checkpoint}", checkpoint) for word in config.resume_args]
        return WorkerSpec(info.rank, local_rank, variables, command, sinks)

    def _variables(self, info: RankInfo, error_file: str) -> dict[str, str]:
        variables = {
            "PACELINE_ATTEMPT": str(info.membership.attempt),
            "PACELINE_TRAINING_ID": info.membership.training_id,
        }
        if self._context.config.dialect.gives_ranks:
            variables.update(torch.worker_variables(info, error_file))
        variables.update(self._framework.variables(info))
        if not self._context.config.torchrun:
            variables.update(foreign.corrected(info))
        return variables


def _command(config: AgentConfig, typed: list[str], local_rank: int) -> list[str]:
    command = list(typed)
    if config.torchrun and config.dialect.substitutes:
        command = [string.Template(word).safe_substitute(local_rank=local_rank) for word in command]
    if config.dialect.passes_local_rank:
        after_the_script = 2 if command[0] == "-m" else 1
        command.insert(after_the_script, f"--local_rank={local_rank}")
    return command
