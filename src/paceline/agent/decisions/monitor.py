"""Watches one attempt: hears its nodes, sees stalls, and asks its ranks where they are. Pure."""

from __future__ import annotations

from ..formats import events, protocol
from ..formats.agent_config import TOKEN_VARIABLE
from ..formats.memory import AttemptProgress
from ..formats.reports import FailureKind, FailureReport, RankSnapshot
from . import blame, diagnosis, hangs, progress, slow_ranks
from .attempt import Attempt
from .diagnosis import Evidence
from .hangs import Purpose, StackRequest, Timeouts, Watchdog
from .outbox import Outbox
from .roster import Member


class Monitor:
    def __init__(self, now: float, attempt: Attempt, timeouts: Timeouts, outbox: Outbox) -> None:
        self.watchdog = Watchdog(now, timeouts)
        self._attempt = attempt
        self._outbox = outbox
        self._request: StackRequest | None = None
        self._requests = 0

    @property
    def deadlines(self) -> list[float | None]:
        times = [self._request.deadline if self._request else self._attempt.guess_at]
        if self._attempt.stop_mode is None and self._attempt.cause is None:
            times.append(self.watchdog.deadline)
        return times

    def tick(self, now: float) -> None:
        attempt = self._attempt
        if attempt.wants_answers(now):
            self.ask(now, Purpose.BLAME)
        is_undisturbed = attempt.stop_mode is None and attempt.cause is None
        if is_undisturbed and (purpose := self.watchdog.due(now)):
            self.ask(now, purpose)
        if self._request and (not self._request.unanswered or now >= self._request.deadline):
            self.close(now)
        attempt.guess_if_due(now, self.watchdog.silence(now))

    def ask(self, now: float, purpose: Purpose) -> None:
        if self._request:
            self._request.purposes.add(purpose)
            return
        self._requests += 1
        self._request = StackRequest(self._requests, now, purpose, self._attempt.busy)
        self._outbox.send(None, protocol.CollectStacks(self._requests))

    def hear(self, now: float, member: Member, news: protocol.NodeNews) -> None:
        attempt = self._attempt
        node = attempt.node_ranks[member.id]
        if isinstance(news, protocol.Progress):
            self.watchdog.progress(now)
        elif isinstance(news, AttemptProgress):
            attempt.work = progress.of_all(attempt.work, news)
        elif isinstance(news, protocol.Phases):
            self._judge_lateness(member, news)
        elif isinstance(news, FailureReport):
            attempt.report(now, news._replace(node=node))
            if attempt.all_done:
                self.watchdog.progress(now)
                if attempt.nodes[0] in attempt.busy:
                    self._outbox.send(attempt.nodes[0], protocol.AllDone())
        elif isinstance(news, protocol.LastSeen):
            attempt.last_seen(news.snapshot._replace(node=node))
        elif isinstance(news, protocol.WatchdogFired):
            attempt.timed_out(now, news.rank, news.will_abort)
        elif isinstance(news, protocol.BlockedInCleanUp) and attempt.stop_mode is None:
            self.ask(now, Purpose.CLEAN_UP)
        elif isinstance(news, protocol.CodeDigests):
            self._compare(node, news)
        elif isinstance(news, protocol.Stranded) and news.stranded:
            attempt.stranded.add(member.id)
        elif isinstance(news, protocol.Stranded):
            attempt.stranded.discard(member.id)
        elif isinstance(news, protocol.Rendezvous):
            attempt.rendezvous(news.rank, news.met)
            self.watchdog.meeting(now, attempt.ranks_wait_to_meet)
        elif isinstance(news, protocol.Snapshots):
            self._answered(member.id, news)

    def _compare(self, sender: int, code: protocol.CodeDigests) -> None:
        attempt = self._attempt
        if not (found := attempt.code.add(sender, code.digests)):
            return
        node, file = found
        member = attempt.members[node]
        text = (
            f"the nodes run different code: {file} differs between node 0 "
            f"({attempt.members[0].name}) and node {node} ({member.name}). Copy the same files to "
            "all nodes"
        )
        if code.may_differ:
            self._outbox.warn(text)
        else:
            text += f". If they are meant to differ, set one {TOKEN_VARIABLE} on all nodes"
            attempt.is_unfit(member, FailureReport(FailureKind.EXIT, node=node, message=text))

    def _judge_lateness(self, member: Member, phases: protocol.Phases) -> None:
        attempt = self._attempt
        for samples in phases.ranks:
            if samples.rank in attempt.ranks[member.id]:
                attempt.lateness.add(samples.rank, samples.counts)
        # For one node's news only, since it takes a look at every rank.
        if member.id == attempt.nodes[0]:
            found = attempt.lateness.slow_rank()
            if slow_ranks.is_news(attempt.slow_rank, found):
                attempt.slow_rank = found
                rank, share = found or (None, 0.0)
                self._outbox.announce(
                    events.SlowRankSeen(attempt=attempt.number, rank=rank, share=share)
                )

    def _answered(self, sender: str, answer: protocol.Snapshots) -> None:
        request, node = self._request, self._attempt.node_ranks[sender]
        if request and answer.request == request.number:
            request.snapshots += [snapshot._replace(node=node) for snapshot in answer.ranks]
            if answer.last:
                request.unanswered.discard(sender)

    def has_no_workers(self, member: str) -> None:
        if self._request:
            self._request.unanswered.discard(member)

    def close(self, now: float) -> None:
        """End the round of questions, if one is under way."""
        request, self._request, attempt = self._request, None, self._attempt
        if request is None:
            return
        purposes, answers = request.purposes, request.snapshots
        evidence, silence = attempt.evidence(answers), self.watchdog.silence(now)
        if Purpose.BLAME in purposes:
            attempt.answers = answers
        if purposes & {Purpose.USER, Purpose.STALL}:
            stall = diagnosis.of_a_hang(evidence, silence) if Purpose.STALL in purposes else None
            self._outbox.announce(
                events.StacksTaken(
                    groups=hangs.grouped(answers, brief=Purpose.USER not in purposes),
                    stall=stall and blame.headline(stall),
                    silent_nodes=sorted(attempt.node_ranks[id] for id in request.unanswered),
                )
            )
        if request.unanswered:  # that node is about to be lost, which is no fault of the script's
            return
        if Purpose.CLEAN_UP in purposes and (cause := diagnosis.exception_in_clean_up(evidence)):
            attempt.settle(cause)
        if Purpose.HANG in purposes and (cause := self._hang(now, evidence, answers)):
            attempt.settle(cause)

    def _hang(
        self, now: float, evidence: Evidence, answers: list[RankSnapshot]
    ) -> FailureReport | None:
        """None if there is a reason to wait on."""
        watchdog, silence = self.watchdog, self.watchdog.silence(now)
        if start_timeout := watchdog.start_has_timed_out(now):
            cause = diagnosis.of_a_hang(evidence, start_timeout)
            if cause.kind is FailureKind.HANG:
                cause = cause._replace(message=f"--start-timeout ran out, with {cause.message}")
            return cause
        # TensorFlow alone can take seconds to exit.
        time_to_exit = hangs.TIME_TO_EXIT if self._attempt.all_done else 0
        if watchdog.limit is None or silence < max(watchdog.limit, time_to_exit):
            return None
        if not watchdog.has_seen_progress and any(x.position.is_importing for x in answers):
            watchdog.meeting(now, self._attempt.ranks_wait_to_meet)
            return None
        if any(map(_is_at_work, answers)) and watchdog.allow_more(now):
            return None
        return diagnosis.of_a_hang(evidence, silence)


def _is_at_work(rank: RankSnapshot) -> bool:
    """Under NCCL a rank that waits keeps a core busy too."""
    return rank.is_computing and not rank.traffic.waits and not rank.position.in_collective
