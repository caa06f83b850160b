"""What each of a node's workers is started with in one attempt."""

from __future__ import annotations

import contextlib
import os
import string
from typing import NamedTuple

from ..context import AgentContext
from ..formats.agent_config import AgentConfig
from ..frameworks import Membership, RankInfo, foreign, torch
from ..logs.torchrun_logs import LogTree, Sinks, one_file

_DEVICES = "CUDA_VISIBLE_DEVICES"


class WorkerSpec(NamedTuple):
    rank: int
    local_rank: int
    variables: dict[str, str]
    command: list[str]
    """As in `AgentConfig`."""
    sinks: Sinks


def rank_info(
    context: AgentContext, membership: Membership, interface: str | None, local_rank: int = 0
) -> RankInfo:
    return RankInfo(membership, local_rank, context.procs, interface, context.devices, context.env)


def varying(context: AgentContext) -> list[str]:
    """The variables whose values are not known before an attempt starts."""
    return list(_variables(context, rank_info(context, Membership(), "any"), ""))


def _variables(context: AgentContext, rank_info: RankInfo, error_file: str) -> dict[str, str]:
    variables = {"PACELINE_ATTEMPT": str(rank_info.membership.attempt)}
    if context.config.dialect.gives_ranks:
        variables.update(torch.worker_variables(rank_info, error_file))
    variables.update(context.framework.variables(rank_info))
    if not context.config.torchrun:
        variables.update(foreign.corrected(rank_info))
    return variables


def _command(config: AgentConfig, local_rank: int) -> list[str]:
    command = list(config.command)
    if config.torchrun and config.dialect.substitutes:
        command = [string.Template(word).safe_substitute(local_rank=local_rank) for word in command]
    if config.dialect.passes_local_rank:
        after_the_script = 2 if command[0] == "-m" else 1
        command.insert(after_the_script, f"--local_rank={local_rank}")
    return command


def specs(context: AgentContext, membership: Membership, interface: str | None) -> list[WorkerSpec]:
    config, extras = context.config, context.config.torchrun
    tree = None
    if extras and extras["log_dir"]:
        tree = LogTree(extras, extras["log_dir"], membership.attempt)
    errors = f"{config.log}.errors"
    with contextlib.suppress(OSError):
        os.makedirs(errors, exist_ok=True)
    found = []
    for local_rank in range(context.procs):
        rank = membership.first_rank + local_rank
        error_file = os.path.join(errors, f"attempt_{membership.attempt}.{local_rank}.json")
        if tree:
            error_file = tree.error_file(local_rank)
        variables = _variables(
            context, rank_info(context, membership, interface, local_rank), error_file
        )
        if extras:
            variables.update(extras["variables"])
        if extras and extras["virtual_local_rank"]:
            listed = context.env.get(_DEVICES)
            device = listed.split(",")[local_rank].strip() if listed else str(local_rank)
            variables.update({"LOCAL_RANK": "0", _DEVICES: device})
        sinks = tree.sinks(rank, local_rank) if tree else Sinks()
        if config.dialect.rank_logs:
            sinks = one_file(f"{config.dialect.rank_logs}{rank}.log")
        found.append(WorkerSpec(rank, local_rank, variables, _command(config, local_rank), sinks))
    return found
