"""What each of a node's workers is started with in one attempt."""

from __future__ import annotations

import contextlib
import os
import string
from typing import NamedTuple

from ..context import Host
from ..formats.agent_config import Orders
from ..frameworks import Membership, Place, foreign, torch
from ..logs.torchrun_logs import LogTree, Sinks, one_file

_DEVICES = "CUDA_VISIBLE_DEVICES"


class Seat(NamedTuple):
    rank: int
    local_rank: int
    variables: dict[str, str]
    command: list[str]
    """As in `Orders`."""
    sinks: Sinks


def place(host: Host, membership: Membership, interface: str | None, local_rank: int = 0) -> Place:
    return Place(membership, local_rank, host.procs, interface, host.devices, host.env)


def varying(host: Host) -> list[str]:
    """The variables whose values are not known before an attempt starts."""
    return list(_variables(host, place(host, Membership(), "any"), ""))


def _variables(host: Host, place: Place, error_file: str) -> dict[str, str]:
    variables = {"PACELINE_ATTEMPT": str(place.membership.attempt)}
    if host.orders.dialect.gives_ranks:
        variables.update(torch.worker_variables(place, error_file))
    variables.update(host.framework.variables(place))
    if not host.orders.torchrun:
        variables.update(foreign.corrected(place))
    return variables


def _command(orders: Orders, local_rank: int) -> list[str]:
    command = list(orders.command)
    if orders.torchrun and orders.dialect.substitutes:
        command = [string.Template(word).safe_substitute(local_rank=local_rank) for word in command]
    if orders.dialect.passes_local_rank:
        after_the_script = 2 if command[0] == "-m" else 1
        command.insert(after_the_script, f"--local_rank={local_rank}")
    return command


def seats(host: Host, membership: Membership, interface: str | None) -> list[Seat]:
    orders, extras = host.orders, host.orders.torchrun
    tree = None
    if extras and extras["log_dir"]:
        tree = LogTree(extras, extras["log_dir"], membership.attempt)
    errors = f"{orders.log}.errors"
    with contextlib.suppress(OSError):
        os.makedirs(errors, exist_ok=True)
    found = []
    for local_rank in range(host.procs):
        rank = membership.first_rank + local_rank
        error_file = os.path.join(errors, f"attempt_{membership.attempt}.{local_rank}.json")
        if tree:
            error_file = tree.error_file(local_rank)
        variables = _variables(host, place(host, membership, interface, local_rank), error_file)
        if extras:
            variables.update(extras["variables"])
        if extras and extras["virtual_local_rank"]:
            listed = host.env.get(_DEVICES)
            device = listed.split(",")[local_rank].strip() if listed else str(local_rank)
            variables.update({"LOCAL_RANK": "0", _DEVICES: device})
        sinks = tree.sinks(rank, local_rank) if tree else Sinks()
        if orders.dialect.rank_logs:
            sinks = one_file(f"{orders.dialect.rank_logs}{rank}.log")
        found.append(Seat(rank, local_rank, variables, _command(orders, local_rank), sinks))
    return found
