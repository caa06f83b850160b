"""Chooses the one cause of a failed attempt from what its ranks reported. Pure."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Sequence

from ..formats.events import Failure
from ..formats.reports import Clue, FailureKind, FailureReport

PATIENCE = 3.0
"""How long to wait for the real cause while every report is a consequence."""

_LONGEST_LIST = 40
_LIBRARY = re.compile(
    r"gloo(/|::)\w|Gloo connect|NCCL (error|communicator)|ProcessGroup(NCCL|Gloo)|\[c10d\]|c10d::"
    r"|TCPStore|Dist(Network|Store|Backend)Error|Gloo \w|Horovod has been|JAX distributed"
    r"|[cC]oordination ?[sS]ervice|/job:worker/|[cC]ollective ops|MPI_ERR_|MPIDI?_|btl_tcp"
    r"|monitoredBarrier|ncclRemoteError"
)
_LOST_PEER = re.compile(
    r"connection (was likely )?(reset|closed|refused)|broken pipe|socket (closed|unexpectedly)"
    r"|remote (process|peer)|ncclRemoteError|communicator was aborted|failed to (recv|send)"
    r"|connectFullMesh|read error|timed out|timeout|Horovod has been shut down"
    r"|another task died|failed to connect|ops is aborted|Unavailable|process(es)? fail"
    r"|failed to pass monitoredBarrier",
    re.IGNORECASE,
)
# NCCL passes on a rank's own CUDA error, whose words can sound like those of a lost peer.
_OWN_DEVICE = re.compile("CUDA error: |Cuda failure|ncclUnhandledCudaError")


def lost_a_peer(text: str) -> bool:
    """Whether an error is a collective library's complaint about another rank.

    The library must be named: a download's "connection reset" is the script's own failure.
    """
    return bool(_LIBRARY.search(text) and _LOST_PEER.search(text)) and not _OWN_DEVICE.search(text)


class Rendezvous:
    """Who is waiting to make a process group. No error tells them of a rank that never comes."""

    def __init__(self) -> None:
        self._entered: dict[int | None, int] = {}
        self._waiting: dict[int, int] = {}

    def note(self, rank: int, met: bool) -> None:
        if met:
            self._waiting.pop(rank, None)
        else:
            self._waiting[rank] = self._entered[rank] = self._entered.get(rank, 0) + 1

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiting)

    def rank_that_exited_early(
        self, done: Sequence[FailureReport], ended: Container[int | None]
    ) -> FailureReport | None:
        if not self._waiting:
            return None
        wanted = max((n for rank, n in self._waiting.items() if rank not in ended), default=0)
        absent = (r for r in done if self._entered.get(r.rank, 0) < wanted)
        return next(map(early_exit, absent), None)


def best_guess(reports: Sequence[FailureReport], world_size: int) -> FailureReport:
    """The cause when every failure so far is a consequence. `reports` are in order of arrival."""
    first = next((report for report in reports if report.kind is not FailureKind.DONE), reports[0])
    if done := next((report for report in reports if report.kind is FailureKind.DONE), None):
        return early_exit(done)
    silent = sorted(set(range(world_size)) - {report.rank for report in reports})
    if silent:
        note = f"this error is only a lost connection, and {name_ranks(silent)} gave no report"
        return first._replace(message=f"{first.message} ({note})")
    return first


def early_exit(done: FailureReport) -> FailureReport:
    message = "exited with 0 while other ranks still needed it"
    return done._replace(kind=FailureKind.EARLY_EXIT, message=message, exit_code=1)


def headline(cause: FailureReport) -> str:
    """With its subject, which most kinds of message leave to the reader."""
    if cause.rank is None or cause.kind is FailureKind.HANG:
        return cause.message
    verb = "raised " if cause.kind is FailureKind.EXCEPTION else ""
    return f"rank {cause.rank} {verb}{cause.message}"


def describe(
    cause: FailureReport, attempt: int, reports: Iterable[FailureReport], world_size: int
) -> Failure:
    """The cause, and the other ranks folded into a line."""
    fates: dict[str, list[int]] = {}
    reported = {report.rank: report for report in reports}
    for rank in range(world_size):
        # Of a failure that is no one rank's, only what the ranks said is worth telling.
        if rank != cause.rank and (cause.rank is not None or rank in reported):
            fates.setdefault(_fate(reported.get(rank), cause), []).append(rank)
    others = [f"{name_ranks(ranks)} {fate}" for fate, ranks in fates.items()]
    if len(others) > 5:
        others[5:] = ["and more"]
    fields = {**cause._asdict(), "kind": cause.kind.value}
    del fields["consequence"], fields["clue"]
    return Failure(**fields, attempt=attempt, others="; ".join(others))


def _fate(report: FailureReport | None, cause: FailureReport) -> str:
    if report is None:
        return "had to be stopped"
    if report.kind is FailureKind.DONE:
        return "had finished"
    if report.clue is Clue.TIMED_OUT:
        return "timed out waiting"
    if report.clue is Clue.CALLS_DIFFER:
        return "failed on the difference"
    if report.consequence:
        return "lost the connection"
    if report.message == cause.message:
        return "failed in the same way"
    return "also failed: " + report.message.partition("\n")[0][:100]


def name_ranks(ranks: Sequence[int], noun: str = "rank") -> str:
    """`rank 1`, or `ranks 0, 2-5`. The ranks are sorted."""
    spans: list[list[int]] = []
    for rank in ranks:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    words = [str(low) if low == high else f"{low}-{high}" for low, high in spans]
    listed = ", ".join(words)
    if len(listed) > _LONGEST_LIST:
        listed = f"{', '.join(words[:3])} and {sum(high - low + 1 for low, high in spans[3:])} more"
    return f"{noun}{'s' if len(ranks) > 1 else ''} {listed}"
