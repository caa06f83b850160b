"""Reads torch's flight recorders, which hold a rank's last calls. One is NCCL's and one gloo's.

Both are private. Where one is missing, or its format is another, we do without.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ... import stacks
from ...formats.traffic import Call, to_spans

SIZE, OLD_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"

_DUMPS = ("_dump_nccl_trace", "_dump_fr_trace")
_NAMES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_BATCH = "coalesced"
_RECENT = 3
_MOST_GROUPS = 16


class FlightRecord(NamedTuple):
    unfinished: list[Call]
    """Oldest first. Transfers have no number, since the recorder does not count them by pair."""
    finished: dict[str, int]
    recent: list[Call]
    """The last few collectives of each group, oldest first."""


def turn_on(torch_version: str) -> None:
    """Before 2.8 torch knows only the variable's old name, and from then on it warns of that."""
    version = tuple(map(int, re.findall(r"\d+", torch_version)[:2]))
    if version < (2, 8) and SIZE in os.environ and OLD_SIZE not in os.environ:
        os.putenv(OLD_SIZE, os.environ[SIZE])


def activity() -> int:
    """A number that grows with each call that is queued or ends. It does not touch CUDA."""
    total = 0
    for dump in _dumps(includeCollectives=False, includeStackTraces=False):
        for status in dump.get("pg_status", {}).values():
            total += sum(max(int(number), 0) for number in status.values())
    return total


def read(
    groups: Mapping[str, Sequence[int]], last_step: tuple[float, float]
) -> FlightRecord | None:
    """`groups`: their members, by name. This asks CUDA about unfinished kernels, and may block."""
    # To name the frames of a call, torch would import its compiler, in our thread and for seconds.
    dumps = _dumps(includeStackTraces="torch._inductor" in sys.modules)
    entries = [entry for dump in dumps for entry in dump.get("entries", ())]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    return interpret(entries, groups, last_step) if entries else None


def interpret(
    entries: Sequence[Mapping[str, Any]],
    groups: Mapping[str, Sequence[int]],
    last_step: tuple[float, float],
) -> FlightRecord:
    """`last_step`: when the last whole training step began and ended."""
    finished: dict[str, int] = {}
    unfinished: list[tuple[Call, Mapping[str, Any]]] = []
    by_series: dict[str, dict[int, tuple[Call, Mapping[str, Any]]]] = {}
    of_the_last_step = set()
    in_a_batch_of_transfers = set()
    for entry in entries:
        call = _call(entry, groups)
        is_over = entry["retired"] or entry["state"] == "completed"
        if call.name == _BATCH and call.group in in_a_batch_of_transfers:
            in_a_batch_of_transfers.discard(call.group)
            if is_over:  # the parts of a batch never finish by themselves
                unfinished = [x for x in unfinished if x[0].group != call.group]
            continue
        if call.is_a_transfer:
            in_a_batch_of_transfers.add(call.group)
        else:
            in_a_batch_of_transfers.discard(call.group)
            by_series[call.series] = calls = by_series.pop(call.series, {})
            calls.setdefault(call.number, (call, entry))
            if is_over:
                finished[call.series] = max(call.number, finished.get(call.series, 0))
        if not is_over:
            unfinished.append((call, entry))
        if last_step[0] < entry["time_created_ns"] / 1e9 <= last_step[1]:
            of_the_last_step.add(_signature(call, entry))

    spans = {name: to_spans(members) for name, members in groups.items()}

    def in_full(call: Call, entry: Mapping[str, Any]) -> Call:
        return call._replace(
            members=spans.get(call.group, []),
            place=_place_of(entry) or _thread_of(entry),
            is_in_every_step=_signature(call, entry) in of_the_last_step,
        )

    pending = [
        x for x in unfinished if x[0].is_a_transfer or x[0].number > finished.get(x[0].series, 0)
    ]
    recent = [
        pair
        for calls in list(by_series.values())[-_MOST_GROUPS:]
        for pair in list(calls.values())[-_RECENT:]
    ]
    recent.sort(key=lambda pair: pair[1]["time_created_ns"])
    return FlightRecord([in_full(*x) for x in pending], finished, [in_full(*x) for x in recent])


def _dumps(**options: bool) -> Iterator[Mapping[str, Any]]:
    native = sys.modules.get("torch._C._distributed_c10d")
    for name in _DUMPS:
        dump = None
        with contextlib.suppress(Exception):
            dump = sys.modules["pickle"].loads(getattr(native, name)(**options))
        if dump:
            yield dump


def _call(entry: Mapping[str, Any], groups: Mapping[str, Sequence[int]]) -> Call:
    backend, _, name = entry["profiling_name"].partition(":")
    group = str(entry["process_group"][0])
    sizes, dtypes = entry["input_sizes"], entry["input_dtypes"]
    call = Call(
        name=_NAMES.get(name, name),
        group=group,
        backend=backend,
        number=entry["collective_seq_id"],
        shape=list(sizes[0]) if sizes else [],
        dtype=_DTYPES.get(dtypes[0], dtypes[0].lower()) if dtypes else "",
        age=round(time.time() - entry["time_created_ns"] / 1e9, 3),
        has_started=entry["state"] == "started",
    )
    transfer = _TRANSFER.fullmatch(name)
    if transfer is None:
        return call
    members, within_group = groups.get(group, ()), int(transfer[2])
    peer = members[within_group] if within_group < len(members) else None
    return call._replace(name=transfer[1], number=0, peer=peer)


def _thread_of(entry: Mapping[str, Any]) -> str:
    """Empty for the main thread, and for one that runs its backward pass."""
    main = str(sys.modules["threading"].main_thread().ident)
    is_autograds = entry.get("thread_name", "").startswith("pt_autograd")
    return (
        "" if is_autograds or entry.get("thread_id", main) == main else "a place in another thread"
    )


def _place_of(entry: Mapping[str, Any]) -> str:
    frames = [(x["filename"], x["line"], x["name"]) for x in entry.get("frames", ())]
    return stacks.own_place(frames[::-1])


def _signature(call: Call, entry: Mapping[str, Any]) -> tuple[object, ...]:
    return (call.series, call.name, *call.shape, call.dtype, _place_of(entry))
