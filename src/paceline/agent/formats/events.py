"""What each event holds at least. Readers rely on it, so any other is dropped as damaged."""

from __future__ import annotations

import math
import re
from typing import Any

FINAL_STATES = ("succeeded", "failed", "stopped")

_NONE = type(None)
_LATEST = 1e11  # the year 5138, which every calendar function still takes
_LIVE_STATES = ("pending", "running")
_LEVELS = ("info", "warning")

_ENDING = {"state": str, "exit_code": int, "reason": str}
_PACE = {"steps": int, "first": float, "last": float, "steady": (float, _NONE), "stalls": [[float]]}
_SHAPES: dict[str, dict[str, Any]] = {
    "address": {"addresses": [str], "port": int},
    "attempt": dict.fromkeys(("attempt", "restarts", "max_restarts", "nodes", "world_size"), int),
    "contact": {"problem": str},
    "delay": {"attempt": int, "seconds": float, "reason": str},
    "dropped": {"name": str, "machine": str, "reason": str},
    "failure": {
        **dict.fromkeys(("kind", "message", "traceback", "others"), str),
        **dict.fromkeys(("rank", "node"), (int, _NONE)),
        "attempt": int,
    },
    "hold": {"attempt": int, "seconds": float, "reason": str},
    "left": _ENDING,
    "metrics": {"values": dict, "step": int},
    "node": {"name": str, "hardware": str},
    "note": {"level": str, "text": str},
    "phases": {"attempt": int, "node": int, "seconds": {str: float}},
    "platform": {"state": str, "text": str},
    "progress": {"attempt": int, "node": int, "memory": {str: int}, "pace": (dict, _NONE)},
    "recap": {"values": dict},
    "resumed": {
        **dict.fromkeys(("step", "repeated"), (int, _NONE)),
        "attempt": int,
        "source": str,
        "seconds": float,
    },
    "revised": {"revision": int, "attempt": int},
    "saving": {"seconds": float},
    "trained": {"attempt": int, "seconds": float},
    "slow": {"attempt": int, "rank": (int, _NONE), "share": float},
    "stacks": {
        "groups": [{"ranks": [int], "stack": str, "trouble": str}],
        "stall": (str, _NONE),
        "silent_nodes": [int],
    },
    "value": {**dict.fromkeys(("part", "parts", "rank", "attempt"), int), "what": str, "data": str},
    "verdict": _ENDING,
    "workers": {"attempt": int, "ranks": [int], "pids": [int], "warm": bool},
}
_WARM = {"preloaded": int, "left_out": {str: str}}
_SUSPECT = {"rank": int, "message": str, "traceback": str}
_DELAY = {**dict.fromkeys(("module", "offender", "reason", "move_to"), str), "seconds": float}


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


def _has(event: dict[str, Any], shapes: dict[str, Any]) -> bool:
    return all(name in event and fits(event[name], shape) for name, shape in shapes.items())


def is_sound(event: dict[str, Any]) -> bool:
    """A later release may add types and fields."""
    kind = event["type"]
    if not (_has(event, {"time": float, **_SHAPES.get(kind, {})}) and 0 <= event["time"] < _LATEST):
        return False
    if not isinstance(event.get("key", ""), str):
        return False
    if kind in ("left", "verdict", "platform"):
        return event["state"] in (_LIVE_STATES if kind == "platform" else FINAL_STATES)
    if kind == "failure":
        return fits(event.get("suspects", []), [_SUSPECT])
    if kind == "resumed":
        return event.get("verified") in (None, "exact", "close")
    if kind == "note":
        return event["level"] in _LEVELS and isinstance(event.get("awaited", ""), str)
    if kind in ("metrics", "recap"):
        values = event["values"].values()
        return all(x is None or (type(x) is float and math.isfinite(x)) for x in values)
    if kind == "workers":
        how = _WARM if event["warm"] else {"reason": str}
        optional = {"node": 0, "name": "", "incomplete": "", **event}
        whole = _has(optional, {"node": int, "name": str, "incomplete": str, **how})
        if event.get("delay") is not None and not fits(event["delay"], _DELAY):
            return False
        return whole and len(event["ranks"]) == len(event["pids"])
    if kind == "progress" and not all(re.fullmatch("[0-9]{1,9}", x) for x in event["memory"]):
        return False
    if kind == "progress" and not fits(event.get("trained", 0), float):
        return False
    if kind == "progress" and (pace := event["pace"]) is not None:
        return _has(pace, _PACE) and all(len(stall) == 2 for stall in pace["stalls"])
    return True
