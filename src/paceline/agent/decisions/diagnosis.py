"""Explains a job that has stopped, from where its ranks are and what they wait for. Pure.

A rank is named only if it is the one whose fault could have led there. If the fault of either of
two could, both are suspects.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..formats.reports import Clue, FailureKind, FailureReport, RankSnapshot, RankState, Suspect
from ..formats.traffic import JOINING, NEW_GROUP, Call
from . import blame, by_stacks, disagreements, wording
from .blame import name_ranks
from .wait_graph import Wait, WaitGraph
from .wording import HangExplanation

_MOST_SUSPECTS = 64
_ENDED = (RankState.FINISHED, RankState.ENDED)


class Evidence(NamedTuple):
    world_size: int
    snapshots: Mapping[int, RankSnapshot]
    """Of a rank whose script is over, where it was at the end."""
    reports: Mapping[int, FailureReport] = {}


def of_a_hang(evidence: Evidence, silence: float) -> FailureReport:
    analysis = _Analysis(evidence)
    finding = analysis.exit_is_held() or analysis.all_causes()
    if error := analysis.unreported_error(finding):
        return error
    return analysis.report(
        finding or analysis.nothing_stands_out(), f"no progress for {silence:.0f}s"
    )


def of_consequences(evidence: Evidence) -> FailureReport | None:
    """When ranks have failed only on account of others. None if the evidence adds nothing."""
    analysis = _Analysis(evidence)
    clues = {report.clue for report in evidence.reports.values()}
    lead = ""
    if Clue.CALLS_DIFFER in clues:
        finding: HangExplanation | None = analysis.difference_that_was_noticed()
    elif Clue.TIMED_OUT in clues or not analysis.failed:
        lead, finding = "a collective timed out", analysis.all_causes()
    else:  # a connection can also break by itself, so a rank that is only busy is no cause
        finding = analysis.certain_causes()
    if error := analysis.unreported_error(finding):
        return error
    return analysis.report(finding, lead) if finding else None


def exception_in_clean_up(evidence: Evidence) -> FailureReport | None:
    """An exception that can never end its rank, since that and the others wait for each other."""
    analysis = _Analysis(evidence)
    return analysis.unreported_error(None) if analysis.is_deadlocked() else None


class _Analysis:
    def __init__(self, evidence: Evidence) -> None:
        self._size = evidence.world_size
        self._reports = evidence.reports
        self.failed = {rank for rank, x in evidence.reports.items() if x.consequence}
        self._seen = {rank: self._as_a_waiter(x) for rank, x in sorted(evidence.snapshots.items())}
        for rank in self.failed - self._seen.keys():
            self._seen[rank] = self._as_a_waiter(RankSnapshot(rank, state=RankState.ENDED))
        self._done = {rank for rank, x in evidence.reports.items() if x.kind is FailureKind.DONE}
        self._graph = WaitGraph(self._seen, self._done, self._size)
        # Without a recorder, a rank that waits for its GPU cannot be told from one that is busy.
        self._has_records = any(
            seen.traffic.has_recorder
            or any(x.is_a_transfer or x.name in (JOINING, NEW_GROUP) for x in seen.traffic.waits)
            for seen in self._seen.values()
        )

    def all_causes(self) -> HangExplanation | None:
        stopped = [rank for rank, x in self._seen.items() if x.state is RankState.STOPPED]
        if stopped:
            return self._waited_for(stopped)
        finding = self.certain_causes()
        if self._has_records:
            finding = finding or self._busy_ranks() or self._cycle() or self._stuck_call()
        live = [seen for rank, seen in self._seen.items() if rank not in self._done]
        return finding or by_stacks.find(live)

    def certain_causes(self) -> HangExplanation | None:
        """Those that no amount of waiting would have cured."""
        return (
            disagreements.on_where_to_meet(self._seen, self._size)
            or disagreements.on_who_is_in_a_group(self._seen, self._size)
            or disagreements.in_a_call(self._graph, self._seen)
            or self._ranks_that_have_exited()
        )

    def is_deadlocked(self) -> bool:
        return bool(self.certain_causes() or self._cycle() or self._stuck_call())

    def difference_that_was_noticed(self) -> HangExplanation:
        noticed = [rank for rank, x in self._reports.items() if x.clue is Clue.CALLS_DIFFER]
        finding = disagreements.in_any_recent_call(self._seen, self._size)
        if finding is None:
            details = wording.waits(self._graph.waits_for(noticed), self._size)
            suspects = [rank for rank in range(self._size) if rank not in self._done]
            finding = HangExplanation("the ranks' sizes differ in one call", suspects, details)
        said = self._reports[noticed[0]].message.partition("\n")[0]
        return finding._replace(details=[*finding.details, f"Rank {noticed[0]} failed with {said}"])

    def exit_is_held(self) -> HangExplanation | None:
        alive = [seen for seen in self._seen.values() if seen.state not in _ENDED]
        if len(self._done) < self._size or not alive:
            return None
        # Under MPI and JAX, the others wait at exit for that rank.
        held = [seen for seen in alive if not seen.position.in_collective] or alive
        how = wording.doing(held[0]) if held[0].position.place or held[0].position.awaited else ""
        who = name_ranks([seen.rank for seen in held])
        summary = f"the script has finished, but {who} cannot exit: rank {held[0].rank} "
        if len(held) == 1:
            summary = f"the script has finished, but {who} cannot exit: it "
        how = how or "is past its exit handlers, where Python frees the script's objects"
        return HangExplanation(summary + how, [seen.rank for seen in held])

    def unreported_error(self, finding: HangExplanation | None) -> FailureReport | None:
        """A rank has met an error of its own, and hung before it could die of it."""
        suspects = set(finding.suspects if finding else ())
        for rank, seen in self._seen.items():
            error = seen.position.error
            if (
                error
                and not error.consequence
                and (rank in suspects or not seen.position.may_recover)
            ):
                return error._replace(rank=rank, node=seen.node)
        return None

    def nothing_stands_out(self) -> HangExplanation:
        live = [seen for rank, seen in self._seen.items() if rank not in self._done]
        if len({seen.position.place for seen in live}) == 1 and live[0].position.place:
            everyone = wording.subject([seen.rank for seen in live], "is", "are")
            if len(live) == self._size:
                everyone = "all ranks are"
            details = []
            if live[0].position.awaited:
                details.append(wording.sentence(f"rank {live[0].rank} {wording.doing(live[0])}"))
            return HangExplanation(f"{everyone} in {live[0].position.place}", (), details)
        return HangExplanation("no rank stands out", [seen.rank for seen in live])

    def report(self, finding: HangExplanation, lead: str) -> FailureReport:
        details = [*finding.details, *wording.counts_that_differ(self._seen)]
        summary = finding.summary
        if lead and finding.kind is FailureKind.HANG:
            summary = f"{lead}: {summary}"
        report = FailureReport(finding.kind, message="\n".join([summary, *details]))
        nodes = {self._node_of(rank) for rank in finding.suspects}
        report = report._replace(node=nodes.pop() if len(nodes) == 1 else None)
        if len(finding.suspects) > 1:
            return report._replace(suspects=self._describe(finding.suspects))
        rank = finding.suspects[0] if finding.suspects else None
        live = (other for other in self._seen if other not in self._done)
        shown = next(live, None) if rank is None else rank
        stack = "" if shown is None else wording.stack(self._seen.get(shown))
        return report._replace(rank=rank, traceback=stack)

    def _as_a_waiter(self, seen: RankSnapshot) -> RankSnapshot:
        """A rank that is known to wait, in a call that is not, may be waiting for anyone."""
        error = seen.position.error
        has_lost_a_peer = seen.rank in self.failed or bool(error and error.consequence)
        if has_lost_a_peer:
            seen = seen._replace(position=seen.position._replace(in_collective=True))
        elif seen.traffic.has_recorder or seen.state in _ENDED or not seen.position.in_collective:
            return seen
        if seen.traffic.waits or self._clue_of(seen.rank) is Clue.CALLS_DIFFER:
            return seen
        unknown = Call("a collective", place=seen.position.place)
        return seen._replace(traffic=seen.traffic._replace(waits=[unknown]))

    def _ranks_that_have_exited(self) -> HangExplanation | None:
        gone = [rank for rank in self._graph.busy_ranks() if rank in self._done]
        if not gone:
            return None
        held_up = [wait for wait in self._graph.waits if not self._done.isdisjoint(wait.absent)]
        waiters = sorted({rank for wait in held_up for rank in wait.arrived})
        details = wording.waits(held_up, self._size)
        taken, waited_after = self._steps_of(gone[0]), self._steps_of(waiters[0])
        if held_up[0].call.is_in_every_step and taken is not None and waited_after is not None:
            details.append(
                f"The ranks seem to take different numbers of steps: rank {gone[0]} ended after "
                f"{taken} steps, and rank {waiters[0]} is in step {waited_after + 1}."
            )
        asked_to = len(gone) == 1 and self._state_of(gone[0]) is not RankState.FINISHED
        if asked_to or len(gone) == 1 < len(waiters):
            summary = blame.early_exit(self._reports[gone[0]]).message
            return HangExplanation(summary, gone, details, FailureKind.EARLY_EXIT)
        if len(waiters) == 1 < len(gone):
            summary = f"waits for {name_ranks(gone)}, which have exited with 0"
            return HangExplanation(summary, waiters, details, FailureKind.EARLY_EXIT)
        summary = (
            f"{wording.subject(gone, 'has', 'have')} exited with 0, while "
            f"{wording.subject(waiters, 'still waits', 'still wait')}"
        )
        return HangExplanation(summary, sorted([*gone, *waiters]), details, FailureKind.EARLY_EXIT)

    def _busy_ranks(self) -> HangExplanation | None:
        busy = self._graph.busy_ranks()
        return self._waited_for(busy) if busy else None

    def _waited_for(self, ranks: list[int]) -> HangExplanation:
        held_up = self._graph.waits_for(ranks)
        waiters = sorted({rank for wait in held_up for rank in wait.arrived})
        details = wording.waits(held_up, self._size)
        if len(ranks) > 1:
            who = wording.subject(waiters, "waits", "wait") if waiters else "the job waits"
            # One rank that waits for many may have made a call that the others rightly skip.
            suspects = [*ranks, *waiters] if len(waiters) == 1 else ranks
            return HangExplanation(f"{who} for {name_ranks(ranks)}", suspects, details)
        summary = f"rank {ranks[0]} {wording.doing(self._seen.get(ranks[0]))}"
        if waiters:
            summary += f", while {wording.subject(waiters, 'waits', 'wait')} for it"
        return HangExplanation(summary, ranks, details)

    def _cycle(self) -> HangExplanation | None:
        cycle = self._graph.cycle()
        if not cycle:
            return None
        ranks = sorted(rank for rank, _ in cycle)
        suspects = self._graph.in_every_cycle(ranks) or ranks
        first = [rank for rank, _ in cycle].index(suspects[0])
        details = wording.waits([wait for _, wait in cycle[first:] + cycle[:first]], self._size)
        if len(suspects) == 1:
            summary = f"rank {suspects[0]} makes its calls in another order than the rest"
            return HangExplanation(f"{summary}, so they wait for each other", suspects, details)
        return HangExplanation(f"{name_ranks(ranks)} wait for each other", suspects, details)

    def _stuck_call(self) -> HangExplanation | None:
        stuck = [wait for wait in self._graph.stuck_calls() if wait.call.number]
        if not stuck:
            return None
        wait = stuck[0]
        if wait.call.is_a_transfer and (differs := disagreements.in_a_transfer(wait, self._seen)):
            return differs
        details = wording.waits([*stuck, *self._graph.waits_for(list(wait.arrived))], self._size)
        if late := self._too_late(wait):
            summary = f"{wording.subject(late, 'was', 'were')} too late for one {wait.call.name}"
            return HangExplanation(summary, late, details)
        idle = [rank for rank, call in wait.arrived.items() if not call.has_started]
        if 0 < len(idle) < len(wait.arrived):
            summary = f"the GPU of {name_ranks(idle)} has not begun the {wait.call.name}"
            return HangExplanation(f"{summary}, so it is stuck in earlier work", idle, details)
        made = wording.subject(wait.members, "has made its", "have all made the same")
        summary = f"{made} {wait.call.name}, and it does not end. Suspect a device or the network"
        return HangExplanation(summary, sorted({x for one in stuck for x in one.members}), details)

    def _too_late(self, wait: Wait) -> list[int]:
        """Those that came only as the others were giving up."""
        ages = {rank: call.age for rank, call in wait.arrived.items()}
        gave_up = [age for rank, age in ages.items() if self._clue_of(rank) is Clue.TIMED_OUT]
        longest = max(gave_up, default=0)
        return [rank for rank, age in ages.items() if age < longest / 10]

    def _describe(self, ranks: Sequence[int]) -> list[Suspect]:
        """Of many, some from each place, so that every side is shown."""
        by_place: dict[str, list[int]] = {}
        for rank in ranks:
            by_place.setdefault(self._doing(rank), []).append(rank)
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*by_place.values()))
        chosen = itertools.islice((rank for rank in in_turns if rank is not None), _MOST_SUSPECTS)
        return [
            Suspect(x, self._doing(x), wording.stack(self._seen.get(x))) for x in sorted(chosen)
        ]

    def _doing(self, rank: int) -> str:
        seen = self._seen.get(rank)
        if rank in self._done and (seen is None or seen.state in _ENDED):
            return "has exited with 0"
        within = seen.position.within if seen else ""
        return wording.doing(seen) + (f", within {within}" if within else "")

    def _state_of(self, rank: int) -> RankState:
        return self._seen[rank].state if rank in self._seen else RankState.ENDED

    def _steps_of(self, rank: int) -> int | None:
        return self._seen[rank].steps if rank in self._seen else None

    def _clue_of(self, rank: int) -> Clue:
        return self._reports[rank].clue if rank in self._reports else Clue.NONE

    def _node_of(self, rank: int) -> int | None:
        if rank in self._reports:
            return self._reports[rank].node
        return self._seen[rank].node if rank in self._seen else None
