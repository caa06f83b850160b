"""What nodes and the coordinator may say to each other, and how they prove who they are."""

from __future__ import annotations

import hmac
import math
from typing import Any

from ..system.connection import Message

VERSION = 2

_NONE = type(None)
_REPORT = {
    "rank": int,
    "node": _NONE,
    "kind": str,
    "message": str,
    "traceback": str,
    "exit_code": int,
    "consequence": bool,
}
_SIGHTING = {
    "rank": int,
    "stack": str,
    "place": str,
    "line": int,
    "in_collective": bool,
    "collectives": {str: int},
    "steps": int,
    "trouble": str,
}
_PEER = {"address": str, "procs": int, "ports": [int]}
_PAST = {"coordinator": str, "attempt": int, "round": int, "restarts": int, "elapsed": float}

HELLO = {
    "version": int,
    "job": str,
    "framework": str,
    "proof": (str, _NONE),
    "challenge": str,
    "id": str,
    "name": str,
    "nodes": str,
    "procs": int,
    "node_rank": (int, _NONE),
    "past": _PAST,
}
FROM_NODES: dict[str, dict[Any, Any]] = {
    kind: {"round": int, **fields}
    for kind, fields in dict[str, dict[str, Any]](
        beat={},
        progress={},
        phases={"ranks": [[int]]},
        redo={},
        stranded={"stranded": bool},
        stacks={},
        ready={"port": int, "ports": [int]},
        shell={"node": int, "command": str},
        leave={"preempted": bool},
        stop={"reason": str, "at_once": bool},
        broken={"message": str, "traceback": str, "exit_code": int},
        report={"report": _REPORT},
        rendezvous={"rank": int, "met": bool},
        snapshots={"inquiry": int, "ranks": [_SIGHTING], "last": bool},
    ).items()
}
_PLACE = ("round", "attempt", "restarts", "nodes", "world_size", "port", "node_rank", "first_rank")
FROM_COORDINATOR: dict[str, dict[Any, Any]] = {
    "challenge": {"challenge": str},
    "welcome": {"coordinator": str, "proof": (str, _NONE)},
    "refused": {"reason": str},
    "beat": {},
    "dismissed": {},
    "event": {"event": dict},
    "halt": {"manner": str},
    "inquire": {"inquiry": int},
    "shell": {"round": int, "command": str},
    "start": {**dict.fromkeys(_PLACE, int), "address": str, "elapsed": float, "peers": [_PEER]},
    "verdict": {"state": str, "exit_code": int, "reason": str},
}


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type or a tuple of them, `[shape]`, `{str: shape}`, or a shape for each key."""
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return False
        if str in shape:
            return all(fits(item, shape[str]) for item in value.values())
        return value.keys() == shape.keys() and all(fits(value[k], shape[k]) for k in shape)
    if shape is float:
        return type(value) in (int, float) and abs(value) < 2**53 and math.isfinite(value)
    if isinstance(shape, tuple):
        return any(fits(value, option) for option in shape)
    return type(value) is shape and not (shape is int and abs(value) >= 2**53)


def is_valid(message: Message, shapes: dict[str, dict[Any, Any]]) -> bool:
    shape = shapes.get(message["type"])
    return shape is not None and fits(message, {"type": str, **shape})


def proof(token: str | None, role: str, challenge: str) -> str | None:
    """The role keeps one side's proof from being played back as the other's."""
    if token is None:
        return None
    key, text = (x.encode(errors="backslashreplace") for x in (token, f"{role}:{challenge}"))
    return hmac.new(key, text, "sha256").hexdigest()


def proves(offered: str | None, token: str | None, role: str, challenge: str) -> bool:
    expected = proof(token, role, challenge)
    if offered is None or expected is None:
        return offered is expected
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())
