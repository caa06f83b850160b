"""Counts a rank's sends and receives by pair. The flight recorders keep no such count."""

from __future__ import annotations

import sys
from typing import Any, Callable, NamedTuple

from ...formats.traffic import RECV, SEND
from ..wrapping import wrap


class Way(NamedTuple):
    group: str
    name: str
    peer: int
    """Its rank within the group."""


class Last(NamedTuple):
    number: int
    shape: Any
    dtype: Any
    tag: int


class Transfers:
    def __init__(self) -> None:
        self.count = 0
        self.last: dict[Way, Last] = {}
        """The way that was used last comes last."""

    def watch(self) -> None:
        """At the group's own methods, since `batch_isend_irecv` accepts no wrapped `isend`."""
        group_type = getattr(sys.modules.get("torch._C._distributed_c10d"), "ProcessGroup", None)
        for name in (SEND, RECV):
            wrap(group_type, self._counting(name), name)
        wrap(group_type, self._counting_any_source, "recv_anysource")

    def _counting(self, name: str) -> Callable[..., Any]:
        def transfer(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.count += 1
            try:
                group, (tensor,), peer, tag = args
                way = Way(group.group_name, name, peer)
                before = self.last.pop(way, None)
                number = before.number + 1 if before else 1
                self.last[way] = Last(number, tensor.shape, tensor.dtype, tag)
            except (ValueError, TypeError, AttributeError, RuntimeError):
                pass  # a library that calls it in its own way; the call itself must go on
            return real(*args, **kwargs)

        return transfer

    def _counting_any_source(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.count += 1
        return real(*args, **kwargs)
