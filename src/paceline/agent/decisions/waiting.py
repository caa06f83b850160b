"""How long a coordinator waits for nodes, and when it says so."""

from __future__ import annotations

from .roster import Roster
from .rules import Rules

# A regroup costs the steps since the last checkpoint, so wait a little for nodes that are warming.
_FIRST_PATIENCE, _LATER_PATIENCE = 30.0, 5.0
_WAIT_FOR_A_FIT_NODE = 10.0
_FIRST_REMINDER, _LONGEST_REMINDER = 3.0, 60.0


class NodeWait:
    def __init__(self, rules: Rules, roster: Roster, now: float) -> None:
        self.last_join = now
        self.expected = rules.max_nodes
        """With this many ready, the first attempt waits for no more."""
        self.short_since: float | None = now
        """Since when there have been too few nodes."""
        self._rules = rules
        self._roster = roster
        self._could_start_at: float | None = None
        self._began, self._reminder = now, _FIRST_REMINDER

    @property
    def next_reminder(self) -> float:
        return self._began + self._reminder

    def begin_again(self, now: float) -> None:
        self._began, self._reminder = now, _FIRST_REMINDER

    def renew_the_patience(self) -> None:
        self._could_start_at = None

    def note_shortage(self, now: float, is_short: bool) -> None:
        if not is_short:
            self.short_since = None
        elif self.short_since is None:
            self.short_since = now

    def is_time_to_remind(self, now: float) -> bool:
        """Each pause is twice as long as the one before."""
        if now < self.next_reminder:
            return False
        self._reminder = now - self._began + min(self._reminder * 2, _LONGEST_REMINDER)
        return True

    def gives_up_at(self, has_met_an_unfit_node: bool) -> float | None:
        """Once every node that came has been unfit, the next is not likely to be better."""
        timeout = self._rules.join_timeout
        if has_met_an_unfit_node and not self._roster.present:
            timeout = min(_WAIT_FOR_A_FIT_NODE, timeout)
        return None if self.short_since is None else self.short_since + timeout

    def before_the_first_attempt(self, now: float) -> float | None:
        """Until when to wait for more nodes, if at all."""
        ready, present = len(self._roster.ready), self._roster.present
        last_call = self.last_join + self._rules.last_call
        if ready >= max(self.expected, present):
            return None
        if now < last_call and ready < self.expected:
            return last_call
        if ready >= self._rules.max_nodes:
            return None
        return self._for_warming_nodes(now, present > ready, _FIRST_PATIENCE)

    def before_a_regroup(self, now: float, training: int) -> float | None:
        """The same, while `training` nodes are in an attempt and others are ready to join it."""
        ready = len(self._roster.ready)
        has_room = training + ready < self._rules.max_nodes
        are_warming = training + ready < self._roster.present
        return self._for_warming_nodes(now, has_room and are_warming, _LATER_PATIENCE)

    def _for_warming_nodes(self, now: float, is_worth_it: bool, patience: float) -> float | None:
        if self._could_start_at is None:
            self._could_start_at = now
        until = self._could_start_at + patience
        return until if is_worth_it and now < until else None
