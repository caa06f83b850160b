"""Explains an exit by the traceback that the script printed a moment before. Pure.

That is all that is left of an exception after `except Exception: log.exception(...); return 1`.
"""

from __future__ import annotations

from ..formats.records import TRACEBACK_HEADING
from ..formats.reports import FailureKind, FailureReport
from . import blame

_A_MOMENT = 1.0
_MESSAGE_LIMIT = 2000


def explain(report: FailureReport, stderr: str, age: float) -> FailureReport:
    """`age`: the seconds since a traceback was last printed."""
    # Any other status was chosen to mean something of its own.
    if report.kind is not FailureKind.EXIT or report.exit_code != 1:
        return report
    if age > _A_MOMENT or TRACEBACK_HEADING not in stderr:
        return report
    printed = stderr[stderr.rindex(TRACEBACK_HEADING) :]
    unindented = [line for line in printed.splitlines()[1:] if line[:1].strip()]
    if not unindented:
        return report
    error = unindented[0][:_MESSAGE_LIMIT]
    return report._replace(
        message=f"{report.message}, just after it printed {error}",
        traceback=printed,
        consequence=report.consequence or blame.lost_a_peer(error),
    )
