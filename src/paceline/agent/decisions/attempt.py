"""One start of the workers, and the evidence on how it ended. Pure."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Iterator

from ..formats.divergence import Divergence
from ..formats.electors import Address
from ..formats.memory import AttemptProgress, RestartHistory
from ..formats.protocol import Membership, Peer, Redo
from ..formats.reports import TERMINATED, Clue, FailureKind, FailureReport, RankSnapshot, StopMode
from ..system import digests
from . import blame, diagnosis, divergence
from .code_versions import CodeVersions
from .diagnosis import Evidence
from .drift import DriftCheck
from .policy import FREE_KINDS, signature
from .roster import Member
from .slow_ranks import Lateness, SlowRank

_SIGNALLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)


class Attempt:
    def __init__(self, number: int, round: int, members: list[Member]) -> None:
        self.number = number
        self.round = round
        """Counts every start of workers. An attempt that is redone cold keeps its number."""
        self.members = members
        self.nodes = [member.id for member in members]
        self.node_ranks = {member.id: rank for rank, member in enumerate(members)}
        self.ranks: dict[str, range] = {}
        self.world_size = 0
        for member in members:
            self.ranks[member.id] = range(self.world_size, self.world_size + member.procs)
            self.world_size += member.procs
        self.lateness = Lateness(self.world_size)
        self.slow_rank: SlowRank | None = None
        self.busy = set(self.node_ranks)
        self.stranded: set[str] = set()
        """The nodes whose workers, told to end, all sleep in a collective."""
        self.code = CodeVersions()
        self.reports: dict[int, FailureReport] = {}
        self.cause: FailureReport | None = None
        self.stop_mode: StopMode | None = None
        """How its workers are being ended, once they are."""
        self.redo: Redo | None = None
        self.divergence: Divergence | None = None
        self.drift = DriftCheck()
        self.is_revised = False
        """The user has asked for a restart since it began."""
        self.explain_by: float | None = None
        """Until when an agent's own SIGTERM may yet explain the cause."""
        self.compare_by: float | None = None
        """Until when other nodes may yet fail in the same way."""
        self.work = AttemptProgress()
        self.unfit_nodes: dict[str, FailureReport] = {}
        self.is_checked = False
        """The blamed node has been asked to check its health."""
        self.guess_at: float | None = None
        self.answers: list[RankSnapshot] | None = None
        """Where the ranks were when they were asked on account of a consequence."""
        self._last_seen: dict[int, RankSnapshot] = {}
        self._timed_out: set[int] = set()
        self._guessed = False
        self._done: list[FailureReport] = []
        self._rendezvous = blame.Rendezvous()

    @property
    def _open(self) -> bool:
        """Whether a report can still be the cause. After a halt, most are only its effect."""
        return self.stop_mode is None or self._guessed

    @property
    def blamed(self) -> str | None:
        """The member that the failure was on, if it may be that node's fault."""
        cause = self.cause
        if cause is None or cause.node is None or cause.kind in FREE_KINDS:
            return None
        return self.nodes[cause.node]

    @property
    def unfit(self) -> FailureReport | None:
        """Why the blamed node cannot run workers, if it has said so."""
        return self.unfit_nodes.get(self.blamed or "")

    @property
    def others_failed_alike(self) -> bool:
        cause = self.cause
        if cause is None or cause.kind in FREE_KINDS:
            return False
        same = signature(cause)
        failed = (x for x in self.reports.values() if x.kind is cause.kind and x.node != cause.node)
        return any(signature(report) == same for report in failed)

    def diverged(self, found: Divergence, memory: RestartHistory) -> None:
        """Every rank says so. Their deaths then say nothing."""
        nodes = {id for id, ranks in self.ranks.items() if any(x in ranks for x in found.ranks)}
        found = found._replace(node=min(nodes) if len(nodes) == 1 else "")
        message = divergence.describe(found, memory)
        cause = FailureReport(
            FailureKind.DIVERGED, found.rank, self.node_ranks.get(found.node), message
        )
        self.settle(cause)
        if self.cause is cause:
            self.divergence = found

    def is_unfit(self, member: Member, report: FailureReport) -> None:
        self.unfit_nodes.setdefault(member.id, report)
        self.settle(report)

    def memberships(self, restarts: int, memory: RestartHistory) -> Iterator[Membership]:
        members = self.members
        # A node that reached us over loopback must still use an address that the others can reach.
        public = next((member.via for member in members if member.remote), members[0].via)
        seed = max((member.offer.first_seed for member in members), key=lambda x: x.has_state)
        digest = digests.of_value(self.nodes)
        for node_rank, member in enumerate(members):
            address = member.via if member.remote else public
            after = members[(node_rank + 1) % len(members)]
            next_node = Address(after.address if after.remote else address, after.offer.shards_port)
            peers = []
            if member.offer.ports:
                peers = [
                    Peer(m.address if m.remote else address, m.procs, m.offer.ports)
                    for m in members
                ]
            yield Membership(
                attempt=self.number,
                restarts=restarts,
                node_rank=node_rank,
                nodes=len(members),
                first_rank=self.ranks[member.id].start,
                world_size=self.world_size,
                address=address,
                port=members[0].offer.port,
                peers=peers,
                files_port=members[0].offer.files_port,
                first_seed=seed.value,
                training_id=seed.training_id,
                next_node=None if after is member else next_node,
                members=digest,
                divergence=memory.divergence,
                skips=memory.skips,
            )

    @property
    def all_done(self) -> bool:
        return len(self._done) >= self.world_size

    @property
    def may_be_a_preemption(self) -> bool:
        """Slurm signals a job's workers as well as its agents, and in no order.

        A worker then dies of the signal, or saves and exits, before any agent has spoken.
        """
        cause = self.cause
        if cause is None or cause.kind in FREE_KINDS:
            return False
        return cause.exit_code == TERMINATED or cause.kind is FailureKind.EARLY_EXIT

    @property
    def ranks_wait_to_meet(self) -> bool:
        return self._rendezvous.is_awaited

    def evidence(self, answers: Iterable[RankSnapshot]) -> Evidence:
        snapshots = {answer.rank: answer for answer in answers}
        for rank, last in self._last_seen.items():
            answer = snapshots.get(rank)
            # A rank that has ended answers from its exit handlers, where JAX waits for the others.
            # An abort loses the record.
            is_done = rank in self.reports and self.reports[rank].kind is FailureKind.DONE
            left_early = is_done and not self.all_done
            if answer is None or left_early or (last.traffic.waits and not answer.traffic.waits):
                snapshots[rank] = last
        return Evidence(self.world_size, snapshots, self.reports)

    def report(self, now: float, report: FailureReport) -> None:
        if report.rank is None:
            return
        self.reports[report.rank] = report
        if report.kind is FailureKind.DONE:
            self._done.append(report)
            self._look_for_an_early_exit()
        elif not report.consequence:
            self.settle(report)
        elif report.clue is Clue.TIMED_OUT:
            self.timed_out(now, report.rank, is_fatal=True)
        else:
            self._expect_a_cause(now)

    def timed_out(self, now: float, rank: int, is_fatal: bool) -> None:
        self._timed_out.add(rank)
        if is_fatal:
            self._expect_a_cause(now)

    def last_seen(self, snapshot: RankSnapshot) -> None:
        self._last_seen[snapshot.rank] = snapshot

    def wants_answers(self, now: float) -> bool:
        """After a timeout they are asked at once, while those that waited are still there."""
        if self.answers is not None or self.stop_mode is not None or self.cause:
            return False
        return bool(self._timed_out) or (self.guess_at is not None and now >= self.guess_at)

    def rendezvous(self, rank: int, met: bool) -> None:
        self._rendezvous.note(rank, met)
        if self._done:
            self._look_for_an_early_exit()

    def settle(self, cause: FailureReport) -> None:
        if self._open and (self.cause is None or self._guessed):
            self.cause, self._guessed, self.guess_at = cause, False, None

    def node_gone(self, member: Member, kind: FailureKind, message: str, exit_code: int) -> bool:
        """Return whether the attempt needed it."""
        node = self.node_ranks[member.id]
        if all(
            r in self.reports and self.reports[r].kind is FailureKind.DONE
            for r in self.ranks[member.id]
        ):
            return False
        cause = self.cause
        # When a whole machine is signalled, a worker's death can be reported before the agent's.
        explained = cause and cause.node == node and cause.exit_code in _SIGNALLED
        if cause is None or self._guessed or (explained and cause.kind is FailureKind.SIGNAL):
            self._blame_node(member, kind, message, exit_code)
        return True

    def displaced(self, member: Member) -> None:
        self._blame_node(member, FailureKind.PREEMPTED, "got SIGTERM", TERMINATED)

    def _blame_node(self, member: Member, kind: FailureKind, message: str, exit_code: int) -> None:
        node = self.node_ranks[member.id]
        message = f"node {node} ({member.name}) {message}"
        self.cause = FailureReport(kind, node=node, message=message, exit_code=exit_code)
        self._guessed, self.guess_at = False, None

    def guess_if_due(self, now: float, silence: float) -> None:
        """`silence`: for how long no rank has made progress."""
        if self.guess_at is None:
            return
        all_seen = min(len(self.reports), len(self._last_seen)) >= self.world_size
        has_waited = now >= self.guess_at and self.answers is not None
        if not (has_waited or all_seen or not self.busy):
            return
        self.guess_at = None
        evidence = self.evidence(self.answers or ())
        if len(self.reports) > len(self._done):
            guess = blame.best_guess(list(self.reports.values()), self.world_size)
            self.cause, self._guessed = diagnosis.of_consequences(evidence) or guess, True
            return
        # So far only a printed line speaks of a timeout, and the script may have printed it.
        fired = (evidence.snapshots.get(rank) for rank in self._timed_out)
        still_waits = any(seen and seen.traffic.waits for seen in fired)
        if still_waits and silence >= blame.PATIENCE / 2:
            self.cause, self._guessed = diagnosis.of_consequences(evidence), True
        elif still_waits and self.busy:  # news of the last progress can come late
            self.answers, self.guess_at = None, now + blame.PATIENCE
        else:
            self.answers = None
            self._timed_out.clear()

    def _expect_a_cause(self, now: float) -> None:
        if self.guess_at is None and self.stop_mode is None:
            self.guess_at = now + blame.PATIENCE

    def _look_for_an_early_exit(self) -> None:
        if cause := self._rendezvous.rank_that_exited_early(self._done, self.reports):
            self.settle(cause)
