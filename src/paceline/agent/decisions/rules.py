"""What the user and the platform have laid down for a job. Pure."""

from __future__ import annotations

from typing import NamedTuple

from .attempt import Attempt
from .hangs import Timeouts
from .policy import BlamedNode, RestartLimits
from .roster import Member, Roster


class Rules(NamedTuple):
    min_nodes: int
    max_nodes: int
    limits: RestartLimits = RestartLimits(0)
    timeouts: Timeouts = Timeouts()
    time_limit: float | None = None
    join_timeout: float = 900.0
    last_call: float = 1.0
    """How long the first attempt waits for one more node, short of the maximum."""
    checks_health: bool = False
    allows_takeover: bool = True
    expects_newcomers: bool = True
    """Someone may start further nodes by hand."""
    is_requeued: bool = False
    """With too few nodes, the platform starts the job again on others."""

    def blamed_node(self, roster: Roster, attempt: Attempt, member: Member) -> BlamedNode:
        can_go = self.allows_takeover or not member.first
        return BlamedNode(
            member.id,
            attempt.others_failed_alike,
            is_dispensable=can_go and roster.present - (not member.leaving) >= self.min_nodes,
            is_replaceable=self.is_requeued,
            is_unfit=attempt.unfit is not None,
        )

    def can_do_without(self, roster: Roster, member: Member | None, has_a_past: bool) -> bool:
        """Now, or once more nodes have come."""
        if member is None or member.leaving:
            return True
        if (self.max_nodes == 1 and roster.present == 1) or (
            member.first and not self.allows_takeover
        ):
            return False
        if roster.present > self.min_nodes or self.max_nodes - roster.out - 1 >= self.min_nodes:
            return True
        return self.expects_newcomers and has_a_past and roster.present > 1
