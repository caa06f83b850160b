"""Puts together all that a worker can say about where its script is."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence

from .. import stacks
from ..decisions.blame import lost_a_peer
from ..formats.reports import FailureKind, FailureReport, Position, RankSnapshot, RankState
from ..formats.traffic import Traffic
from ..libraries.torch.traffic import TrafficReader
from . import awaited, clean_up, counters, ending
from .pace import Pace


class Whereabouts:
    def __init__(self, main_thread: int, steps: Pace) -> None:
        self.traffic = TrafficReader()
        self._main = main_thread
        self._steps = steps

    def position(self) -> Position:
        frames = self._frames()
        position = _describe(frames)._replace(awaited=awaited.find(frames))
        error = clean_up.being_handled(self._main)
        if error is None:
            return position
        may_recover = clean_up.may_recover(error)
        if may_recover and not position.in_collective:  # the script is at work, in its own way
            return position
        found = ending.describe_while_it_runs(error)
        headline, newline, rest = found.message.partition("\n")
        headline += f" (and then hung in its clean-up, in {position.place})"
        report = FailureReport(
            FailureKind.EXCEPTION,
            message=headline + newline + rest,
            traceback=found.traceback,
            consequence=lost_a_peer(found.origin),
        )
        return position._replace(error=report, may_recover=may_recover)

    def current_traffic(self) -> Traffic:
        with contextlib.suppress(Exception):  # it rests on torch's private names
            return self.traffic.read(self._frames(), self._steps.last_step, has_failed=False)
        return Traffic()

    def is_blocked_in_clean_up(self) -> bool:
        if clean_up.being_handled(self._main) is None:
            return False
        return stacks.describe(stacks.plain(self._frames())).in_collective

    def after_a_lost_peer(self, error: BaseException) -> RankSnapshot:
        frames, traffic = stacks.of_error(ending.origin(error)), Traffic()
        with contextlib.suppress(Exception):
            traffic = self.traffic.read(frames, self._steps.last_step, has_failed=True)
        return self._last(RankState.ENDED, _describe(frames), traffic)

    def after_success(self, asked_to_exit: bool) -> RankSnapshot:
        traffic = Traffic()
        with contextlib.suppress(Exception):
            traffic = self.traffic.of_a_finished_script()
        state = RankState.ENDED if asked_to_exit else RankState.FINISHED
        return self._last(state, Position(), traffic)

    def _last(self, state: RankState, position: Position, traffic: Traffic) -> RankSnapshot:
        """The agent knows the rank."""
        return RankSnapshot(
            0, position=position, steps=self._steps.count, state=state, traffic=traffic
        )

    def _frames(self) -> list[stacks.LiveFrame]:
        return stacks.live(sys._current_frames().get(self._main))


def _describe(frames: Sequence[stacks.LiveFrame]) -> Position:
    return stacks.describe(stacks.plain(frames))._replace(counters=counters.read(frames).counters)
