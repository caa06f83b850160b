"""Tells what a rank waits for in torch.distributed, from its recorders and from its stack."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from ... import stacks
from ...formats.traffic import JOINING, NEW_GROUP, RECV, SEND, Call, Endpoint, Traffic, to_spans
from . import flight_recorder
from .flight_recorder import FlightRecord
from .transfers import Transfers

_C10D = "/torch/distributed/distributed_c10d.py"
# A thread whose innermost frame is in one of these waits for other ranks.
_BLOCKING = (_C10D, "/torch/distributed/rendezvous.py", "/torch/distributed/utils.py")
_NATIVE_WAIT = re.compile(r"\.wait\(")
_STORE_WAIT = re.compile(r"(?i)store\w*(\(\))?\.(wait|get)\(")
_TRANSFERS = {"send": SEND, "isend": SEND, "recv": RECV, "irecv": RECV}
_ANY_SOURCE, _STORE = "a receive from any rank", "a wait for a key of the store"
_NEVER_RECORDED = (JOINING, NEW_GROUP, "monitored_barrier", _ANY_SOURCE, _STORE)
_MOST_WAYS, _MOST_GROUPS = 128, 32


class TrafficReader:
    def __init__(self) -> None:
        self.transfers = Transfers()
        self._endpoint: Endpoint | None = None

    def note_endpoint(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def of_a_finished_script(self) -> Traffic:
        """Without the recorder, which takes too long to read at the end of every run."""
        made = self._transfers_made(_groups())
        return Traffic(finished={x.series: x.number for x in made}, endpoint=self._endpoint)

    def read(
        self, frames: Sequence[stacks.LiveFrame], last_step: tuple[float, float], has_failed: bool
    ) -> Traffic:
        """`frames`: the main thread's, or those of the error with which a call has failed."""
        groups = _groups()
        found = flight_recorder.read(groups, last_step)
        record = found or FlightRecord([], {}, [])
        made = self._transfers_made(groups)
        finished = {**record.finished, **{call.series: call.number for call in made}}
        unfinished = _numbered(record.unfinished, finished)
        waits, are_guessed = _oldest(unfinished), False
        blocking = _blocking_call(frames, groups)
        if blocking is None:
            if made and frames and _NATIVE_WAIT.search(_source(frames[-1])):
                waits, are_guessed = [*waits, *made], not (waits or has_failed)
        elif blocking.is_a_transfer:
            waits += [call for call in made if call.series == blocking.series]
        # gloo takes a collective that has failed for finished.
        is_recorded = blocking is None or blocking.name not in _NEVER_RECORDED
        if has_failed and is_recorded and not unfinished and not (blocking and waits):
            waits = [*record.recent[-1:], *waits]
        if blocking and not waits:
            waits = [blocking]
        elif blocking and blocking.name == waits[0].name == "broadcast":
            waits[0] = waits[0]._replace(peer=blocking.peer)
        for call in (*unfinished, *waits):
            if call.number:
                finished[call.series] = min(finished.get(call.series, 0), call.number - 1)
        if blocking or are_guessed or has_failed:
            place = stacks.own_place(stacks.plain(frames))
            waits = [call._replace(place=call.place or place) for call in waits]
        recent = [*record.recent, *made]
        spans = {name: to_spans(members) for name, members in list(groups.items())[-_MOST_GROUPS:]}
        has_recorder = found is not None
        return Traffic(has_recorder, waits, are_guessed, finished, recent, self._endpoint, spans)

    def _transfers_made(self, groups: Mapping[str, Sequence[int]]) -> list[Call]:
        """The last of each way."""
        made = []
        for way, last in list(self.transfers.last.items())[-_MOST_WAYS:]:
            members = groups.get(way.group, ())
            if 0 <= way.peer < len(members):
                call = Call(way.name, way.group, number=last.number, peer=members[way.peer])
                dtype = str(last.dtype).removeprefix("torch.")
                made.append(call._replace(shape=list(last.shape), dtype=dtype, tag=int(last.tag)))
        return made


def _groups() -> dict[str, list[int]]:
    """The members of this rank's process groups, by name. The recorder's own list can be wrong."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    members = getattr(world, "pg_group_ranks", {})
    names = list(getattr(world, "pg_names", {}).items())
    return {str(name): list(members[group]) for group, name in names if group in members}


def _numbered(unfinished: Sequence[Call], begun: Mapping[str, int]) -> list[Call]:
    """The unfinished transfers of a way are the last ones that were begun."""
    left, numbered = dict(begun), []
    for call in reversed(unfinished):
        if call.is_a_transfer:
            number = left.get(call.series, 0)
            call, left[call.series] = call._replace(number=number), max(number - 1, 0)
        numbered.append(call)
    return numbered[::-1]


def _oldest(unfinished: Sequence[Call]) -> list[Call]:
    """All later calls are queued behind it. Transfers that follow each other run side by side."""
    if not unfinished or not unfinished[0].is_a_transfer:
        return list(unfinished[:1])
    first_of_each_way: dict[str, Call] = {}
    for call in unfinished:
        if not call.is_a_transfer:
            break
        first_of_each_way.setdefault(call.series, call)
    return list(first_of_each_way.values())[:_MOST_WAYS]


def _blocking_call(
    frames: Sequence[stacks.LiveFrame], groups: Mapping[str, Sequence[int]]
) -> Call | None:
    """The call of torch.distributed that the thread is in, as far as its arguments tell."""
    if not frames:
        return None
    if _STORE_WAIT.search(_source(frames[-1])) and not _is_in(frames[-1].frame, _BLOCKING):
        return Call(_STORE)
    if not _is_in(frames[-1].frame, _BLOCKING):
        return None
    inside = [x.frame for x in frames if _is_in(x.frame, (_C10D,))]
    names = [frame.f_code.co_name for frame in inside]
    if JOINING in names:
        return Call(JOINING, group=JOINING)
    frame = inside[-1] if inside else frames[-1].frame
    name, local = frame.f_code.co_name, stacks.variables(frame)
    with contextlib.suppress(KeyError, AttributeError, RuntimeError, TypeError, IndexError):
        if name == "_new_process_group_helper":
            members = to_spans(local["global_ranks_in_group"])
            return Call(NEW_GROUP, group=str(local["group_name"]), members=members)
        given: Any = local.get("group") or local.get("process_group")
        group = str(given.group_name) if given else next(iter(groups))
        within_group = local.get("group_dst" if "send" in name else "group_src")
        peer = local.get("dst" if "send" in name else "src")
        if within_group is not None:
            peer = groups[group][within_group]
        if name in _TRANSFERS and peer is None:
            return Call(_ANY_SOURCE)
        has_a_peer = name in _TRANSFERS or name == "broadcast"
        call = Call(_TRANSFERS.get(name, name), group, to_spans(groups[group]))
        return call._replace(peer=int(peer) if has_a_peer and peer is not None else None)
    return Call(name)


def _is_in(frame: FrameType, files: tuple[str, ...]) -> bool:
    return frame.f_code.co_filename.endswith(files)


def _source(at: stacks.LiveFrame) -> str:
    return linecache.getline(at.frame.f_code.co_filename, at.line)
